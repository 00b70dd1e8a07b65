"""A batch's shape, and which of its rows come from which table."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from replay_core.client.state import check_name
from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_BATCH_ROWS, check_float, check_int


class BatchMix:
    """Every minibatch, which is the shape's last axis, holds each table's share, in the order of `tables`."""

    def __init__(self, table: str | Mapping[str, float], batch_size: int | Sequence[int] | None) -> None:
        self.mixed = isinstance(table, Mapping)
        mix = dict(table) if isinstance(table, Mapping) else {check_name(table): 1}
        self.tables = tuple(map(check_name, mix))
        if not mix or (batch_size is None and not self.mixed):
            raise InvalidInputError("a loader needs a table and a batch_size, or a dict of tables and their rows")
        if batch_size is None:
            batch_size = sum(check_int(f"the rows from {name!r}", rows, 0) for name, rows in mix.items())
        axes = batch_size if isinstance(batch_size, Sequence) and batch_size else [batch_size]
        self.shape = tuple(check_int("batch_size", axis) for axis in axes)
        self.total = check_int("batch_size", math.prod(self.shape), 1, MAX_BATCH_ROWS)
        minibatch = self.shape[-1]
        weights = [check_float(f"the share of {name!r}", share) for name, share in mix.items()]
        exact = [minibatch * weight / (sum(weights) or math.nan) for weight in weights]
        if not all(abs(rows - np.rint(rows)) < 1e-6 for rows in exact):
            raise InvalidInputError(f"the shares {mix} do not split a minibatch of {minibatch} into whole rows")
        one = np.repeat(np.arange(len(exact), dtype=np.int32), np.rint(exact).astype(int))
        self.table_of_row = np.tile(one, self.total // minibatch)
        rows = {name: np.flatnonzero(self.table_of_row == index) for index, name in enumerate(self.tables)}
        self.rows = {name: chosen for name, chosen in rows.items() if len(chosen)}
