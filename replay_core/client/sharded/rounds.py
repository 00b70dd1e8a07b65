"""Calling several servers at once from one thread."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from replay_core.client.remote.backend import PendingCall, Remote
from replay_core.errors import ReplayError, UnavailableError
from replay_core.gate import handle_signals
from replay_core.protocol.calls import ServiceCall
from replay_core.threads import Workers
from replay_core.waiting import ANSWER_GRACE, TICK, Deadline

# After these a shard counts as down.
_UNREACHABLE_SECONDS = 1.0
_SILENT_SECONDS = 10.0


class ShardDeadline(Deadline):
    """A call's deadline with one shard. If the call can do without that shard, it is brief."""

    __slots__ = ("_optional", "_whole")

    def __init__(self, whole: Deadline, optional: bool, cancelled: Callable[[], object]) -> None:
        super().__init__(whole.what, None, cancelled)
        self.started = whole.started
        self.end = whole.end
        self._whole = whole
        self._optional = optional

    def check_server(self, reason: str, since: float, limit: float | None, *, silent: bool = False) -> None:
        if not self._optional and not self.cancelled():
            self._whole.check_server(reason, since, limit, silent=silent)
            return
        super().check_server(reason, since, limit, silent=silent)
        if time.monotonic() - since >= (_SILENT_SECONDS if silent else _UNREACHABLE_SECONDS):
            raise UnavailableError(reason)


def run_round(
    remotes: Sequence[Remote],
    made: Mapping[int, ServiceCall[Any]],
    deadline: Deadline,
    optional: bool,
    workers: Workers,
    outcomes: dict[int, Any],
) -> None:
    """Send each shard its call, and then read every reply. `outcomes` gets each result or error as it comes.

    Only a call that must first connect gets a thread, so that it holds up no other.
    """
    is_over = False  # once the caller has left, so that no call outlives a Ctrl-C for long
    sent = {}  # the calls that are this thread's to end
    tasks = {}

    def cancelled() -> object:
        return is_over or deadline.cancelled()

    try:
        for shard, call in made.items():
            try:
                pending = PendingCall(remotes[shard], call, ShardDeadline(deadline, optional, cancelled))
                if pending.try_send():
                    sent[shard] = pending
                else:
                    tasks[shard] = workers.submit(pending.run)
            except (ReplayError, MemoryError) as error:  # the replies of the shards before it must still be read
                outcomes[shard] = error
        for shard in list(sent):
            pending = sent.pop(shard)
            try:
                if pending.try_receive():
                    outcomes[shard] = pending.result
                else:
                    tasks[shard] = workers.submit(pending.run)
            except (ReplayError, MemoryError) as error:
                outcomes[shard] = error
        for shard, task in tasks.items():
            while not task.done.wait(TICK):  # each call keeps to the caller's deadline by itself
                handle_signals(ANSWER_GRACE)
            outcomes[shard] = task.error or task.result()
    finally:
        is_over = True
        for pending in sent.values():
            pending.end()
