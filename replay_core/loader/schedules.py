"""A loader's options that may be functions of the batch count."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from replay_core.client.mixes import shape_of, split_rows
from replay_core.errors import InvalidInputError
from replay_core.gate import call_back
from replay_core.loader.options import Tables

Value = TypeVar("Value")


class Schedule(Generic[Value]):
    """A checked value, or a function that is called once for each batch."""

    def __init__(self, given: Any, check: Callable[[Any], Value] | None = None) -> None:
        self.is_fixed = not callable(given) or isinstance(given, type)  # a class without its parentheses is refused
        self._function = given
        self._check = check or (lambda value: value)
        self._latest: tuple[int, Any] = -1, self._check(given) if self.is_fixed else None

    def at(self, step: int) -> Value:
        if not self.is_fixed and step != self._latest[0]:
            self._latest = step, self._check(call_back(self._function, step))
        return self._latest[1]


def mix_schedule(table: Tables, batch_size: int | Sequence[int] | None) -> Schedule[str | Mapping[str, float]]:
    """What `sample` takes as its `table`, for each batch.

    Shares that change are rounded to whole rows. The first batch's fix the tables and the shape.
    """
    given: Any = table
    if isinstance(table, Mapping):
        given = functools.partial(_shares_at, dict(table)) if any(map(callable, table.values())) else dict(table)
    tables: list[str] = []
    shape: list[int] = []

    def as_rows(shares: Any) -> dict[str, int]:
        if not isinstance(shares, Mapping):
            raise InvalidInputError(
                f"a mix's function must give a dict of tables and their shares, got {shares!r:.200}"
            )
        if not tables:
            shape.extend(shape_of(shares, batch_size))
            tables.extend(shares)
        if shares.keys() - tables:
            raise InvalidInputError(
                f"the mix names {list(shares)}, but began with {tables}: give each a share, if only 0"
            )
        if batch_size is None and shape_of(shares, None) != tuple(shape):
            raise InvalidInputError(
                f"the rows {dict(shares)} do not add up to {shape[0]}, as the first did: give a batch_size"
            )
        return split_rows({name: shares.get(name, 0) for name in tables}, shape[-1], may_round=True)

    return Schedule(given, as_rows if callable(given) else None)


def _shares_at(shares: Mapping[str, Any], step: int) -> dict[str, Any]:
    return {table: share(step) if callable(share) else share for table, share in shares.items()}
