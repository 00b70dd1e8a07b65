"""Spreading inserts over shards."""

import collections
import contextlib
import functools
import time
from typing import Any

import numpy as np

from replay_core.client.backend import Backend
from replay_core.client.inserter import Inserter, PendingItems, Rider
from replay_core.client.sharded.backlog import OwedCall, OwedItems
from replay_core.client.sharded.keys import by_shard, tag
from replay_core.client.sharded.pool import ShardPool
from replay_core.client.sharded.streams import StreamPlaces, choose_shards
from replay_core.client.sharded.tables import ShardedTable
from replay_core.errors import RowsLostError
from replay_core.gate import handle_signals
from replay_core.protocol import calls
from replay_core.protocol.calls import Admission, Need, ServiceCall, TableStatus, Write, Written
from replay_core.spec.limiters import UNLIMITED
from replay_core.storage.steps.stamped import StampedRows
from replay_core.waiting import Deadline

_ITEMS_A_TURN = 256  # a writer with fewer envs than there are shards moves on after at most so many


class ShardedInserter(Inserter):
    """A way into all shards.

    Items go to their own shard while it is up and admits them, and otherwise to any that does.
    `Steps` leave their shard only while it is down, since a stream that moves is cut there.

    Each round first asks the shards how they stand. So items go only to shards that have just answered, a call that
    is cut short has put in its first items, and the default priority is the largest of all shards.
    """

    def __init__(self, backend: Backend, pool: ShardPool, store: Any) -> None:
        super().__init__(backend.run, is_writer=store is not None)
        self._pool = pool
        self._inserters = [shard.inserter(store) for shard in pool.shards]
        self._first_home: int | None = None  # the home of a writer's first stream
        self._awaited_shard: int | None = None  # by steps, which no other shard may take
        # These three are by table.
        self._streams: dict[str, int] = {}  # how many there are, as far as its items have shown
        self._items: dict[str, int] = {}  # how many were put while it had fewer streams than there are shards
        self._places: dict[str, StreamPlaces] = collections.defaultdict(lambda: StreamPlaces(len(pool.shards)))

    def describe_shards(self) -> dict[str, Any]:
        places = {table: each.describe() for table, each in self._places.items()}
        return {"first": self._first_home, "streams": dict(self._streams), "items": dict(self._items), "places": places}

    def resume(self, writer: int, shards: Any) -> None:
        self.writer = writer
        if shards is not None:
            self._first_home = shards["first"]
            self._streams = dict(shards["streams"])
            self._items = dict(shards["items"])
            for table, places in shards["places"].items():
                self._places[table].resume(places)

    def _enroll(self, deadline: Deadline) -> int:
        """The home of the writer's first stream. Shards number writers, so homes differ, and repeat in each run."""
        if self._first_home is None:
            numbers = self._pool.ask_all(calls.enroll(), deadline)
            self._first_home = int(numbers[min(numbers)])
        return self._first_home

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
        known = self._pool.table(table, deadline)
        write = Write(table, None, priorities, admission, are_defaults=not len(priorities), writer=self.writer)
        self._awaited_shard = None
        first = self._enroll(deadline) if self._is_writer else known.turn
        known.turn += len(keys)
        if streams is None or not isinstance(pending, StampedRows):
            streams = None if admission == Admission.BULK else streams
            homes = first + self._homes(known, len(keys), streams)
            self._place(known, write, pending, keys, homes, deadline, fill_first=streams is None)
            return
        try:
            self._place(known, write, pending, keys, first + streams.astype(np.int64), deadline, fill_first=False)
        finally:
            names = pending.stamps["stream"]
            reached = pending.stamps["position"] + 1
            for shard, rows in by_shard(np.where(keys, keys, -1), len(self._inserters)).items():
                self._places[table].note_steps(shard, names[rows], reached[rows])
        self._send_ends(table, deadline)

    def _place(
        self,
        table: ShardedTable,
        write: Write,
        pending: PendingItems,
        keys: np.ndarray,
        homes: np.ndarray,
        deadline: Deadline,
        fill_first: bool,
    ) -> None:
        """Put every item in. With `fill_first`, the first round prefers shards that need not evict."""
        are_steps = isinstance(pending, StampedRows)
        # A stream's later steps must not overtake those in a backlog, so no limiter may hold these.
        late = Admission.BULK if are_steps and not table.info.limiter.admits_whole_calls else Admission.CONTINUE
        left = np.arange(len(keys))
        while len(left):
            handle_signals()
            statuses = self._pool.status(write.table, deadline)
            if not (rooms := _rooms(table, statuses, write.admission)):
                self._await_room(write.table, len(left), deadline)
                continue
            if fill_first:
                rooms = _unused(table, statuses, rooms) or rooms
                fill_first = False
            if write.are_defaults:
                largest = max((status.largest for status in statuses.values() if status.size), default=1.0)
                write = write._replace(priorities=np.full(len(keys), largest))
            now = left if are_steps else left[: sum(rooms.values())]
            shards = choose_shards(homes[now], list(statuses), len(self._inserters))
            plan = {shard: now[shards == shard][:room] for shard, room in rooms.items()}
            if not are_steps:
                _share_rest(plan, now, rooms)
            if not (plan := {shard: rows for shard, rows in plan.items() if len(rows)}):
                self._await_shard(int(shards[0]), write.table, len(left), deadline)
            with contextlib.suppress(RowsLostError):  # a connection is a new one, so its shard's rows are sent anew
                self._send_plan(plan, write, pending, keys, late, deadline)
            left = np.flatnonzero(keys == 0)
            if 0 < len(left) < len(keys):
                write = _continued(write)

    def _send_plan(
        self,
        plan: dict[int, np.ndarray],
        write: Write,
        pending: PendingItems,
        keys: np.ndarray,
        late: Admission,
        deadline: Deadline,
    ) -> None:
        """Send each shard its rows, a message a round, until it takes only a part of one.

        A message that has had to wait in a backlog has at least the admission `late`.
        """
        rests = {s: (rows, pending.select(rows if self._is_writer else _as_slice(rows))) for s, rows in plan.items()}
        sent: dict[int, tuple[np.ndarray, PendingItems]] = {}

        def make_call(shard: int) -> ServiceCall[Any]:
            rows, rest = rests[shard]
            first = slice(rest.chunk())
            rows, items = sent[shard] = rows[first], rest.select(first)
            own = write._replace(packed=self._items_of(items), priorities=write.priorities[rows])
            return self._inserters[shard].call_of(own).then(functools.partial(note_keys, shard, rows))

        def note_keys(shard: int, rows: np.ndarray, written: Written) -> int:
            first_key, inserted = written
            keys[rows[:inserted]] = tag(np.arange(first_key, first_key + inserted), shard)
            return inserted

        def owe(shard: int, lost: "ServiceCall[Any] | None") -> None:
            if lost is not None:  # the shard may have the items, so no other may take them
                rows, items = sent[shard]
                owed = OwedItems(lost, items, max(write.admission, late), self._pool.backlogs[shard])
                self._pool.owe(shard, owed)
                keys[rows] = tag(owed.keys, shard)

        while rests:
            taken = self._pool.each(rests, make_call, deadline, on_missed=owe)
            rests = {
                shard: (rows[taken[shard] :], rest.select(slice(taken[shard], None)))
                for shard, (rows, rest) in rests.items()
                if shard in taken and taken[shard] == len(sent[shard][0]) < len(rows)
            }
            if rests:
                write = _continued(write)

    def _await_shard(self, shard: int, table: str, count: int, deadline: Deadline) -> None:
        """Block until the shard admits an insert, or for one slice of the deadline."""
        self._awaited_shard = shard
        need = Need(table, count, sampling=False)
        waited = time.monotonic() - deadline.started
        if statuses := self._pool.each([shard], calls.wait(need, 0.0, waited), deadline):
            seconds = deadline.next_slice(f"shard {shard}: {statuses[shard].reason}")
            self._pool.each([shard], calls.wait(need, seconds, waited), deadline)

    def _homes(self, table: ShardedTable, count: int, streams: np.ndarray | None) -> np.ndarray:
        """For each item, how many shards after the first its own is. It does not depend on where a put ends."""
        if not self._is_writer:
            return np.arange(count)
        name = table.info.name
        homes = np.zeros(count, np.int64) if streams is None else streams.astype(np.int64)
        if (known := self._streams.get(name, 0)) < len(self._inserters):
            earlier = self._items.get(name, 0)
            seen = np.maximum.accumulate(np.maximum(homes + 1, known))
            smallest = min(part.max_size for part in table.parts.values())
            turns = (earlier + np.arange(count)) // min(max(smallest // 8, 1), _ITEMS_A_TURN)
            homes += np.where(seen < len(self._inserters), turns, 0)
            self._streams[name] = int(seen.max(initial=known))
            self._items[name] = earlier + count
        return homes

    def has_room(self, table: str, deadline: Deadline) -> bool:
        statuses = self._pool.status(table, deadline)
        awaited = self._awaited_shard
        return any(status.room for shard, status in statuses.items() if awaited in (None, shard))

    def _send(self, write: Write, deadline: Deadline, rider: Rider | None = None) -> Written:
        """Send a write's ends. Its items are left to `put`, since placing them needs a look at all shards first."""
        if len(write.ends):
            self._places[write.table].note_ends(write.ends)
            self._send_ends(write.table, deadline)
        return Written(0, 0)

    def _send_ends(self, table: str, deadline: Deadline) -> None:
        places = self._places[table]
        if not (due := places.due_ends()):
            return
        writes = {shard: Write(table, None, ends=ends, writer=self.writer) for shard, ends in due.items()}

        def owe(shard: int, lost: ServiceCall[Any] | None) -> None:
            what = f"the ends of {len(due[shard])} episodes in {table!r}"
            self._pool.owe(shard, OwedCall(what, functools.partial(calls.write, writes[shard]), due[shard].nbytes))

        self._pool.each(due, lambda shard: self._inserters[shard].call_of(writes[shard]), deadline, on_missed=owe)
        for shard, ends in due.items():
            places.confirm(shard, ends)

    def tidy(self, deadline: Deadline) -> None:
        tidies = {shard: call for shard, each in enumerate(self._inserters) if (call := each.tidy_call()) is not None}
        self._pool.each(tidies, tidies.__getitem__, deadline)

    def close(self) -> None:
        for inserter in self._inserters:
            inserter.close()


def _as_slice(rows: np.ndarray) -> slice | np.ndarray:
    """The same rows, without a copy where they are evenly spaced."""
    step = int(rows[1] - rows[0]) if len(rows) > 1 else 1
    is_even = len(rows) <= 2 or (rows[1:] - rows[:-1] == step).all()
    return slice(rows[0], rows[-1] + 1, step) if is_even else rows


def _continued(write: Write) -> Write:
    """The write for the rest of a call of which some items have gone in."""
    return write._replace(admission=max(write.admission, Admission.CONTINUE))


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


def _share_rest(plan: dict[int, np.ndarray], rows: np.ndarray, rooms: dict[int, int]) -> None:
    """Add to each shard's rows an even share of those that found no room at home. The rooms must suffice."""
    if sum(map(len, plan.values())) == len(rows):
        return
    rest = np.setdiff1d(rows, np.concatenate(list(plan.values())), assume_unique=True)
    spare = sorted((room - len(plan[shard]), shard) for shard, room in rooms.items())
    for index, (room, shard) in enumerate(spare):
        count = min(room, -(-len(rest) // (len(spare) - index)))
        plan[shard] = np.sort(np.concatenate([plan[shard], rest[:count]]))
        rest = rest[count:]
