"""Calling several servers at once from one thread, and keeping track of which are down."""

import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from replay_core.client.remote import calls
from replay_core.client.remote.backend import Flight, Remote
from replay_core.client.remote.calls import Call
from replay_core.errors import InvalidInputError, ReplayError, ReplayWarning, UnavailableError, log, warn
from replay_core.limits import MAX_SHARDS, SHARD_SHIFT
from replay_core.protocol.calls import TableStatus, Update
from replay_core.sync import complete
from replay_core.threads import NoThreadError, Task, Workers, start_thread
from replay_core.waiting import SLICE, Deadline

# After these a shard counts as down.
_UNREACHABLE_SECONDS = 1.0
_SILENT_SECONDS = 10.0
_PROBE_SECONDS = 0.25


def tag(keys: np.ndarray, shard: int | np.ndarray) -> np.ndarray:
    return keys | (shard << SHARD_SHIFT)


def untag(keys: np.ndarray) -> np.ndarray:
    return keys & ((1 << SHARD_SHIFT) - 1)


def by_shard(keys: np.ndarray, count: int) -> dict[int, np.ndarray]:
    """The positions of each shard's keys."""
    order, spans = _sort_by_shard(keys, count)
    return {shard: order[span] for shard, span in spans.items()}


def _sort_by_shard(keys: np.ndarray, count: int) -> tuple[np.ndarray, dict[int, slice]]:
    """The keys' positions, shard by shard and otherwise in order, and each shard's part of those."""
    shards = (keys >> SHARD_SHIFT).astype(np.int8)
    order = shards.argsort(kind="stable")
    bounds = shards[order].searchsorted(np.arange(count + 1)).tolist()
    return order, {shard: slice(start, end) for shard, (start, end) in enumerate(pairwise(bounds)) if start < end}


class _ForShard(Deadline):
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


class _Round:
    """Calls to several shards. Only one that must first connect gets a thread, so that it holds up no other."""

    def __init__(self, workers: Workers, deadline: Deadline, optional: bool) -> None:
        self.results: dict[int, Any] = {}
        self.errors: dict[int, BaseException] = {}
        self._workers = workers
        self._deadline = deadline
        self._optional = optional
        self._sent: dict[int, Flight] = {}  # those that are this thread's to end
        self._tasks: dict[int, Task[Any]] = {}
        self._is_over: list[bool] = []  # filled when the caller leaves, so that no call outlives a Ctrl-C for long

    def run(self, calls: Sequence[tuple[int, Remote, Call]]) -> None:
        deadline = self._deadline
        is_over = self._is_over

        def cancelled() -> object:
            return is_over or deadline.cancelled()

        for shard, remote, call in calls:
            flight = Flight(remote, call, _ForShard(deadline, self._optional, cancelled))
            try:
                if flight.try_send():
                    self._sent[shard] = flight
                else:
                    self._tasks[shard] = self._workers.submit(flight.run)
            except ReplayError as error:
                self.errors[shard] = error
        for shard in list(self._sent):
            flight = self._sent.pop(shard)
            try:
                if flight.try_receive():
                    self.results[shard] = flight.result
                else:
                    self._tasks[shard] = self._workers.submit(flight.run)
            except (ReplayError, MemoryError) as error:
                self.errors[shard] = error
        for shard, task in self._tasks.items():
            while not task.done.wait(SLICE):  # each call keeps to the caller's deadline by itself
                pass
            if task.error is None:
                self.results[shard] = task.result()
            else:
                self.errors[shard] = task.error

    def end(self) -> None:
        self._is_over.append(True)
        for flight in self._sent.values():
            flight.end()


class ShardPool:
    def __init__(self, shards: Sequence[Remote], tolerant: bool) -> None:
        addresses = [shard.endpoint.source for shard in shards]
        if not 0 < len(shards) <= MAX_SHARDS or any(addresses.count(each) > 1 for each in addresses):
            raise InvalidInputError(f"a sharded service needs 1 to {MAX_SHARDS} different addresses, got {addresses}")
        self.shards = shards
        self.tolerant = tolerant and len(shards) > 1
        self.down: dict[int, str] = {}  # with the reason
        self.closed = False
        self._workers = Workers("shard call")

    def up(self, deadline: Deadline) -> list[int]:
        """The shards that are up. Waits if there is none."""
        since = time.monotonic()
        while not (up := [shard for shard in range(len(self.shards)) if shard not in self.down]):
            reason = f"every shard is down: {'; '.join(self.down.copy().values())}"
            deadline.check_server(reason, since, self.shards[0].connect_timeout)
            time.sleep(0.02)
        deadline.unreachable_since = None
        return up

    def ask_all(self, call: Callable[[int], Call], deadline: Deadline, *, needed: bool = False) -> dict[int, Any]:
        """Results by shard, from at least one."""
        while True:
            shards = range(len(self.shards)) if needed else self.up(deadline)
            if results := self.each({shard: call(shard) for shard in shards}, deadline, needed=needed):
                return results

    def route(self, updates: Sequence[Update]) -> dict[int, list[Update]]:
        routed: dict[int, list[Update]] = {}
        for update in updates:
            order, spans = _sort_by_shard(update.keys, len(self.shards))
            ordered = update._replace(keys=untag(update.keys)).select(order)
            for shard, span in spans.items():
                routed.setdefault(shard, []).append(ordered.select(span))
        return routed

    def status(
        self, tables: Sequence[str], updates: Sequence[Update], deadline: Deadline, is_brief: bool = False
    ) -> list[dict[int, TableStatus]]:
        """Apply the updates. Then, for each table, the status of every shard that is up."""
        routed = self.route(updates)
        results = self.ask_all(lambda shard: calls.status(tables, routed.get(shard, ()), is_brief), deadline)
        return [{shard: result[index] for shard, result in results.items()} for index in range(len(tables))]

    def each(self, calls: Mapping[int, Call], deadline: Deadline, *, needed: bool = False) -> dict[int, Any]:
        """Send every call, and then read every reply. Shards that are down are left out, unless they are `needed`."""
        optional = self.tolerant and not needed
        shards = sorted(calls.keys() - self.down.keys() if optional and self.down else calls)
        turn = _Round(self._workers, deadline, optional)
        try:
            turn.run([(shard, self.shards[shard], calls[shard]) for shard in shards])
        finally:
            turn.end()
        for shard, error in sorted(turn.errors.items()):
            if not optional or not isinstance(error, UnavailableError):
                raise error
            self._mark_down(shard, str(error))
        deadline.unreachable_since = None
        return {shard: turn.results[shard] for shard in shards if shard in turn.results}

    def _mark_down(self, shard: int, reason: str) -> None:
        if shard not in self.down:
            complete(self._start_probe, shard, reason)
            address = self.shards[shard].endpoint.address
            warn(f"shard {shard} at {address} is down, and work goes on over the others until it is back: {reason}")

    def _start_probe(self, shard: int, reason: str) -> None:
        self.down[shard] = reason
        try:
            # The probe must not keep a dropped client alive.
            start_thread("shard probe", _probe, weakref.ref(self), shard, self.shards[shard])
        except NoThreadError:
            self.down.pop(shard, None)  # nobody would notice its return, so each call tries it

    def close(self) -> None:
        self.closed = True
        self._workers.close()
        for shard in self.shards:
            shard.close()


def _probe(reference: "weakref.ref[ShardPool]", index: int, shard: Remote) -> None:
    def unwanted() -> bool:
        return getattr(reference(), "closed", True)

    while not unwanted():
        try:
            shard.status([], (), Deadline("a probe", _SILENT_SECONDS, unwanted))
        except (ReplayError, ReplayWarning):  # the warning of a restart, where warnings are errors
            time.sleep(_PROBE_SECONDS)
        else:
            if (pool := reference()) is not None and pool.down.pop(index, None) is not None:
                log.info("shard %d at %s is back", index, shard.endpoint.address)
            return
