"""A draw over shards takes two rounds: ask what each can give, then take it. Much can happen between the two."""

from collections.abc import Mapping, Sequence
from typing import Any

from replay_core.client.handover import Handover
from replay_core.client.sharded.backlog import OwedCall
from replay_core.client.sharded.draws import RowSplit, Survey
from replay_core.client.sharded.pool import ShardPool
from replay_core.client.sharded.tables import Catalog, ShardedTable, combine
from replay_core.client.sharded.updates import ShardedUpdates
from replay_core.errors import InvalidInputError
from replay_core.protocol import calls
from replay_core.protocol.calls import Blocked, Need, SampleRequest, SampleResult, ServiceCall, TableStatus, Update
from replay_core.protocol.sample_info import KEY
from replay_core.spec.selectors import Recent
from replay_core.spec.views import ANY_STEP, extent_of, parse_view
from replay_core.waiting import Deadline

Replies = dict[int, dict[str, SampleResult]]  # by shard and table


class ShardedDraws:
    """Draws a batch from all shards. If one does not give its part, the others' go back, and the draw starts again."""

    def __init__(self, pool: ShardPool, catalog: Catalog, updater: ShardedUpdates) -> None:
        self._pool = pool
        self._catalog = catalog
        self._updater = updater

    def draw(
        self, requests: Sequence[SampleRequest], updates: Sequence[Update], deadline: Deadline, handover: Handover
    ) -> list[SampleResult] | Blocked:
        tables = {request.table: self._catalog.table(request.table, deadline) for request in requests}
        is_brief = not any(request.want_floor for request in requests)
        while True:
            splits = {}
            surveys = self.survey([request.need for request in requests], updates, deadline, is_brief)
            for request, survey in zip(requests, surveys):
                table = tables[request.table]
                if sum(status.drawable for status in survey.statuses.values()) < request.rows:
                    return self._blocked(request, table, deadline)
                if table.info.max_times_sampled:  # reading ahead would use items up
                    request = request._replace(held=None, ahead=0)
                is_ordered = (request.sampler or table.info.sampler).is_ordered
                splits[request.table] = RowSplit(request, survey, is_ordered, table.next_random())
            for request in requests:
                tables[request.table].rows_drawn += request.rows
            updates = ()
            replies = self._take_all(splits, tables, deadline, handover)
            if replies is not None:
                parts = [split.join(_parts_of(name, replies)) for name, split in splits.items()]
                for request, part in zip(requests, parts):
                    if request.lease:
                        self._updater.leases.start(request.table, part.info[KEY], request.lease)
                return parts
            handover.take_back()  # another client, or a fault, came between the two rounds
            if any(tables[request.table].info.max_times_sampled and not request.lease for request in requests):
                self._owe_reports()

    def survey(
        self, needs: Sequence[Need], updates: Sequence[Update], deadline: Deadline, is_brief: bool = False
    ) -> list[Survey]:
        """Apply the updates, and ask the shards what they can give."""
        statuses = self._updater.status(needs, updates, deadline, is_brief)
        return [self._share_out(need, each, deadline, is_brief) for need, each in zip(needs, statuses)]

    def _share_out(self, need: Need, statuses: Mapping[int, TableStatus], deadline: Deadline, is_brief: bool) -> Survey:
        """Give each shard a share of `Recent`'s count in proportion to its size."""
        sampler = need.sampler or self._catalog.table(need.table, deadline).info.sampler
        size = sum(status.size for status in statuses.values())
        if not (isinstance(sampler, Recent) and need.sampling and size):
            return Survey(dict.fromkeys(statuses, need), statuses)
        samplers = {shard: sampler.scaled(status.size / size) for shard, status in statuses.items()}
        needs = {shard: need._replace(sampler=each) for shard, each in samplers.items()}
        if is_brief and extent_of(parse_view(need.view)) is ANY_STEP:  # the sizes tell all, which saves a round
            statuses = {
                shard: status._replace(mass=0.0, population=min(samplers[shard].newest or status.size, status.size))
                for shard, status in statuses.items()
            }
            return Survey(needs, statuses)
        replies = self._pool.each(needs, lambda shard: calls.status([needs[shard]], (), is_brief), deadline)
        return Survey(needs, {shard: status for shard, (status,) in replies.items()})

    def _owe_reports(self) -> None:
        """A shard takes its rows back only when it hears that they did not arrive. That rides with any call."""
        for shard, remote in enumerate(self._pool.shards):
            if (report := remote.handovers.due()) is not None and report[1]:
                owed = OwedCall("the return of drawn items that never arrived", lambda: calls.status([]))
                self._pool.owe(shard, owed, topic=("report",))

    def _take_all(
        self, splits: Mapping[str, RowSplit], tables: Mapping[str, ShardedTable], deadline: Deadline, handover: Handover
    ) -> Replies | None:
        """Every shard's rows, or None if one did not give them."""
        shards = sorted({shard for split in splits.values() for shard in split.requests})
        # Clients that go for a queue's last batch meet at its first shard. Otherwise each could take a part, for ever.
        in_turn = any(split.is_scarce and tables[name].info.max_times_sampled for name, split in splits.items())
        replies = {}
        for group in (shards[:1], shards[1:]) if in_turn else (shards,):
            results = self._pool.each(group, lambda shard: _draw_call(shard, splits, handover), deadline)
            replies.update({shard: result for shard, result in results.items() if result is not None})
            if not replies.keys() >= set(group):
                return None
        return replies

    def _blocked(self, request: SampleRequest, table: ShardedTable, deadline: Deadline) -> Blocked:
        rows = request.rows
        shards = self._pool.shards
        statuses = self.survey([request.need], (), deadline)[0].statuses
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


def _draw_call(shard: int, splits: Mapping[str, RowSplit], handover: Handover) -> ServiceCall[Any]:
    requests = [split.requests[shard] for split in splits.values() if shard in split.requests]

    def name_parts(result: list[SampleResult] | Blocked) -> dict[str, SampleResult] | None:
        if isinstance(result, Blocked):
            return None
        return {request.table: drawn for request, drawn in zip(requests, result)}

    return calls.draw_part(requests, (), handover).then(name_parts)


def _parts_of(table: str, replies: Replies) -> dict[int, SampleResult]:
    return {shard: parts[table] for shard, parts in replies.items() if table in parts}
