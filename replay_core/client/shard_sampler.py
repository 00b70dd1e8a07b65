"""A draw over shards takes two rounds: ask what each can give, then take it. Much can happen between the two."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from replay_core.client.shard_draws import Split, concatenate, cut, shuffle
from replay_core.client.shard_pool import ShardPool
from replay_core.client.shard_tables import Catalog, ShardedTable, combine
from replay_core.engine.calls import Ask, Blocked, Drawn, Standing, Update
from replay_core.errors import ClosedError, InvalidInputError, UnavailableError, warn
from replay_core.waiting import Patience


class Sampler:
    """Rows of a table with `max_times_sampled` may be the only copy of their items. They go into the table's stock as
    they arrive, whatever becomes of the call, and batches are cut from that. Other rows are never kept: they go stale.
    """

    def __init__(self, pool: ShardPool, catalog: Catalog) -> None:
        self._pool, self._catalog = pool, catalog
        self._stock: dict[str, list[tuple[int, Drawn]]] = {}  # each piece with its shard; -1 for a batch's surplus
        self._unanswered: dict[int, Mapping[str, Split]] = {}  # draws of such rows that a shard may have served
        self._stock_lock, self._turn = threading.Lock(), threading.Lock()

    def stocked(self, table: str) -> int:
        return sum(piece.info.shape[1] for _, piece in self._stock.get(table, ()))

    def draw(self, asks: Sequence[Ask], updates: Sequence[Update], patience: Patience) -> list[Drawn] | Blocked:
        tables = {ask.table: self._catalog.table(ask.table, patience) for ask in asks}
        used_up = [name for name, table in tables.items() if table.info.max_times_sampled]
        if not used_up:
            return self._draw(asks, tables, updates, patience)
        with self._only_caller(patience):
            for shard, splits in list(self._unanswered.items()):
                # The same asks get the reply that was lost, if it held used-up items.
                self._pool.each({shard: functools.partial(self._take, shard, splits)}, patience)
            return self._draw(asks, tables, updates, patience)

    @contextlib.contextmanager
    def _only_caller(self, patience: Patience) -> Iterator[None]:
        """Threads that drew together could each get part of the last batch. No draw waits for a limiter in here."""
        since = time.monotonic()
        while not self._turn.acquire(timeout=0.1):
            patience.check_server("another thread's draw is waiting for a shard", since, None, silent=True)
        try:
            yield
        finally:
            self._turn.release()

    def _draw(
        self, asks: Sequence[Ask], tables: Mapping[str, ShardedTable], updates: Sequence[Update], patience: Patience
    ) -> list[Drawn] | Blocked:
        while True:
            splits = {}
            for ask, standings in zip(asks, self._pool.survey(list(tables), updates, patience)):
                table, wanted = tables[ask.table], ask
                if table.info.max_times_sampled:
                    self._stock.setdefault(ask.table, [])
                    wanted = Ask(ask.table, ask.rows - self.stocked(ask.table))
                if sum(standing.drawable for standing in standings.values()) < wanted.rows:
                    return self._blocked(ask, wanted.rows, table, standings, patience)
                if wanted.rows > 0:
                    splits[ask.table] = Split(wanted, standings, table.ordered, table.random)
            updates, replies = (), self._take_all(splits, patience)
            if replies is not None:  # or another client, or a fault, came between the two rounds
                return [
                    self._from_stock(ask, tables[ask.table])
                    if ask.table in self._stock
                    else splits[ask.table].join(
                        {s: each[ask.table] for s, each in replies.items() if ask.table in each}
                    )
                    for ask in asks
                ]

    def _take_all(self, splits: Mapping[str, Split], patience: Patience) -> dict[int, dict[str, Drawn]] | None:
        """Each shard's rows by table, unless one did not give them."""
        shards = sorted({shard for split in splits.values() for shard in split.asks})
        calls = {shard: functools.partial(self._take, shard, splits) for shard in shards}
        # Clients that go for a queue's last batch meet at its first shard, and the loser leaves with nothing.
        in_turn = any(split.is_scarce and table in self._stock for table, split in splits.items())
        replies = {}
        for group in (shards[:1], shards[1:]) if in_turn else (shards,):
            results = self._pool.each({shard: calls[shard] for shard in group}, patience)
            replies.update({shard: result for shard, result in results.items() if result is not None})
            if not replies.keys() >= set(group):
                return None
        return replies

    def _take(self, shard: int, splits: Mapping[str, Split], patience: Patience) -> dict[str, Drawn] | None:
        asks = [split.asks[shard] for split in splits.values() if shard in split.asks]
        precious = any(ask.table in self._stock for ask in asks)
        if precious:
            self._unanswered.pop(shard, None)
        try:
            result = self._pool.shards[shard].draw(asks, (), patience)
        except (UnavailableError, ClosedError, KeyboardInterrupt):
            if precious:
                self._unanswered[shard] = splits
            raise
        if isinstance(result, Blocked):
            return None
        parts = {ask.table: drawn for ask, drawn in zip(asks, result)}
        with self._stock_lock:
            for table in parts.keys() & self._stock.keys():
                self._stock[table].append((shard, splits[table].piece(shard, parts[table])))
        return parts

    def _from_stock(self, ask: Ask, table: ShardedTable) -> Drawn:
        with self._stock_lock:
            batch = concatenate([piece for _, piece in sorted(self._stock[ask.table], key=lambda pair: pair[0])])
            total = batch.info.shape[1]
            self._stock[ask.table] = [(-1, cut(batch, ask.rows, total))] if total > ask.rows else []
        batch = cut(batch, 0, ask.rows) if total > ask.rows else batch
        return batch if table.ordered else shuffle(batch, table.random)

    def _blocked(
        self, ask: Ask, rows: int, table: ShardedTable, standings: Mapping[int, Standing], patience: Patience
    ) -> Blocked:
        shards, whole = self._pool.shards, combine(standings)
        refusal = f"table {ask.table!r}: a batch of {ask.rows} can never be served"
        if len(table.parts) == len(shards) and ask.rows > table.largest_batch():
            raise InvalidInputError(f"{refusal}: the most that the shards can give is {table.largest_batch()}")
        if len(standings) == len(shards) and table.info.limiter.keeps_all_items and not whole.room:
            raise InvalidInputError(f"{refusal}: every shard's queue is full, and they can give {whole.drawable} rows")
        why = combine(self._pool.ask_all(lambda s, own: shards[s].wait(ask.table, True, rows, 0.0, own), patience))
        down = f"; shards {sorted(self._pool.down)} are down" if self._pool.down else ""
        return Blocked(ask.table, rows, f"the shards can give {whole.drawable} of {rows} rows ({why.reason}){down}")

    def forget(self, table: str, patience: Patience) -> None:
        """After a `clear`. Waits for draws in progress, which count on the stock."""
        with self._only_caller(patience):
            self._stock.get(table, []).clear()

    def close(self) -> None:
        for table in list(self._stock):
            if count := self.stocked(table):
                warn(f"{count} items were taken from {table!r} for a batch that was never completed")
