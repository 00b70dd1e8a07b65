"""Spreading inserts over shards."""

import collections
import functools
import itertools
import os
from typing import Any

import numpy as np

from replay_core.client.backend import Backend, PendingItems
from replay_core.client.sharded.pool import ShardPool, tag
from replay_core.client.sharded.tables import Catalog, ShardedTable
from replay_core.protocol.calls import Admission, TableStatus
from replay_core.spec.limiters import UNLIMITED
from replay_core.waiting import Deadline

_ITEMS_A_TURN = 256  # a writer with fewer envs than there are shards moves on after at most so many
_writers = itertools.count()


class ShardedInserter:
    """Items go to their own shard while it is up and admits them, and otherwise to any that does.

    Each round first asks the shards how they stand. So items go only to shards that have just answered, a call that
    is cut short has put in its first items, and the default priority is the largest of all shards.
    """

    def __init__(self, backend: Backend, pool: ShardPool, catalog: Catalog, store: Any) -> None:
        self._backend, self._pool, self._catalog, self._is_writer = backend, pool, catalog, store is not None
        self._inserters = [shard.inserter(store) for shard in pool.shards]
        self._first = os.getpid() + next(_writers) if self._is_writer else 0  # writers don't all start at one shard
        self._streams = 0
        self._items: collections.Counter[str] = collections.Counter()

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
        def send(shard: int, rows: np.ndarray, values: np.ndarray, mode: Admission, own: Deadline) -> None:
            rest = pending.select(rows if self._is_writer else _as_slice(rows))
            while len(rows):
                count = min(rest.chunk(), len(rows))
                part = rest.select(slice(count))
                first, inserted = self._inserters[shard].offer(table, part, values[rows[:count]], own, mode)
                keys[rows[:inserted]] = tag(np.arange(first, first + inserted), shard)
                if inserted < count:
                    return
                rest, rows, mode = rest.select(slice(count, None)), rows[count:], max(mode, Admission.CONTINUE)

        known, left = self._catalog.table(table, deadline), np.arange(len(keys))
        if admission == Admission.BULK:
            streams = None
        homes, fill_first = self._homes(known, len(keys), streams), streams is None
        while len(left):
            (statuses,) = self._pool.status([table], (), deadline)
            if not (rooms := _rooms(known, statuses, admission)):
                reason = self._backend.wait(table, False, len(left), 0.0, deadline).reason
                self._backend.await_turn(table, False, len(left), reason, deadline)
                continue
            if fill_first:
                rooms, fill_first = _unused(known, statuses, rooms) or rooms, False
            values = priorities if len(priorities) else np.full(len(keys), _largest(statuses))
            now = left[: sum(rooms.values())]
            plan = _fit(now, _rehouse(homes[now], list(statuses), len(self._inserters)), rooms)
            self._pool.each(
                {s: functools.partial(send, s, rows, values, admission) for s, rows in plan.items()}, deadline
            )
            if len(left := np.flatnonzero(keys == 0)) < len(keys):
                admission = max(admission, Admission.CONTINUE)

    def _homes(self, table: ShardedTable, count: int, streams: np.ndarray | None) -> np.ndarray:
        """A number for each item whose remainder by the number of shards is its shard."""
        if not self._is_writer:
            table.turn += count
            return np.arange(table.turn - count, table.turn)
        homes = np.full(count, self._first) + (0 if streams is None else streams)
        self._streams = max(self._streams, int(homes.max(initial=0)) - self._first + 1)
        if self._streams < len(self._inserters):
            smallest, name = min(part.max_size for part in table.parts.values()), table.info.name
            homes += (self._items[name] + np.arange(count)) // min(max(smallest // 8, 1), _ITEMS_A_TURN)
            self._items[name] += count
        return homes

    def tidy(self, deadline: Deadline) -> None:
        self._pool.each({shard: inserter.tidy for shard, inserter in enumerate(self._inserters)}, deadline)

    def close(self) -> None:
        for inserter in self._inserters:
            inserter.close()


def _as_slice(rows: np.ndarray) -> slice | np.ndarray:
    """The same rows, without a copy where they are evenly spaced."""
    step = int(rows[1] - rows[0]) if len(rows) > 1 else 1
    return slice(rows[0], rows[-1] + 1, step) if (np.diff(rows) == step).all() else rows


def _largest(statuses: dict[int, TableStatus]) -> float:
    return max((status.largest for status in statuses.values() if status.size), default=1.0)


def _rooms(table: ShardedTable, statuses: dict[int, TableStatus], admission: Admission) -> dict[int, int]:
    """How many items each shard would take now, for those that would take any."""
    limiter = table.info.limiter
    is_load = admission == Admission.BULK and limiter.keeps_balance
    if is_load or (admission == Admission.CONTINUE and limiter.admits_whole_calls):
        return dict.fromkeys(statuses, UNLIMITED)
    return {shard: status.room for shard, status in statuses.items() if status.room}


def _unused(table: ShardedTable, statuses: dict[int, TableStatus], rooms: dict[int, int]) -> dict[int, int]:
    """The part of the rooms that needs no eviction. Under `max_bytes` a shard may never reach its `max_size`."""
    parts = {shard: part for shard, part in table.parts.items() if shard in rooms}
    if any(part.max_bytes for part in parts.values()):
        return {}
    free = {shard: min(part.max_size - statuses[shard].size, rooms[shard]) for shard, part in parts.items()}
    return {shard: count for shard, count in free.items() if count > 0}


def _rehouse(homes: np.ndarray, up: list[int], total: int) -> np.ndarray:
    """Each item's shard. Those of a shard that is down are spread over the rest, an env's steps still together."""
    shards = homes % total
    if len(up) == total:
        return shards
    return np.where(np.isin(shards, up), shards, np.array(up)[homes // total % len(up)])


def _fit(rows: np.ndarray, shards: np.ndarray, rooms: dict[int, int]) -> dict[int, np.ndarray]:
    """Each shard's rows: its own as far as it has room, and an even share of the others. The rooms must suffice."""
    plan = {shard: rows[shards == shard][:room] for shard, room in rooms.items()}
    if sum(map(len, plan.values())) < len(rows):
        rest = np.setdiff1d(rows, np.concatenate(list(plan.values())), assume_unique=True)
        spare = sorted((room - len(plan[shard]), shard) for shard, room in rooms.items())
        for index, (room, shard) in enumerate(spare):
            count = min(room, -(-len(rest) // (len(spare) - index)))
            plan[shard], rest = np.sort(np.concatenate([plan[shard], rest[:count]])), rest[count:]
    return {shard: own for shard, own in plan.items() if len(own)}
