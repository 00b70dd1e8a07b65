"""A draw over shards takes two rounds: ask what each can give, then take it. Much can happen between the two."""

import functools
from collections.abc import Mapping, Sequence

from replay_core.client.handover import Handover
from replay_core.client.shard_draws import Split, concatenate, shuffle
from replay_core.client.shard_leftovers import Leftovers
from replay_core.client.shard_pool import ShardPool
from replay_core.client.shard_tables import Catalog, ShardedTable, combine
from replay_core.engine.calls import Ask, Blocked, Drawn, Standing, Update
from replay_core.errors import InvalidInputError
from replay_core.waiting import Patience

Replies = dict[int, dict[str, Drawn]]  # by shard and table


class Sampler:
    """If one shard does not give its part, the parts of the others are taken back, and the draw starts again."""

    def __init__(self, pool: ShardPool, catalog: Catalog) -> None:
        self._pool = pool
        self._catalog = catalog
        self.leftovers = Leftovers()

    def draw(
        self, asks: Sequence[Ask], updates: Sequence[Update], patience: Patience, handover: Handover
    ) -> list[Drawn] | Blocked:
        tables = {ask.table: self._catalog.table(ask.table, patience) for ask in asks}
        while True:
            splits = {}
            spares = {}
            for ask, standings in zip(asks, self._pool.survey(list(tables), updates, patience)):
                table = tables[ask.table]
                wanted = ask
                if table.info.max_times_sampled:
                    spares[ask.table] = self.leftovers.take(ask.table, ask.rows, handover)
                    missing = ask.rows - sum(piece.info.shape[1] for piece in spares[ask.table])
                    wanted = Ask(ask.table, missing, lease=ask.lease)
                if sum(standing.drawable for standing in standings.values()) < wanted.rows:
                    handover.take_back()
                    return self._blocked(ask, wanted.rows, table, standings, patience)
                if wanted.rows > 0:
                    splits[ask.table] = Split(wanted, standings, table.ordered, table.random)
            updates = ()
            replies = self._take_all(splits, tables, patience, handover)
            if replies is not None:
                return [_join(ask.table, tables[ask.table], splits, spares, replies) for ask in asks]
            handover.take_back()  # another client, or a fault, came between the two rounds

    def _take_all(
        self, splits: Mapping[str, Split], tables: Mapping[str, ShardedTable], patience: Patience, handover: Handover
    ) -> Replies | None:
        """Every shard's rows, or None if one did not give them."""
        shards = sorted({shard for split in splits.values() for shard in split.asks})
        calls = {shard: functools.partial(self._take, shard, splits, tables, handover) for shard in shards}
        # Clients that go for a queue's last batch meet at its first shard. Otherwise each could take a part, for ever.
        in_turn = any(split.is_scarce and tables[name].info.max_times_sampled for name, split in splits.items())
        replies = {}
        for group in (shards[:1], shards[1:]) if in_turn else (shards,):
            results = self._pool.each({shard: calls[shard] for shard in group}, patience)
            replies.update({shard: result for shard, result in results.items() if result is not None})
            if not replies.keys() >= set(group):
                return None
        return replies

    def _take(
        self,
        shard: int,
        splits: Mapping[str, Split],
        tables: Mapping[str, ShardedTable],
        handover: Handover,
        patience: Patience,
    ) -> dict[str, Drawn] | None:
        asks = [split.asks[shard] for split in splits.values() if shard in split.asks]
        result = self._pool.shards[shard].draw(asks, (), patience, handover)
        if isinstance(result, Blocked):
            return None
        parts = {}
        for ask, drawn in zip(asks, result):
            parts[ask.table] = splits[ask.table].piece(shard, drawn)
            if tables[ask.table].info.max_times_sampled and not drawn.can_undo:
                self.leftovers.keep_on_failure(ask.table, parts[ask.table], handover)
        return parts

    def _blocked(
        self, ask: Ask, rows: int, table: ShardedTable, standings: Mapping[int, Standing], patience: Patience
    ) -> Blocked:
        shards = self._pool.shards
        whole = combine(standings)
        refusal = f"table {ask.table!r}: a batch of {ask.rows} can never be served"
        if len(table.parts) == len(shards) and ask.rows > table.largest_batch():
            raise InvalidInputError(f"{refusal}: the most that the shards can give is {table.largest_batch()}")
        is_full = table.info.limiter.keeps_all_items and not whole.room and not whole.leased
        if len(standings) == len(shards) and is_full:
            raise InvalidInputError(f"{refusal}: every shard's queue is full, and they can give {whole.drawable} rows")
        why = combine(self._pool.ask_all(lambda s, own: shards[s].wait(ask.table, True, rows, 0.0, own), patience))
        down = f"; shards {sorted(self._pool.down.copy())} are down" if self._pool.down else ""
        return Blocked(ask.table, rows, f"the shards can give {whole.drawable} of {rows} rows ({why.reason}){down}")


def _join(
    name: str, table: ShardedTable, splits: Mapping[str, Split], spares: Mapping[str, list[Drawn]], replies: Replies
) -> Drawn:
    pieces = {shard: parts[name] for shard, parts in replies.items() if name in parts}
    if name not in spares:
        return splits[name].join(pieces)
    batch = concatenate([*spares[name], *pieces.values()])
    return batch if table.ordered else shuffle(batch, table.random)
