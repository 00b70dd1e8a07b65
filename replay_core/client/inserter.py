"""Inserting into a service: in chunks, as the limiter admits."""

import abc
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from replay_core.client.handover import Handover
from replay_core.errors import InvalidInputError, ReplayError, RowsLostError
from replay_core.gate import handle_signals
from replay_core.protocol import calls
from replay_core.protocol.calls import Admission, Drawn, Items, Need, SampleRequest, ServiceCall, Update, Write, Written
from replay_core.spec.limiters import UNLIMITED
from replay_core.storage.items.packed import PackedItems
from replay_core.waiting import Deadline


class PendingItems(Protocol):
    """Items to be inserted: users' columns, or a writer's heads or steps."""

    def __len__(self) -> int: ...

    def select(self, chosen: slice | np.ndarray) -> "PendingItems": ...

    def chunk(self) -> int:
        """How many of the first items to send in one message."""

    def pack(self) -> PackedItems: ...


@dataclass(slots=True)
class Rider:
    """A draw that may travel with a writer's last items, which saves a round trip."""

    requests: Sequence[SampleRequest]
    updates: Sequence[Update]
    handover: Handover
    result: Drawn | None = None  # None unless it was made, after all those items went in


class Inserter(abc.ABC):
    """A way in for items. One thread uses it at a time.

    A writer's takes an `ItemView` or `StampedRows` of the writer's store, and sends each shared blob of those once.

    Attributes:
        writer: The name under which tables keep a tally of its items; 0 for none.
    """

    def __init__(self, run: Callable[[ServiceCall[Any], Deadline], Any], is_writer: bool) -> None:
        """`run` is the backend's."""
        self._run = run
        self._is_writer = is_writer
        self._receipts = 0  # the name under which the service remembers the results of `offer_once`
        self._last_offer: tuple[object, int] = (None, 0)  # its ticket and its serial
        self._first: Sequence[Update] = ()
        self.writer = 0

    @abc.abstractmethod
    def _send(self, write: Write, deadline: Deadline, rider: Rider | None = None) -> Written:
        """Send one message, of which the table takes as many items as it admits now."""

    @abc.abstractmethod
    def tidy(self, deadline: Deadline) -> None:
        """Let the service know at once which blobs the writer is done with."""

    @abc.abstractmethod
    def close(self) -> None:
        """Have the service let go of all the writer's blobs."""

    def describe_shards(self) -> Any:
        """Where a writer's items have gone and will go, as JSON. None unless there are shards."""
        return None

    def resume(self, writer: int, shards: Any) -> None:
        """Go on as the writer of that name, from what `describe_shards` gave. With None, its places are yet to come."""
        self.writer = writer

    def _items_of(self, pending: Any) -> Items:
        """The items for a `Write`. A writer's are left for `_send` to pack, which knows the service's blobs."""
        return pending if self._is_writer else pending.pack()

    def put(
        self,
        table: str,
        pending: PendingItems,
        priorities: np.ndarray,
        keys: np.ndarray,
        deadline: Deadline,
        admission: Admission = Admission.ASK,
        streams: np.ndarray | None = None,
    ) -> None:
        """Insert all items, waiting as needed. `keys`, zeroed, is filled in as they are confirmed.

        Items with the same entry in `streams` share blobs, and go to the same shard.
        """
        done = 0
        room = UNLIMITED
        while done < len(keys):
            handle_signals()
            rest = pending.select(slice(done, None)) if done else pending
            count = min(rest.chunk(), room, len(rest))
            items = self._items_of(rest if count == len(rest) else rest.select(slice(count)))
            write = Write(table, items, priorities[done : done + count], admission, writer=self.writer)
            try:
                first_key, inserted = self._send(write, deadline)
            except RowsLostError:  # the connection is a new one, so everything is sent anew
                continue
            keys[done : done + inserted] = np.arange(first_key, first_key + inserted)
            done += inserted
            if inserted and admission == Admission.ASK:
                admission = Admission.CONTINUE
            if inserted < count:
                room = self._await_room(table, len(keys) - done, deadline)

    def has_room(self, table: str, deadline: Deadline) -> bool:
        """Whether a `put` that waits for the table's limiter could go on now. Any thread may ask."""
        return self._run(calls.status([Need(table)], ()), deadline)[0].room > 0

    def _await_room(self, table: str, count: int, deadline: Deadline) -> int:
        """Block until the table admits some of `count` items. Returns how many it would."""
        need = Need(table, count, sampling=False)
        seconds = 0.0
        while not (status := self._run(calls.wait(need, seconds, time.monotonic() - deadline.started), deadline)).room:
            seconds = deadline.next_slice(status.reason)
        return status.room

    def send_first(self, updates: Sequence[Update]) -> None:
        """Have a server apply these updates before the items of the next `offer_once`."""
        self._first = updates

    def offer_once(
        self,
        table: str,
        pending: PendingItems,
        priorities: np.ndarray,
        ticket: object,
        deadline: Deadline,
        rider: Rider | None,
    ) -> int:
        """Send one message of a writer's items, and return how many the table took. Shards take none."""
        self._receipts = self._receipts or secrets.randbits(63) | 1
        serial = self._last_offer[1] + 1
        self._last_offer = ticket, serial
        items = self._items_of(pending)
        write = Write(
            table, items, priorities, receipt=(self._receipts, serial), updates=self._first, writer=self.writer
        )
        self._first = ()
        return self._send(write, deadline, rider).inserted

    def recall(self, ticket: object, deadline: Deadline) -> int:
        """What the last `offer_once` returned or, if it was cut short, would have; 0 if it had another ticket.

        An empty write under the same serial gets the first one's result, or keeps it from arriving later.
        """
        last_ticket, serial = self._last_offer
        if ticket != last_ticket:
            return 0
        return self._send(Write("", None, receipt=(self._receipts, serial)), deadline).inserted

    def end_episodes(self, table: str, ends: np.ndarray, deadline: Deadline) -> None:
        """Send `EpisodeEnd`s to a table of `Steps`."""
        self._send(Write(table, None, ends=ends, writer=self.writer), deadline)


def put_pieces(
    inserter: Inserter, table: str, pieces: Sequence[tuple[PendingItems, np.ndarray]], deadline: Deadline
) -> np.ndarray:
    """Insert runs of items with their priorities, as one call. Returns the keys. An error tells how many went in."""
    keys = np.zeros(sum(len(pending) for pending, _ in pieces), np.int64)
    deadline.what = f"insert({len(keys)}) into {table!r}"
    done = 0
    try:
        for pending, priorities in pieces:
            admission = Admission.CONTINUE if done else Admission.ASK
            inserter.put(table, pending, priorities, keys[done : done + len(pending)], deadline, admission)
            done += len(pending)
    except ReplayError as error:
        error.inserted = int(np.count_nonzero(keys))
        if error.inserted or not isinstance(error, InvalidInputError):
            error.args = (f"{error}; {error.inserted} of {len(keys)} items went in",)
        raise
    return keys
