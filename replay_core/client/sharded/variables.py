"""Variables over shards. Each lies on two, so that one may be down, and a call first asks all for their versions."""

import functools
import random
import zlib

from replay_core.client.sharded.backlog import OwedCall
from replay_core.client.sharded.pool import ShardPool
from replay_core.protocol import calls
from replay_core.protocol.calls import Variable, VariableRequest
from replay_core.waiting import Deadline


def publish(pool: ShardPool, name: str, variable: Variable, deadline: Deadline) -> int:
    """Store a variable on two shards. The first gives the version, so publishers that race get different ones.

    If no other shard is up, the second copy waits for them.
    """
    while True:
        found = _versions(pool, VariableRequest(name), deadline)
        variable = variable._replace(version=max(variable.version, *(each.version + 1 for each in found.values())))
        first, *others = _in_order(pool, name, found)
        if given := pool.each([first], calls.publish(name, variable), deadline):
            break
    copy = variable._replace(version=given[first])
    make_copy = functools.partial(calls.publish, name, copy, True)
    if not any(pool.each([shard], make_copy(), deadline) for shard in others):
        for shard in pool.down.copy().keys() - {first}:
            pool.owe(shard, OwedCall(f"a copy of {name!r}", make_copy, is_vital=False), topic=("variable", name))
    return copy.version


def latest(pool: ShardPool, request: VariableRequest, seconds: float, deadline: Deadline) -> Variable:
    while True:
        found = _versions(pool, request, deadline)
        in_order = _in_order(pool, request.name, found)
        newest = max((found[shard] for shard in in_order), key=lambda each: each.version)
        if request.is_news(newest):
            shard = random.SystemRandom().choice([shard for shard in in_order if found[shard] == newest])
            call = calls.latest(request, 0.0)
        elif seconds > 0:
            shard = in_order[0]
            call = calls.latest(request, seconds)
        else:
            return newest
        if results := pool.each([shard], call, deadline):
            result: Variable = results[shard]
            return result


def _versions(pool: ShardPool, request: VariableRequest, deadline: Deadline) -> dict[int, Variable]:
    return pool.ask_all(calls.latest(request._replace(without_data=True), 0.0), deadline)


def _in_order(pool: ShardPool, name: str, up: dict[int, Variable]) -> list[int]:
    """The shards in the order that every client has for this name. Different names start at different shards."""
    home = zlib.crc32(name.encode())
    return sorted(up, key=lambda shard: (shard - home) % len(pool.shards))
