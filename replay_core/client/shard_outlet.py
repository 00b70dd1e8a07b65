"""Spreading inserts over shards."""

import functools
import itertools
import os
from typing import Any

import numpy as np

from replay_core.client.backend import Backend, Cargo
from replay_core.client.shard_pool import ShardPool, tag
from replay_core.engine.calls import Admission
from replay_core.waiting import Patience

_ITEMS_A_TURN = 256  # a writer with fewer envs than there are shards moves on after so many
_writers = itertools.count()


class ShardedOutlet:
    """Items go to their own shard while it is up and admits them, and otherwise to any that does."""

    def __init__(self, backend: Backend, pool: ShardPool, store: Any, turn: list[int]) -> None:
        """`turn` holds the shard that is next in line, for all outlets of a client."""
        self._backend, self._pool, self._turn = backend, pool, turn
        self._outlets = [shard.outlet(store) for shard in pool.shards]
        self._first, self._streams, self._items = os.getpid() + next(_writers), 0, 0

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
        def send(shard: int, rows: np.ndarray, own: Patience) -> None:
            mode = admission
            while len(rows):
                chosen: Any = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows
                part = cargo.select(chosen)
                count = min(part.chunk(), len(rows))
                given = priorities[rows[:count]] if len(priorities) else priorities
                first, inserted = self._outlets[shard].offer(table, part.select(slice(count)), given, own, mode)
                keys[rows[:inserted]] = tag(np.arange(first, first + inserted), shard)
                if inserted < count:
                    return
                rows, mode = rows[count:], max(mode, Admission.CONTINUE)

        plan = self._route(len(keys), None if admission == Admission.BULK else streams, self._pool.up(patience))
        while True:
            self._pool.each({s: functools.partial(send, s, rows) for s, rows in plan.items() if len(rows)}, patience)
            if not len(left := np.flatnonzero(keys == 0)):
                return
            plan = self._spill(table, left, patience)

    def _route(self, count: int, streams: np.ndarray | None, up: list[int]) -> dict[int, np.ndarray]:
        if streams is None:
            start, self._turn[0] = self._turn[0], self._turn[0] + count
            return {up[(start + i) % len(up)]: rows for i, rows in enumerate(np.array_split(np.arange(count), len(up)))}
        total = len(self._outlets)
        self._streams = max(self._streams, int(streams.max()) + 1)
        turns = (self._items + np.arange(count)) // _ITEMS_A_TURN if self._streams < total else 0
        self._items += count
        homes = (streams + self._first + turns) % total
        homes = np.where(np.isin(homes, up), homes, np.array(up)[(streams + turns) % len(up)])
        return {shard: np.flatnonzero(homes == shard) for shard in up}

    def _spill(self, table: str, rows: np.ndarray, patience: Patience) -> dict[int, np.ndarray]:
        """Divide rows among the shards that have room, waiting for one if need be."""
        while True:
            calls = {s: functools.partial(self._pool.shards[s].survey, [table], ()) for s in self._pool.up(patience)}
            rooms = {shard: each[0].room for shard, each in self._pool.each(calls, patience).items()}
            if any(rooms.values()):
                break
            reason = self._backend.wait(table, False, len(rows), 0.0, patience).reason
            self._backend.await_turn(table, False, len(rows), reason, patience)
        plan, rooms = {}, {shard: room for shard, room in sorted(rooms.items(), key=lambda pair: pair[1]) if room}
        for index, (shard, room) in enumerate(rooms.items()):
            count = min(room, -(-len(rows) // (len(rooms) - index)))
            plan[shard], rows = rows[:count], rows[count:]
        return plan

    def tidy(self, patience: Patience) -> None:
        self._pool.each({shard: outlet.tidy for shard, outlet in enumerate(self._outlets)}, patience)

    def close(self) -> None:
        for outlet in self._outlets:
            outlet.close()
