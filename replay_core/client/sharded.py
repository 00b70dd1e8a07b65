"""Several servers as one service. A key's top bits are its shard's position in the list of addresses."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay_core.client.backend import Backend
from replay_core.client.remote import Remote
from replay_core.client.shard_draws import Split, concatenate, cut, make_global, shares_of
from replay_core.client.shard_outlet import ShardedOutlet
from replay_core.client.shard_pool import ShardPool, by_shard, tag, untag
from replay_core.engine.calls import Ask, Blocked, Drawn, Standing, Update
from replay_core.engine.config import TableInfo
from replay_core.engine.limiters import UNLIMITED
from replay_core.engine.selectors import Prioritized, Uniform
from replay_core.errors import InvalidInputError, UnavailableError, warn
from replay_core.waiting import Patience

_WAIT_SECONDS = 0.05  # shards are waited for together, so one that is ready is noticed only when the others return
_SUMMED = [field.name for field in dataclasses.fields(TableInfo) if field.type in (int, "int")]


class Sharded(Backend):
    def __init__(self, shards: Sequence[Remote], *, tolerant: bool) -> None:
        self._pool, self._shards = ShardPool(shards, tolerant), shards
        self.connect_timeout = shards[0].connect_timeout
        self._turn = [0]
        self._tables: dict[str, tuple[TableInfo, np.random.Generator]] = {}
        self._spare: dict[str, Drawn] = {}  # used-up items whose batch could not be completed; they go out first
        self._lock = threading.Lock()

    def _ask_all(
        self, call: Callable[[int, Patience], Any], patience: Patience, needed: bool = False
    ) -> dict[int, Any]:
        """Results by shard, from at least one."""
        while True:
            shards = range(len(self._shards)) if needed else self._pool.up(patience)
            calls = {shard: functools.partial(call, shard) for shard in shards}
            if results := self._pool.each(calls, patience, needed=needed):
                return results

    def outlet(self, store: object = None) -> ShardedOutlet:
        return ShardedOutlet(self, self._pool, store, self._turn)

    def _route(self, updates: Sequence[Update]) -> dict[int, list[Update]]:
        routed: dict[int, list[Update]] = {}
        for table, keys, priorities in updates:
            for shard, rows in by_shard(keys, len(self._shards)).items():
                routed.setdefault(shard, []).append(Update(table, untag(keys[rows]), priorities[rows]))
        return routed

    def _standings(
        self, tables: Sequence[str], updates: Sequence[Update], patience: Patience
    ) -> list[dict[int, Standing]]:
        routed = self._route(updates)
        results = self._ask_all(lambda s, own: self._shards[s].survey(tables, routed.get(s, ()), own), patience)
        return [{shard: result[index] for shard, result in results.items()} for index in range(len(tables))]

    def _table(self, name: str, patience: Patience) -> tuple[TableInfo, np.random.Generator]:
        if name not in self._tables:
            (info,) = self.describe([name], patience)
            # Seeded by the table's state, so that a seeded run repeats, and yet a new client starts somewhere new.
            self._tables[name] = info, np.random.default_rng([info.num_inserted, info.num_sampled])
        return self._tables[name]

    def draw(self, asks: Sequence[Ask], updates: Sequence[Update], patience: Patience) -> list[Drawn] | Blocked:
        tables = {ask.table: self._table(ask.table, patience) for ask in asks}
        with self._lock:
            taken = {ask.table: [self._spare.pop(ask.table)] for ask in asks if ask.table in self._spare}
        try:
            while True:
                splits = {}
                for ask, standings in zip(asks, self._standings(list(tables), updates, patience)):
                    info, random = tables[ask.table]
                    if info.max_times_sampled:
                        self._check_servable(ask, info)
                        ask = Ask(ask.table, ask.rows - sum(each.info.shape[1] for each in taken.get(ask.table, ())))
                    if sum(standing.drawable for standing in standings.values()) < ask.rows:
                        return Blocked(ask.table, ask.rows, self.wait(ask.table, True, ask.rows, 0.0, patience).reason)
                    if ask.rows > 0:
                        splits[ask.table] = Split(
                            ask, standings, not isinstance(info.sampler, (Uniform, Prioritized)), random
                        )
                updates, parts = (), self._draw_splits(splits, patience)
                for table, split in splits.items():
                    if tables[table][0].max_times_sampled:
                        taken.setdefault(table, []).extend(split.piece(*pair) for pair in parts[table].items())
                # Another client, or a fault, may have come between the survey and the draw.
                if all(parts[table].keys() == split.asks.keys() for table, split in splits.items()):
                    return [
                        _first_rows(taken, ask) if ask.table in taken else splits[ask.table].join(parts[ask.table])
                        for ask in asks
                    ]
        finally:
            with self._lock:
                for table, pieces in taken.items():
                    if pieces:
                        self._spare[table] = concatenate(
                            pieces + ([self._spare[table]] if table in self._spare else [])
                        )

    def _check_servable(self, ask: Ask, info: TableInfo) -> None:
        most = info.max_size * (info.max_times_sampled or 0)
        if ask.rows > most and not self._pool.down:
            self._tables.pop(ask.table, None)  # it may have been described while a shard was down
            raise InvalidInputError(
                f"table {ask.table!r}: a batch of {ask.rows} can never be served; the most is {most}"
            )

    def _draw_splits(self, splits: dict[str, Split], patience: Patience) -> dict[str, dict[int, Drawn]]:
        asks: dict[int, list[Ask]] = {}
        for split in splits.values():
            for shard, ask in split.asks.items():
                asks.setdefault(shard, []).append(ask)
        calls = {shard: functools.partial(self._shards[shard].draw, own, ()) for shard, own in asks.items()}
        parts: dict[str, dict[int, Drawn]] = {table: {} for table in splits}
        for shard, result in self._pool.each(calls, patience).items():
            for ask, drawn in zip(asks[shard], () if isinstance(result, Blocked) else result):
                parts[ask.table][shard] = drawn
        return parts

    def update(self, updates: Sequence[Update], patience: Patience) -> int:
        calls = {
            shard: functools.partial(self._shards[shard].update, own) for shard, own in self._route(updates).items()
        }
        return sum(self._pool.each(calls, patience).values())

    def fetch(self, table: str, keys: np.ndarray, patience: Patience) -> Drawn:
        rows = by_shard(keys, len(self._shards))

        def call(shard: int, own: Patience) -> tuple[Standing, Drawn | None]:
            drawn = self._shards[shard].fetch(table, untag(keys[rows[shard]]), own) if shard in rows else None
            return self._shards[shard].survey([table], (), own)[0], drawn

        results = self._ask_all(call, patience)
        if missing := rows.keys() - results.keys():
            raise UnavailableError(f"{patience.what} needs shard {min(missing)}, which is down")
        shares, size = (
            shares_of({s: each[0] for s, each in results.items()}),
            sum(each[0].size for each in results.values()),
        )
        parts = {shard: results[shard][1] for shard in rows}
        found = {
            shard: rows[shard] if part.places is None else rows[shard][part.places] for shard, part in parts.items()
        }
        places = np.sort(np.concatenate([np.empty(0, np.int64), *found.values()]))
        info, blocks = np.empty((5, len(places)), np.int64), []
        for shard, part in parts.items():
            make_global(part.info, shard, shares.get(shard, 0.0), size)
            at = np.searchsorted(places, found[shard])
            info[:, at] = part.info
            blocks += [block.moved(at) for block in part.data]
        return Drawn(info, blocks, None if len(places) == len(keys) else places)

    def keys(self, table: str, patience: Patience) -> np.ndarray:
        """Shard by shard, and oldest first within each."""
        results = self._ask_all(lambda shard, own: tag(self._shards[shard].keys(table, own), shard), patience, True)
        return np.concatenate(list(results.values()))

    def delete(self, table: str, keys: np.ndarray, patience: Patience) -> int:
        rows = by_shard(keys, len(self._shards))
        calls = {s: functools.partial(self._shards[s].delete, table, untag(keys[own])) for s, own in rows.items()}
        return sum(self._pool.each(calls, patience, needed=True).values())

    def clear(self, table: str, patience: Patience) -> None:
        self._ask_all(lambda shard, own: self._shards[shard].clear(table, own), patience, True)
        self._spare.pop(table, None)

    def survey(self, tables: Sequence[str], updates: Sequence[Update], patience: Patience) -> list[Standing]:
        return [_combine(standings) for standings in self._standings(tables, updates, patience)]

    def wait(self, table: str, sampling: bool, rows: int, seconds: float, patience: Patience) -> Standing:
        (standings,) = self._standings([table], (), patience)
        whole = _combine(standings)
        if whole.drawable >= rows if sampling else whole.room:
            return whole

        def call(shard: int, own: Patience) -> Standing:
            more = standings[shard].drawable + 1 if sampling and shard in standings else rows
            return self._shards[shard].wait(table, sampling, more, min(seconds, _WAIT_SECONDS), own)

        return _combine(self._ask_all(call, patience))

    def describe(self, tables: Sequence[str], patience: Patience) -> list[TableInfo]:
        results = self._ask_all(lambda shard, own: self._shards[shard].describe(tables, own), patience)
        by_name: dict[str, list[tuple[int, TableInfo]]] = {}
        for shard, infos in results.items():
            for info in infos:
                by_name.setdefault(info.name, []).append((shard, info))
        return [_merge(pairs) for pairs in by_name.values()]

    def checkpoint(self, patience: Patience) -> list[str]:
        return list(self._ask_all(lambda shard, own: self._shards[shard].checkpoint(own), patience, True).values())

    def close(self) -> None:
        self._pool.close()
        for table, spare in self._spare.items():
            warn(f"{spare.info.shape[1]} items were taken from {table!r} for a batch that was never completed")


def _first_rows(taken: dict[str, list[Drawn]], ask: Ask) -> Drawn:
    whole = concatenate(taken[ask.table])
    total = whole.info.shape[1]
    taken[ask.table] = [cut(whole, ask.rows, total)] if total > ask.rows else []
    return cut(whole, 0, ask.rows) if total > ask.rows else whole


def _combine(standings: dict[int, Standing]) -> Standing:
    each = standings.values()
    return Standing(
        size=sum(standing.size for standing in each),
        mass=sum(standing.mass for standing in each),
        least=min((standing.least for standing in each if standing.least), default=0.0),
        drawable=min(sum(standing.drawable for standing in each), UNLIMITED),
        room=min(sum(standing.room for standing in each), UNLIMITED),
        reason="; ".join(
            f"shard {shard}: {standing.reason}" for shard, standing in standings.items() if standing.reason
        ),
    )


def _merge(pairs: list[tuple[int, TableInfo]]) -> TableInfo:
    """Counts and capacities are sums. The settings are those of one shard."""
    infos = [info for _, info in pairs]
    totals: dict[str, Any] = {name: sum(getattr(info, name) for info in infos) for name in _SUMMED}
    return dataclasses.replace(
        infos[0],
        **totals,
        max_bytes=sum(info.max_bytes or 0 for info in infos) if all(info.max_bytes for info in infos) else None,
        signature=next((info.signature for info in infos if info.signature is not None), None),
        waiting=tuple(f"shard {shard}: {text}" for shard, info in pairs for text in info.waiting),
    )
