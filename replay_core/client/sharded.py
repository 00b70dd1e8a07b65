"""Several servers as one service. A key's top bits are its shard's position in the list of addresses."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from replay_core.client.backend import Backend
from replay_core.client.handover import Handover
from replay_core.client.remote import Remote
from replay_core.client.shard_draws import make_global, shares_of
from replay_core.client.shard_outlet import ShardedOutlet
from replay_core.client.shard_pool import ShardPool, by_shard, tag, untag
from replay_core.client.shard_sampler import Sampler
from replay_core.client.shard_tables import Catalog, combine, merge
from replay_core.engine.calls import Ask, Blocked, Drawn, Standing, Update
from replay_core.engine.config import TableInfo
from replay_core.errors import UnavailableError
from replay_core.kernels.sample_info import SIZE
from replay_core.waiting import Patience

_WAIT_SECONDS = 0.05  # shards are waited for together, so one that is ready is noticed only when the others return


class Sharded(Backend):
    def __init__(self, shards: Sequence[Remote], *, tolerant: bool) -> None:
        self._pool = ShardPool(shards, tolerant)
        self._shards = shards
        self._catalog = Catalog(self._pool)
        self._sampler = Sampler(self._pool, self._catalog)
        self.connect_timeout = shards[0].connect_timeout
        self.read_ahead_bytes = min(shard.read_ahead_bytes for shard in shards)

    def outlet(self, store: object = None) -> ShardedOutlet:
        return ShardedOutlet(self, self._pool, self._catalog, store)

    def draw(
        self, asks: Sequence[Ask], updates: Sequence[Update], patience: Patience, handover: Handover
    ) -> list[Drawn] | Blocked:
        return self._sampler.draw(asks, updates, patience, handover)

    def update(self, updates: Sequence[Update], patience: Patience) -> int:
        """Keys of a shard that is down count as dead, unless all shards are."""
        for update in updates:
            self._catalog.table(update.table, patience)
        calls = {s: functools.partial(self._shards[s].update, own) for s, own in self._pool.route(updates).items()}
        while True:
            self._pool.up(patience)
            results = self._pool.each(calls, patience)
            if results or len(self._pool.down) < len(self._shards):
                return sum(results.values())

    def fetch(self, table: str, keys: np.ndarray, patience: Patience) -> Drawn:
        rows = by_shard(keys, len(self._shards))

        def call(shard: int, own: Patience) -> tuple[Standing, Drawn | None]:
            drawn = self._shards[shard].fetch(table, untag(keys[rows[shard]]), own) if shard in rows else None
            if drawn is not None and drawn.info.shape[1]:
                return Standing(int(drawn.info[SIZE, 0]), drawn.mass, 0.0, 0, 0), drawn
            return self._shards[shard].survey([table], (), own)[0], None

        results = self._pool.ask_all(call, patience)
        for shard in rows.keys() - results.keys():
            address = self._shards[shard].endpoint.address
            raise UnavailableError(f"{patience.what} needs shard {shard} at {address}, which is down")
        standings = {shard: standing for shard, (standing, _) in results.items()}
        parts = {shard: part for shard, (_, part) in results.items() if part is not None}
        shares, size = shares_of(standings), combine(standings).size
        found = {s: rows[s] if part.places is None else rows[s][part.places] for s, part in parts.items()}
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
        results = self._pool.ask_all(lambda s, own: tag(self._shards[s].keys(table, own), s), patience, needed=True)
        return np.concatenate(list(results.values()))

    def delete(self, table: str, keys: np.ndarray, patience: Patience) -> int:
        self._catalog.table(table, patience)
        rows = by_shard(keys, len(self._shards))
        calls = {s: functools.partial(self._shards[s].delete, table, untag(keys[own])) for s, own in rows.items()}
        return sum(self._pool.each(calls, patience, needed=True).values())

    def clear(self, table: str, patience: Patience) -> None:
        # If a shard is away, the call fails before any other is cleared.
        self._pool.ask_all(lambda shard, own: self._shards[shard].survey([table], (), own), patience, needed=True)
        self._pool.ask_all(lambda shard, own: self._shards[shard].clear(table, own), patience, needed=True)
        self._sampler.leftovers.forget(table)

    def survey(self, tables: Sequence[str], updates: Sequence[Update], patience: Patience) -> list[Standing]:
        wholes = map(combine, self._pool.survey(tables, updates, patience))
        leftovers = self._sampler.leftovers
        return [each._replace(drawable=each.drawable + leftovers.count(name)) for name, each in zip(tables, wholes)]

    def wait(self, table: str, sampling: bool, rows: int, seconds: float, patience: Patience) -> Standing:
        (standings,) = self._pool.survey([table], (), patience)
        whole = combine(standings)
        if whole.drawable >= rows if sampling else whole.room:
            return whole

        def call(shard: int, own: Patience) -> Standing:
            more = standings[shard].drawable + 1 if sampling and shard in standings else rows
            return self._shards[shard].wait(table, sampling, more, min(seconds, _WAIT_SECONDS), own)

        whole = combine(self._pool.ask_all(call, patience))
        # Each shard was asked for one more row, not for the batch, so the draw's own reason is the better one.
        return whole._replace(reason="") if sampling else whole

    def describe(self, tables: Sequence[str], patience: Patience) -> list[TableInfo]:
        return [merge(parts) for parts in self._catalog.describe(tables, patience).values()]

    def check_can_save(self, path: Path | None) -> None:
        self._shards[0].check_can_save(path)

    def checkpoint(self, path: Path | None, patience: Patience) -> list[str]:
        paths = self._pool.ask_all(lambda s, own: self._shards[s].checkpoint(path, own), patience, needed=True)
        return list(paths.values())

    def close(self) -> None:
        self._pool.close()
        self._sampler.leftovers.close()
