"""A draw over shards takes two rounds: ask what each can give, then take it. Much can happen between the two."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replay_core.client.handover import Handover
from replay_core.client.sharded.backlog import OwedCall
from replay_core.client.sharded.pool import ShardPool
from replay_core.client.sharded.rows import RowSplit, samplers_of
from replay_core.client.sharded.tables import ShardedTable, Statuses, combine
from replay_core.client.sharded.updates import send_updates
from replay_core.errors import InvalidInputError
from replay_core.protocol import calls
from replay_core.protocol.calls import Blocked, Drawn, Need, SampleRequest, ServiceCall, Update
from replay_core.protocol.sample_info import KEY
from replay_core.spec.views import ANY_STEP, extent_of, parse_view
from replay_core.waiting import Deadline


def draw(
    pool: ShardPool,
    requests: Sequence[SampleRequest],
    updates: Sequence[Update],
    deadline: Deadline,
    handover: Handover,
) -> Drawn:
    """As `Backend.draw`. If one shard does not give its part, the others' go back, and the draw starts again."""
    tables = [pool.table(request.table, deadline) for request in requests]
    is_brief = not any(request.want_floor for request in requests)
    while True:
        splits = []
        is_contested = False
        surveys = survey(pool, [request.need for request in requests], updates, deadline, is_brief)
        updates = ()
        for request, table, statuses in zip(requests, tables, surveys):
            if sum(status.drawable for status in statuses.values()) < request.rows:
                return _blocked(pool, request, table, deadline)
            if table.info.max_times_sampled:  # reading ahead would use items up
                request = request._replace(held=None, ahead=0)
            sampler = request.sampler or table.info.sampler
            splits.append(RowSplit(request, statuses, sampler, np.random.default_rng(table.rows_drawn)))
            is_contested |= bool(table.info.max_times_sampled) and splits[-1].is_scarce
        for request, table in zip(requests, tables):
            table.rows_drawn += request.rows
        if replies := _take(pool, splits, is_contested, deadline, handover):
            break
        handover.take_back()  # another client, or a fault, came between the two rounds
        if any(table.info.max_times_sampled and not request.lease for request, table in zip(requests, tables)):
            _owe_reports(pool)
    parts = [split.join({shard: replies[shard].pop(0) for shard in split.requests}) for split in splits]
    for request, part in zip(requests, parts):
        if request.lease:
            pool.leases.start(request.table, part.info[KEY], request.lease)
    return parts


def survey(
    pool: ShardPool, needs: Sequence[Need], updates: Sequence[Update], deadline: Deadline, is_brief: bool = False
) -> list[Statuses]:
    """Apply the updates. Then, for each need, ask the shards that are up what they can give."""
    replies = updates and send_updates(pool, updates, lambda own: calls.status(needs, own, is_brief), deadline, True)
    replies = replies or pool.ask_all(calls.status(needs, (), is_brief), deadline)
    by_need = zip(needs, zip(*replies.values()))
    return [_with_own_shares(pool, need, dict(zip(replies, each)), deadline, is_brief) for need, each in by_need]


def _with_own_shares(pool: ShardPool, need: Need, statuses: Statuses, deadline: Deadline, is_brief: bool) -> Statuses:
    """For `Recent`, what each shard can give under its own share of the count, which follows from all their sizes."""
    samplers = samplers_of(need.sampler or pool.table(need.table, deadline).info.sampler, statuses)
    if not (samplers and need.sampling):
        return statuses
    if is_brief and extent_of(parse_view(need.view)) is ANY_STEP:  # the sizes tell all, which saves a round
        return {
            shard: status._replace(mass=0.0, population=min(samplers[shard].newest or status.size, status.size))
            for shard, status in statuses.items()
        }
    needs = {shard: need._replace(sampler=sampler) for shard, sampler in samplers.items()}
    replies = pool.each(needs, lambda shard: calls.status([needs[shard]], (), is_brief), deadline)
    return {shard: status for shard, (status,) in replies.items()}


def _take(
    pool: ShardPool, splits: Sequence[RowSplit], is_contested: bool, deadline: Deadline, handover: Handover
) -> dict[int, Any] | None:
    """Draw each shard's rows. Returns its results in the order of the splits, or None if one gave none."""

    def call(shard: int) -> ServiceCall[Drawn]:
        return calls.draw_part([split.requests[shard] for split in splits if shard in split.requests], (), handover)

    shards = sorted({shard for split in splits for shard in split.requests})
    replies: dict[int, Any] = {}
    # Clients that go for a queue's last batch meet at its first shard. Otherwise each could take a part, for ever.
    for group in (shards[:1], shards[1:]) if is_contested else (shards,):
        replies |= pool.each(group, call, deadline)
        if any(shard not in replies or isinstance(replies[shard], Blocked) for shard in group):
            return None
    return replies


def _owe_reports(pool: ShardPool) -> None:
    """Owe each shard the news that its rows did not arrive, so that it takes them back. Any call carries that."""
    for shard, remote in enumerate(pool.shards):
        _, failed = remote.handovers.due() or ((), ())
        if failed:
            owed = OwedCall("the return of drawn items that never arrived", lambda: calls.status([]))
            pool.owe(shard, owed, topic="report")


def _blocked(pool: ShardPool, request: SampleRequest, table: ShardedTable, deadline: Deadline) -> Blocked:
    """Why the shards cannot give a batch now. Raises if they never will."""
    rows = request.rows
    (statuses,) = survey(pool, [request.need], (), deadline)
    whole = combine(statuses)
    refusal = f"table {request.table!r}: a batch of {rows} can never be served"
    if len(table.parts) == len(pool.shards) and rows > table.largest_batch():
        raise InvalidInputError(f"{refusal}: the most that the shards can give is {table.largest_batch()}")
    is_full = table.info.limiter.keeps_all_items and not whole.room and not whole.leased and whole.drawable < rows
    if len(statuses) == len(pool.shards) and is_full:
        raise InvalidInputError(f"{refusal}: every shard's queue is full, and they can give {whole.drawable} rows")
    down = f"; shards {sorted(pool.down.copy())} are down" if pool.down else ""
    return Blocked(request.table, rows, f"the shards can give {whole.drawable} of {rows} rows ({whole.reason}){down}")
