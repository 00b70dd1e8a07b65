"""Updates over shards. Each goes to the shard of its keys, or into the backlog of one that is down."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay_core.client.sharded.backlog import OwedCall
from replay_core.client.sharded.keys import sort_by_shard, tag, untag
from replay_core.client.sharded.pool import ShardPool
from replay_core.protocol import calls
from replay_core.protocol.calls import Action, ServiceCall, Update
from replay_core.waiting import Deadline

_NAMES = {
    Action.PRIORITIZE: "priorities",
    Action.WRITE: "updates",
    Action.ACK: "acks",
    Action.NACK: "nacks",
    Action.RENEW: "renewals",
}


def send_updates(
    pool: ShardPool,
    updates: Sequence[Update],
    make: Callable[[list[Update]], ServiceCall[Any]],
    deadline: Deadline,
    to_all: bool = False,
) -> dict[int, Any]:
    """Call the shards that have some of the keys, or all, each with its part of the updates. Returns their results.

    If all shards are down, it waits. Updates are kept for a shard only by a call that succeeds.
    """
    routed: dict[int, list[Update]] = {}
    for update in updates:
        order, spans = sort_by_shard(update.keys, len(pool.shards))
        ordered = update._replace(keys=untag(update.keys)).select(order)
        for shard, span in spans.items():
            routed.setdefault(shard, []).append(ordered.select(span))

    def make_call(shard: int) -> ServiceCall[Any]:
        return make(pool.backlogs[shard].resolve_updates(routed.get(shard, [])))

    def fence(shard: int, lost: ServiceCall[Any] | None) -> None:
        if lost is not None:  # after a later request of its session, the server refuses it should it still arrive
            empty = functools.partial(calls.update, ())
            pool.owe(shard, OwedCall("an empty update", empty, session=lost.session, is_vital=False))

    while True:
        up = pool.up(deadline)
        results = pool.each({*routed, *up} if to_all else routed, make_call, deadline, on_missed=fence)
        if results or len(pool.down) < len(pool.shards):
            break
    for shard in routed.keys() - results.keys():
        for update in routed[shard]:
            _owe(pool, shard, update.select(np.arange(len(update.keys))), deadline.started)  # a copy of only its rows
    for update in updates:
        pool.leases.apply(update, deadline.started)
    return results


def _owe(pool: ShardPool, shard: int, update: Update, given_at: float) -> None:
    backlog = pool.backlogs[shard]
    what = f"{len(update.keys)} {_NAMES[update.action]} for {update.table!r}"
    nbytes = update.keys.nbytes + update.priorities.nbytes + sum(field.values.nbytes for field in update.fields)
    pool.owe(shard, OwedCall(what, lambda: calls.update(backlog.resolve_updates([update])), nbytes))
    # Their leases may run out first, or be lost in a restart, and then the ack alone would do nothing.
    if acked := pool.leases.apply(update._replace(keys=tag(update.keys, shard)), given_at):
        keys = untag(np.array(acked, np.int64))
        pool.owe(shard, OwedCall(what, functools.partial(calls.delete, update.table, keys), keys.nbytes))
