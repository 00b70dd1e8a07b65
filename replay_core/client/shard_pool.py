"""Calling several servers at once, and keeping track of which are down."""

import functools
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from replay_core.client.remote import Remote
from replay_core.errors import InvalidInputError, ReplayError, UnavailableError, log, warn
from replay_core.limits import MAX_SHARDS, SHARD_SHIFT
from replay_core.waiting import Patience

Result = TypeVar("Result")
_UNREACHABLE_SECONDS, _SILENT_SECONDS = 1.0, 10.0  # after which a shard counts as down
_PROBE_SECONDS, _WORKER_IDLE_SECONDS = 0.25, 5.0


def tag(keys: np.ndarray, shard: int) -> np.ndarray:
    return keys | (shard << SHARD_SHIFT)


def untag(keys: np.ndarray) -> np.ndarray:
    return keys & ((1 << SHARD_SHIFT) - 1)


def by_shard(keys: np.ndarray, count: int) -> dict[int, np.ndarray]:
    """The positions of each shard's keys."""
    shards = keys >> SHARD_SHIFT
    return {shard: rows for shard in range(count) if len(rows := np.flatnonzero(shards == shard))}


class _Brief(Patience):
    """The patience for one shard of a call that can do without it."""

    __slots__ = ()

    def check_server(self, reason: str, since: float, limit: float | None, *, silent: bool = False) -> None:
        super().check_server(reason, since, _SILENT_SECONDS if silent else _UNREACHABLE_SECONDS, silent=silent)


class ShardPool:
    def __init__(self, shards: Sequence[Remote], tolerant: bool) -> None:
        addresses = [shard.endpoint.source for shard in shards]
        if not 0 < len(shards) <= MAX_SHARDS or any(addresses.count(each) > 1 for each in addresses):
            raise InvalidInputError(f"a sharded service needs 1 to {MAX_SHARDS} different addresses, got {addresses}")
        self.shards, self.tolerant = shards, tolerant
        self.down: dict[int, str] = {}  # with the reason
        self.closed = False
        self._idle: list[queue.SimpleQueue[Callable[[], None]]] = []
        self._lock = threading.Lock()

    def up(self, patience: Patience) -> list[int]:
        """The shards that are up. Waits if there is none."""
        since = time.monotonic()
        while not (up := [shard for shard in range(len(self.shards)) if shard not in self.down]):
            reason = f"every shard is down: {'; '.join(self.down.copy().values())}"
            patience.check_server(reason, since, self.shards[0].connect_timeout)
            time.sleep(0.02)
        patience.unreachable_since = None
        return up

    def each(
        self, calls: Mapping[int, Callable[[Patience], Result]], patience: Patience, *, needed: bool = False
    ) -> dict[int, Result]:
        """Make the calls in parallel. Shards that are down are left out of the result, unless they are `needed`."""
        outcomes: queue.SimpleQueue[tuple[int, Any, Exception | None]] = queue.SimpleQueue()
        optional, abandoned = self.tolerant and not needed, threading.Event()

        def run(shard: int) -> None:
            own = patience
            if optional:
                own = _Brief(patience.what, None, lambda: abandoned.is_set() or patience.cancelled())
                own.started = patience.started
            try:
                outcomes.put((shard, calls[shard](own), None))
            except Exception as error:
                outcomes.put((shard, None, error))

        shards = [shard for shard in calls if not (optional and shard in self.down)]
        try:
            for shard in shards[1:]:
                self._start(functools.partial(run, shard))
            if shards:
                run(shards[0])
            finished = sorted((outcomes.get() for _ in shards), key=lambda outcome: outcome[0])
        finally:
            abandoned.set()
        for shard, _, error in finished:
            if optional and isinstance(error, UnavailableError):
                self._mark_down(shard, str(error))
            elif error is not None:
                raise error
        return {shard: result for shard, result, error in finished if error is None}

    def _start(self, work: Callable[[], None]) -> None:
        with self._lock:
            inbox = self._idle.pop() if self._idle else None
        if inbox is None:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._work, args=(inbox,), name="replay-core shard call", daemon=True).start()
        inbox.put(work)

    def _work(self, inbox: "queue.SimpleQueue[Callable[[], None]]") -> None:
        while True:
            try:
                inbox.get(timeout=_WORKER_IDLE_SECONDS)()
            except queue.Empty:
                with self._lock:
                    if inbox in self._idle:
                        self._idle.remove(inbox)
                        return
            else:
                with self._lock:
                    self._idle.append(inbox)

    def _mark_down(self, shard: int, reason: str) -> None:
        with self._lock:
            if shard in self.down:
                return
            self.down[shard] = reason
        threading.Thread(target=self._probe, args=(shard,), name="replay-core shard probe", daemon=True).start()
        address = self.shards[shard].endpoint.address
        warn(f"shard {shard} at {address} is down, and work goes on over the others until it is back: {reason}")

    def _probe(self, shard: int) -> None:
        while not self.closed:
            try:
                self.shards[shard].describe([], Patience("a probe", 1.0, lambda: self.closed))
            except ReplayError:
                time.sleep(_PROBE_SECONDS)
            else:
                del self.down[shard]
                log.info("shard %d at %s is back", shard, self.shards[shard].endpoint.address)
                return

    def close(self) -> None:
        self.closed = True
        for shard in self.shards:
            shard.close()
