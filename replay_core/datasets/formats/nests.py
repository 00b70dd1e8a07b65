"""Data that is already in memory."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replay_core.client import user_columns
from replay_core.datasets.columns import is_ragged, map_leaves, map_named
from replay_core.datasets.formats import minari
from replay_core.datasets.source import DataPart
from replay_core.errors import InvalidInputError
from replay_core.spec.arrays import to_numpy
from replay_core.spec.batch import Batch
from replay_core.spec.containers import unwrap
from replay_core.spec.ragged import Ragged


def is_batch(value: Any) -> bool:
    """Whether a list that starts with this is a list of batches, and not one nest."""
    return isinstance(unwrap(value), (Mapping, Batch)) or minari.is_episode(value)


def part_of(batch: Any, index: int) -> DataPart:
    if minari.is_episode(batch):
        return DataPart(minari.columns_of(batch, infos=False), f"episode {index}", episode=True, layout="Minari")
    if isinstance(batch, Batch):  # from `scan`
        return DataPart(columns_of(batch.data), f"batch {index}", priorities=to_numpy(batch.info.priority))
    return DataPart(columns_of(batch), f"batch {index}")


def columns_of(data: Any) -> Any:
    if hasattr(data, "columns") and hasattr(data, "iloc"):  # pandas
        data = {name: _of_a_frame(data[name].to_numpy()) for name in data.columns}
    if isinstance(data, Mapping) and "steps" in data.keys():  # noqa: SIM118
        data = {**data, "steps": _stacked_steps(data["steps"])}
    return map_named(_as_column, data)


def _of_a_frame(cells: np.ndarray) -> np.ndarray:
    """A column of pandas, which holds a vector as a list or an array in each cell. Cells of one shape become axes."""
    if cells.dtype != object or not len(cells) or not isinstance(cells[0], (list, tuple, np.ndarray)):
        return cells
    try:
        arrays = [np.stack(cell) if is_ragged(cell) else np.asarray(cell) for cell in cells]
    except ValueError:  # a cell's own lists differ in length
        return cells
    is_even = len({array.shape for array in arrays}) == 1
    return np.stack(arrays) if is_even else np.fromiter(arrays, object, len(arrays))


def _as_column(name: str, leaf: Any) -> Any:
    """A leaf as a column. Packed rows become an array of arrays, as a file's column of varying length is."""
    if isinstance(leaf, Ragged) or hasattr(leaf, "row_splits") or getattr(leaf, "is_nested", False):
        column = user_columns.as_column(leaf, name)
        if isinstance(column, Ragged) and column.offsets.ndim == 2:  # each row is a group, and so an array of arrays
            return np.fromiter((np.fromiter(group, object) for group in column), object)
        return np.fromiter((user_columns.as_array(row, name) for row in column), object)
    return leaf if hasattr(leaf, "shape") else to_numpy(leaf)


def _stacked_steps(steps: Any) -> Any:
    """RLDS's steps, which come one by one in a list or a `tf.data.Dataset`, as columns. Others stay as they are."""
    if isinstance(steps, (Mapping, str, bytes)) or hasattr(steps, "shape") or not isinstance(steps, Iterable):
        return steps
    listed = steps if isinstance(steps, (list, tuple)) else list(steps)
    if not listed or not isinstance(listed[0], Mapping) or "observation" not in listed[0]:
        return listed
    return map_leaves(_stack, *listed)


def _stack(*values: Any) -> np.ndarray:
    arrays = [to_numpy(value) for value in values]
    if len({array.shape for array in arrays}) > 1:
        raise InvalidInputError(f"the steps of an episode differ in shape: {sorted({each.shape for each in arrays})}")
    return np.stack(arrays)
