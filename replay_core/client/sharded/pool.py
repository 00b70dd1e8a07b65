"""Calling several servers at once, and keeping track of which are down."""

import functools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from replay_core.client.remote.backend import Remote
from replay_core.errors import InvalidInputError, ReplayError, ReplayWarning, UnavailableError, log, warn
from replay_core.limits import MAX_SHARDS, SHARD_SHIFT
from replay_core.protocol.calls import TableStatus, Update
from replay_core.sync import complete
from replay_core.threads import NoThreadError, Task, Workers, start_thread
from replay_core.waiting import SLICE, Deadline

Result = TypeVar("Result")
# After these a shard counts as down.
_UNREACHABLE_SECONDS = 1.0
_SILENT_SECONDS = 10.0
_PROBE_SECONDS = 0.25


def tag(keys: np.ndarray, shard: int) -> np.ndarray:
    return keys | (shard << SHARD_SHIFT)


def untag(keys: np.ndarray) -> np.ndarray:
    return keys & ((1 << SHARD_SHIFT) - 1)


def by_shard(keys: np.ndarray, count: int) -> dict[int, np.ndarray]:
    """The positions of each shard's keys."""
    shards = keys >> SHARD_SHIFT
    return {shard: rows for shard in range(count) if len(rows := np.flatnonzero(shards == shard))}


class _ForShard(Deadline):
    """A call's deadline with one shard. If the call can do without that shard, it is brief."""

    __slots__ = ("_optional", "_whole")

    def __init__(self, whole: Deadline, optional: bool, abandoned: list[bool]) -> None:
        super().__init__(whole.what, None, lambda: abandoned or whole.cancelled())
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

    def ask_all(
        self, call: Callable[[int, Deadline], Result], deadline: Deadline, *, needed: bool = False
    ) -> dict[int, Result]:
        """Results by shard, from at least one."""
        while True:
            shards = range(len(self.shards)) if needed else self.up(deadline)
            if results := self.each({s: functools.partial(call, s) for s in shards}, deadline, needed=needed):
                return results

    def route(self, updates: Sequence[Update]) -> dict[int, list[Update]]:
        routed: dict[int, list[Update]] = {}
        for update in updates:
            for shard, rows in by_shard(update.keys, len(self.shards)).items():
                own = update.select(rows)
                routed.setdefault(shard, []).append(own._replace(keys=untag(own.keys)))
        return routed

    def status(
        self, tables: Sequence[str], updates: Sequence[Update], deadline: Deadline
    ) -> list[dict[int, TableStatus]]:
        """Apply the updates. Then, for each table, the status of every shard that is up."""
        routed = self.route(updates)
        results = self.ask_all(lambda s, own: self.shards[s].status(tables, routed.get(s, ()), own), deadline)
        return [{shard: result[index] for shard, result in results.items()} for index in range(len(tables))]

    def each(
        self, calls: Mapping[int, Callable[[Deadline], Result]], deadline: Deadline, *, needed: bool = False
    ) -> dict[int, Result]:
        """Make the calls in parallel. Shards that are down are left out of the result, unless they are `needed`."""
        optional = self.tolerant and not needed
        abandoned: list[bool] = []  # filled when the caller leaves, so that no call outlives a Ctrl-C for long
        shards = sorted(shard for shard in calls if not (optional and shard in self.down))
        works = {shard: functools.partial(calls[shard], _ForShard(deadline, optional, abandoned)) for shard in shards}
        tasks: dict[int, Task[Result]] = {}
        try:
            for shard in shards[1:]:
                tasks[shard] = self._workers.submit(works[shard])
            for shard in shards[:1]:
                tasks[shard] = Task(works[shard])
                tasks[shard].run_here()
            for task in tasks.values():
                while not task.done.wait(SLICE):  # each call keeps to the caller's deadline by itself
                    pass
        finally:
            abandoned.append(True)
        results = {}
        for shard in shards:
            error = tasks[shard].error
            if optional and isinstance(error, UnavailableError):
                self._mark_down(shard, str(error))
            else:
                results[shard] = tasks[shard].result()
        deadline.unreachable_since = None
        return results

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
