"""What a client needs from a service."""

import abc
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from replay_core.client.handover import Handover
from replay_core.client.inserter import Inserter
from replay_core.errors import InvalidInputError
from replay_core.protocol import calls
from replay_core.protocol.calls import Drawn, Need, Result, SampleRequest, ServiceCall, Update
from replay_core.waiting import Deadline

if TYPE_CHECKING:
    from replay_core.engine.bound.calls import BoundCalls
    from replay_core.engine.engine import Engine

_REDRAW_SECONDS = 2.0  # only a draw finds out that a batch has become impossible


class Backend(abc.ABC):
    """A service as a client sees it: embedded, on one server, or sharded. Items arrive as `ColumnBlock`s."""

    read_ahead_bytes = 2**22  # smaller batches are quickest in one call
    longest_wait = 5.0  # seconds in one request; a connection notices a close meanwhile by itself
    connect_timeout: float | None = None
    is_sharded = False
    takes_riders = False  # its inserters' `offer_once` can carry a `Rider`
    # If the service is in this process.
    engine: "Engine | None" = None
    bound: "BoundCalls | None" = None

    @abc.abstractmethod
    def inserter(self, store: object = None) -> Inserter:
        """A way in for items. With a writer's `BlobStore`, it sends each shared blob of that store once."""

    @abc.abstractmethod
    def run(self, call: ServiceCall[Result], deadline: Deadline) -> Result:
        """Make a call of the table in `protocol/calls.py`."""

    def run_on_each(self, call: ServiceCall[Result], deadline: Deadline) -> list[Result]:
        """Make a call that has a result for each shard. A service without shards counts as one."""
        result: Any = self.run(call, deadline)
        return result if self.is_sharded else [result]

    def draw(
        self, requests: Sequence[SampleRequest], updates: Sequence[Update], deadline: Deadline, handover: Handover
    ) -> Drawn:
        """Apply the updates, then serve every request or none. If `handover` fails, items that were used up go back."""
        return self.run(calls.draw(requests, updates, handover), deadline)

    def checkpoint(self, path: Path | None, deadline: Deadline) -> str | list[str]:
        self.check_can_save(path)
        return self.run(calls.checkpoint(), deadline)

    def check_can_save(self, path: Path | None) -> None:
        """Refuse what `checkpoint` is known to refuse."""
        if path is not None:
            raise InvalidInputError(
                "a remote client cannot name a path on the server: call client.checkpoint() to save in the server's "
                "checkpoint_dir, or server.checkpoint(path) in the server's process"
            )

    @abc.abstractmethod
    def close(self) -> None: ...

    def deliver_kept(self, deadline: Deadline) -> None:  # noqa: B027
        """Deliver what is kept for a server that was away."""

    def await_rows(self, need: Need, reason: str, deadline: Deadline, in_mix: bool = False) -> None:
        """Block until a draw is worth trying. Waits grow longer, so that idle samplers cost a server little."""
        which = f"table {need.table!r} is short of its {need.rows} rows: " if in_mix else ""
        end = time.monotonic() + _REDRAW_SECONDS
        while (now := time.monotonic()) < end:
            waited = now - deadline.started
            longest = min(waited / 2, self.longest_wait, deadline.end - now)
            status = self.run(calls.wait(need, max(deadline.next_slice(which + reason), longest), waited), deadline)
            if status.drawable >= need.rows:
                return
            reason = status.reason or reason
