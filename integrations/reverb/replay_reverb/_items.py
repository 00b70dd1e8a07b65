"""Native items and keys as Reverb's."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tree

import replay_core as rc
from replay_reverb._specs import as_array
from replay_reverb._structures import Builder
from replay_reverb.replay_sample import ReplaySample, SampleInfo

Rows = list[np.ndarray]  # the fields of `SampleInfo` and then the data, each with a leading axis
INFO_FIELDS = len(SampleInfo._fields)
_HIGHEST_KEY = np.uint64(2**63 - 1)
_make_info = functools.partial(tuple.__new__, SampleInfo)  # several times as quick as the classes' constructors
_make_sample = functools.partial(tuple.__new__, ReplaySample)


def draw(client: rc.Client, table: str, count: int, timeout: float | None = None) -> list[rc.Batch]:
    """`count` items in one request: one batch or, if they differ in shape, a batch of one for each."""
    try:
        return [client.sample(table, count, pad=False, timeout=timeout)]
    except rc.SignatureError as error:
        info, items = error.items
    return [
        rc.Batch(info._make(field[row : row + 1] for field in info), [leaf[None] for leaf in leaves_of(item)])
        for row, item in enumerate(items)
    ]


def leaves_of(item: Any) -> list[np.ndarray]:
    """The arrays of an item, or of a batch, in Reverb's order and with text as bytes."""
    return [as_array(leaf) if leaf.dtype == object else leaf for leaf in tree.flatten(item) if leaf is not None]


def as_rows(batch: rc.Batch, timesteps: bool) -> Rows:
    """A batch in the dtypes of Reverb's ops, with a row for each item or, with `timesteps`, for each step."""
    info = batch.info
    times = info.times_sampled.astype(np.int32)
    fields = [info.key.view(np.uint64), info.probability, info.table_size, info.priority, times]
    if not timesteps:
        return fields + leaves_of(batch.data)
    steps, columns = _as_timesteps(leaves_of(batch.data))
    return [field.repeat(steps) for field in fields] + columns


def as_samples(info: Any, columns: list[np.ndarray], timesteps: bool, unflatten: Builder) -> list[Any]:
    """Each item of a batch as a `ReplaySample` or, with `timesteps`, as a list with one for each step."""
    infos = list(map(_make_info, zip(*(getattr(info, name).tolist() for name in SampleInfo._fields))))
    steps = 1
    if timesteps:
        steps, columns = _as_timesteps(columns)
        infos = [each for each in infos for _ in range(steps)]
    samples = list(map(_make_sample, zip(infos, map(unflatten, zip(*map(_each_row, columns))))))
    if timesteps:
        return [samples[item * steps : (item + 1) * steps] for item in range(len(info.key))]
    return samples


def _each_row(column: np.ndarray) -> Iterable[np.ndarray]:
    """Each row as an array, though it may have no axis."""
    return column if column.ndim > 1 else [column[row, ...] for row in range(len(column))]


def _as_timesteps(columns: Sequence[np.ndarray]) -> tuple[int, list[np.ndarray]]:
    """The steps in each item of a batch, which all columns must agree on, and the columns with a row for each step."""
    lengths = {column.shape[1:2] for column in columns}
    if len(lengths) != 1 or () in lengths:
        raise ValueError(
            f"an item with the shapes {[column.shape[1:] for column in columns]} cannot be split into timesteps: "
            "read it whole, with emit_timesteps=False or a TrajectoryDataset"
        )
    items, steps = columns[0].shape[:2]
    return steps, [column.reshape(items * steps, *column.shape[2:]) for column in columns]


def native_keys(keys: np.ndarray) -> np.ndarray:
    """uint64 keys as int64. One that is too large to be ours becomes one that no item has, and so is skipped.

    Keys that are too small stay, for the engine to refuse: they were cut to 32 bits on the way.
    """
    return np.minimum(keys, _HIGHEST_KEY).astype(np.int64)
