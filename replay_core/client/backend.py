"""What a client needs from a service."""

import abc
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from replay_core.client.handover import Handover
from replay_core.engine.calls import Admission, Ask, Blocked, Drawn, Standing, Update
from replay_core.engine.config import TableInfo
from replay_core.storage.parcel import Parcel
from replay_core.waiting import Patience

_REDRAW_SECONDS = 2.0  # only a draw finds out that a batch has become impossible


class UpdateSource(Protocol):
    """Updates that ride with a draw."""

    def due(self) -> Sequence[Update]:
        """The updates to send now. They stay due until `confirm`."""

    def confirm(self) -> None: ...


class Cargo(Protocol):
    """Items to be inserted."""

    def __len__(self) -> int: ...

    def select(self, chosen: slice | np.ndarray) -> "Cargo": ...

    def chunk(self) -> int:
        """How many of the first items to send in one message."""

    def parcel(self, sent: np.ndarray | None) -> Parcel: ...


class Outlet(Protocol):
    """A way in for items. One thread uses it at a time."""

    def put(
        self,
        table: str,
        cargo: Cargo,
        priorities: np.ndarray,
        keys: np.ndarray,
        patience: Patience,
        admission: Admission = Admission.ASK,
        streams: np.ndarray | None = None,
    ) -> None:
        """Insert all items, waiting as needed. `keys`, zeroed, is filled in as they are confirmed.

        Items with the same entry in `streams` share rows, and go to the same shard.
        """

    def tidy(self, patience: Patience) -> None:
        """Let the service know at once which rows the writer is done with."""

    def close(self) -> None: ...


class Backend(abc.ABC):
    """The engine's calls, with items delivered as `Block`s."""

    read_ahead_bytes = 2**22  # smaller batches are quickest in one call
    longest_wait = 5.0  # seconds in one request; a connection notices a close meanwhile by itself
    connect_timeout: float | None = None

    @abc.abstractmethod
    def outlet(self, store: object = None) -> Outlet:
        """With a writer's `BlobStore`, the outlet sends each shared row of that store once."""

    @abc.abstractmethod
    def draw(
        self, asks: Sequence[Ask], updates: Sequence[Update], patience: Patience, handover: Handover
    ) -> list[Drawn] | Blocked:
        """Apply the updates, then serve every ask or none. If `handover` fails, items that were used up go back."""

    @abc.abstractmethod
    def update(self, updates: Sequence[Update], patience: Patience) -> int: ...

    @abc.abstractmethod
    def fetch(self, table: str, keys: np.ndarray, patience: Patience) -> Drawn: ...

    @abc.abstractmethod
    def keys(self, table: str, patience: Patience) -> np.ndarray: ...

    @abc.abstractmethod
    def delete(self, table: str, keys: np.ndarray, patience: Patience) -> int: ...

    @abc.abstractmethod
    def clear(self, table: str, patience: Patience) -> None: ...

    @abc.abstractmethod
    def survey(self, tables: Sequence[str], updates: Sequence[Update], patience: Patience) -> list[Standing]: ...

    @abc.abstractmethod
    def wait(self, table: str, sampling: bool, rows: int, seconds: float, patience: Patience) -> Standing: ...

    @abc.abstractmethod
    def describe(self, tables: Sequence[str], patience: Patience) -> list[TableInfo]: ...

    @abc.abstractmethod
    def checkpoint(self, path: Path | None, patience: Patience) -> str | list[str]: ...

    @abc.abstractmethod
    def check_can_save(self, path: Path | None) -> None:
        """Refuse what `checkpoint` is known to refuse."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def await_turn(self, table: str, sampling: bool, rows: int, reason: str, patience: Patience) -> Standing:
        """Block until the table would admit the call, or for one slice of the caller's patience."""
        return self.wait(table, sampling, rows, patience.next_slice(reason), patience)

    def sample(
        self, asks: Sequence[Ask], patience: Patience, handover: Handover, updates: UpdateSource | None = None
    ) -> list[Drawn]:
        """`draw`, waiting until it is admitted. Each try carries the updates that are due by then."""
        while True:
            if updates is None:
                result = self.draw(asks, (), patience, handover)
            else:
                result = self.draw(asks, updates.due(), patience, handover)
                updates.confirm()
            if not isinstance(result, Blocked):
                return result
            self._await_rows(*result, patience)

    def _await_rows(self, table: str, rows: int, reason: str, patience: Patience) -> None:
        """Block until a draw is worth trying. Waits grow longer, so that idle samplers cost a server little."""
        end = time.monotonic() + _REDRAW_SECONDS
        while (now := time.monotonic()) < end:
            longest = min((now - patience.started) / 2, self.longest_wait, patience.deadline - now)
            standing = self.wait(table, True, rows, max(patience.next_slice(reason), longest), patience)
            if standing.drawable >= rows:
                return
            reason = standing.reason or reason
