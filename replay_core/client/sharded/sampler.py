"""A draw over shards takes two rounds: ask what each can give, then take it. Much can happen between the two."""

from collections.abc import Mapping, Sequence

from replay_core.client.handover import Handover
from replay_core.client.remote import calls
from replay_core.client.remote.calls import Call
from replay_core.client.sharded.draws import Split, concatenate, shuffle
from replay_core.client.sharded.leftovers import Leftovers
from replay_core.client.sharded.pool import ShardPool
from replay_core.client.sharded.tables import Catalog, ShardedTable, combine
from replay_core.errors import InvalidInputError
from replay_core.protocol.calls import Blocked, SampleRequest, SampleResult, Update
from replay_core.waiting import Deadline

Replies = dict[int, dict[str, SampleResult]]  # by shard and table


class Sampler:
    """If one shard does not give its part, the parts of the others are taken back, and the draw starts again."""

    def __init__(self, pool: ShardPool, catalog: Catalog) -> None:
        self._pool = pool
        self._catalog = catalog
        self.leftovers = Leftovers()

    def draw(
        self, requests: Sequence[SampleRequest], updates: Sequence[Update], deadline: Deadline, handover: Handover
    ) -> list[SampleResult] | Blocked:
        tables = {request.table: self._catalog.table(request.table, deadline) for request in requests}
        is_brief = not any(request.want_floor for request in requests)
        while True:
            splits = {}
            spares = {}
            for request, statuses in zip(requests, self._pool.status(list(tables), updates, deadline, is_brief)):
                table = tables[request.table]
                wanted = request
                if table.info.max_times_sampled:
                    spares[request.table] = self.leftovers.take(request.table, request.rows, handover)
                    missing = request.rows - sum(piece.info.shape[1] for piece in spares[request.table])
                    wanted = SampleRequest(request.table, missing, lease=request.lease, view=request.view)
                if sum(status.drawable for status in statuses.values()) < wanted.rows:
                    handover.take_back()
                    return self._blocked(request, wanted.rows, table, deadline)
                if wanted.rows > 0:
                    splits[request.table] = Split(wanted, statuses, table.ordered, table.random)
            updates = ()
            replies = self._take_all(splits, tables, deadline, handover)
            if replies is not None:
                return [_join(request.table, tables[request.table], splits, spares, replies) for request in requests]
            handover.take_back()  # another client, or a fault, came between the two rounds

    def _take_all(
        self, splits: Mapping[str, Split], tables: Mapping[str, ShardedTable], deadline: Deadline, handover: Handover
    ) -> Replies | None:
        """Every shard's rows, or None if one did not give them."""
        shards = sorted({shard for split in splits.values() for shard in split.requests})
        # Clients that go for a queue's last batch meet at its first shard. Otherwise each could take a part, for ever.
        in_turn = any(split.is_scarce and tables[name].info.max_times_sampled for name, split in splits.items())
        replies = {}
        for group in (shards[:1], shards[1:]) if in_turn else (shards,):
            draws = {shard: self._draw_call(shard, splits, tables, handover) for shard in group}
            results = self._pool.each(draws, deadline)
            replies.update({shard: result for shard, result in results.items() if result is not None})
            if not replies.keys() >= set(group):
                return None
        return replies

    def _draw_call(
        self, shard: int, splits: Mapping[str, Split], tables: Mapping[str, ShardedTable], handover: Handover
    ) -> Call:
        requests = [split.requests[shard] for split in splits.values() if shard in split.requests]

        def name_parts(result: list[SampleResult] | Blocked) -> dict[str, SampleResult] | None:
            if isinstance(result, Blocked):
                return None
            parts = {}
            for request, drawn in zip(requests, result):
                parts[request.table] = drawn
                if tables[request.table].info.max_times_sampled:
                    splits[request.table].make_piece(shard, drawn)
                    if not drawn.can_undo:
                        self.leftovers.keep_on_failure(request.table, drawn, handover)
            return parts

        call = calls.draw(requests, (), handover, is_part=True)
        call.then = name_parts
        return call

    def _blocked(self, request: SampleRequest, rows: int, table: ShardedTable, deadline: Deadline) -> Blocked:
        shards = self._pool.shards
        statuses = self._pool.ask_all(lambda shard: calls.wait(request.table, True, rows, 0.0, deadline), deadline)
        whole = combine(statuses)
        refusal = f"table {request.table!r}: a batch of {request.rows} can never be served"
        if len(table.parts) == len(shards) and request.rows > table.largest_batch():
            raise InvalidInputError(f"{refusal}: the most that the shards can give is {table.largest_batch()}")
        is_full = table.info.limiter.keeps_all_items and not whole.room and not whole.leased and whole.drawable < rows
        if len(statuses) == len(shards) and is_full:
            raise InvalidInputError(f"{refusal}: every shard's queue is full, and they can give {whole.drawable} rows")
        down = f"; shards {sorted(self._pool.down.copy())} are down" if self._pool.down else ""
        return Blocked(
            request.table, rows, f"the shards can give {whole.drawable} of {rows} rows ({whole.reason}){down}"
        )


def _join(
    name: str,
    table: ShardedTable,
    splits: Mapping[str, Split],
    spares: Mapping[str, list[SampleResult]],
    replies: Replies,
) -> SampleResult:
    pieces = {shard: parts[name] for shard, parts in replies.items() if name in parts}
    if name not in spares:
        return splits[name].join(pieces)
    batch = concatenate([*spares[name], *pieces.values()])
    return batch if table.ordered else shuffle(batch, table.random)
