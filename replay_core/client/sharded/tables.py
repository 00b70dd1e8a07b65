"""One table as several shards describe it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from replay_core.errors import InvalidInputError
from replay_core.protocol.calls import TableStatus
from replay_core.spec.limiters import UNLIMITED
from replay_core.spec.table import TableInfo

Statuses = Mapping[int, TableStatus]  # of one table, by shard
_SUMMED = [field.name for field in dataclasses.fields(TableInfo) if field.type in (int, "int")]


class ShardedTable:
    """What a client remembers of a table that lies on several shards."""

    def __init__(self, parts: dict[int, TableInfo]) -> None:
        self.parts = parts
        self.info = merge(parts)
        # Both count on from the table's own counts. So a client that takes another's place goes on as that would have.
        self.turn = self.info.num_inserted
        self.rows_drawn = self.info.num_sampled  # it seeds the division of the next batch among the shards

    def largest_batch(self) -> int:
        """The most rows that the shards could ever give at once."""

        def of(part: TableInfo) -> int:
            held = part.limiter.most_items(part.max_size)
            return min(part.limiter.largest_batch(), held * (part.max_times_sampled or UNLIMITED))

        return sum(map(of, self.parts.values()))


def check_alike(parts: Mapping[int, TableInfo]) -> None:
    """Refuse a table whose parts cannot act as one."""
    (first, one), *others = parts.items()
    for shard, other in others:
        for setting in ("sampler", "max_times_sampled", "flexible"):
            if getattr(one, setting) != getattr(other, setting):
                raise InvalidInputError(
                    f"table {one.name!r} has {setting}={getattr(one, setting)} on shard {first}, "
                    f"but {getattr(other, setting)} on shard {shard}"
                )


def merge(parts: Mapping[int, TableInfo]) -> TableInfo:
    """The parts as one table. Counts and capacities are sums, and the settings are those of one shard."""
    infos = list(parts.values())
    totals: dict[str, Any] = {name: sum(getattr(info, name) for info in infos) for name in _SUMMED}
    return dataclasses.replace(
        infos[0],
        **totals,
        max_bytes=sum(info.max_bytes or 0 for info in infos) if all(info.max_bytes for info in infos) else None,
        signature=next((info.signature for info in infos if info.signature is not None), None),
        steps=next((info.steps for info in infos if info.steps is not None), None),
        transitions=next((info.transitions for info in infos if info.transitions is not None), None),
        waiting=tuple(f"shard {shard}: {text}" for shard, info in parts.items() for text in info.waiting),
    )


def combine(statuses: Statuses) -> TableStatus:
    """The status of the whole table."""
    each = statuses.values()
    return TableStatus(
        size=sum(status.size for status in each),
        mass=sum(status.mass for status in each),
        least=min((status.least for status in each if status.least), default=0.0),
        drawable=min(sum(status.drawable for status in each), UNLIMITED),
        room=min(sum(status.room for status in each), UNLIMITED),
        reason="; ".join(f"shard {shard}: {one.reason}" for shard, one in statuses.items() if one.reason),
        leased=sum(status.leased for status in each),
        population=sum(status.population for status in each),
    )
