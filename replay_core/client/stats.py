"""Statistics of a table's fields, for normalising them. They are gathered in one scan."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.spec import tree
from replay_core.spec.arrays import is_text
from replay_core.spec.batch import Batch
from replay_core.spec.images import is_image
from replay_core.spec.paths import as_paths, covers, is_under
from replay_core.spec.ragged import Ragged
from replay_core.spec.signature import Field, Signature, element_count
from replay_core.spec.table import TableInfo
from replay_core.spec.views import Window

_BATCH_BYTES = 2**21  # its values are then copied as float64
_PROBES = 16
_OF_A_VIEW = ("next_obs", "discount")  # in the signature of a table of steps, though no step holds them
_OF_A_RUN = {"obs", "action", "reward", "terminated", "truncated", "mask"}

Columns = dict[str, Any]  # arrays and `Ragged`s, by path


class FieldStats(NamedTuple):
    """The statistics of one field, each in the field's shape. An axis whose length varies is pooled.

    Attributes:
        mean: As float64.
        std: The standard deviation of the population, as float64.
        min: In the field's dtype.
        max: In the field's dtype.
    """

    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray


def stats_of(info: TableInfo, scan: Callable[..., Iterator[Batch]], paths: str | Sequence[str] | None) -> Any:
    """What `Client.stats` returns. `scan` gives the table's packed batches, for a `batch_size` and a `view`."""
    table = info.name
    if info.flexible:
        raise InvalidInputError(f"table {table!r} is flexible, so its items need not have the same fields")
    if not info.size:
        raise InvalidInputError(f"table {table!r} is empty, so it has no statistics")
    signature = Signature.of_spec(info.signature)
    fields = dict(zip(signature.names, signature.fields))
    timed = _fields_by_step(info.signature, fields) if info.steps is None else []
    if info.steps is not None:
        fields = {name: field for name, field in fields.items() if not any(is_under(path, name) for path in _OF_A_VIEW)}
    elif timed:
        fields |= {name: Field(fields[name].shape[1:], fields[name].dtype) for name in timed}
        del fields["mask"]
    names = _choose(table, fields, paths)

    if info.steps is not None:  # a window of one step shows the step's own reward, whatever the default view
        view = Window({name: [0] for name in names})
        row_bytes = sum(_most_bytes(fields[name]) for name in names)
    else:
        view = None
        row_bytes = max(sum(map(_most_bytes, signature.fields)), info.bytes // info.size)
    rows = min(max(_BATCH_BYTES // max(row_bytes, 1), 1), 2**14)
    batches: Iterator[Columns] = (_by_path(batch.data) for batch in scan(batch_size=rows, view=view))
    if timed:
        batches = _real_steps(table, batches, timed)
    moments = {name: _Moments(fields[name]) for name in names}
    for columns in batches:
        for name in names:
            moments[name].add(columns[name])
    return _without_none(
        signature.nest([moments[name].result() if name in moments else None for name in signature.names])
    )


def _choose(table: str, fields: Mapping[str, Field], paths: str | Sequence[str] | None) -> list[str]:
    """The numeric fields under these paths. A group gives its images only if it holds nothing else."""
    numeric = [name for name, field in fields.items() if not is_text(field.dtype) and field.dtype.kind != "c"]
    if paths is None:
        chosen = [name for name in numeric if not is_image(fields[name].shape, fields[name].dtype)]
    else:
        chosen = []
        for path in as_paths("fields", paths):
            under = [name for name in numeric if covers(path, name)]
            if not under:
                raise InvalidInputError(f"fields names {path!r}, but the numeric fields of {table!r} are {numeric}")
            chosen += [name for name in under if not is_image(fields[name].shape, fields[name].dtype)] or under
    if not chosen:
        raise InvalidInputError(f"table {table!r} has no field to cover: fields= can name any of {numeric}")
    return list(dict.fromkeys(chosen))


def _without_none(nest: Any) -> Any:
    """The nest without the dicts' entries that hold no statistics. Tuples and lists keep their places."""
    if not isinstance(nest, dict):
        return nest
    children = {key: _without_none(child) for key, child in nest.items()}
    return {key: child for key, child in children.items() if child is not None} or None


def _by_path(data: Any) -> Columns:
    node, leaves = tree.flatten(data, lambda value: isinstance(value, Ragged))
    return dict(zip(map(tree.path_name, node.paths()), leaves))


def _most_bytes(field: Field) -> int:
    """The size of one row. The length of an axis that varies is a guess."""
    return element_count(field.shape) * field.dtype.itemsize * (256 if None in field.shape else 1)


def _fields_by_step(spec: Any, fields: Mapping[str, Field]) -> list[str]:
    """If the items are `Sequences` or `Episodes`, their fields with a value for each step: all but `first_only`."""
    mask = fields.get("mask")
    if not isinstance(spec, dict) or not spec.keys() >= _OF_A_RUN or mask is None:
        return []
    if len(mask.shape) != 1 or mask.dtype != bool:
        return []
    (steps,) = mask.shape
    observations = steps and steps + 1
    timed = [name for name in fields if fields[name].shape[:1] == (observations if covers("obs", name) else steps,)]
    return timed if any(covers("obs", name) for name in timed) else []


def _real_steps(table: str, batches: Iterator[Columns], timed: Sequence[str]) -> Iterator[Columns]:
    """The steps of sequences or episodes, without padding and without each run's last observation."""
    probes: list[Columns] = []
    repeated: set[int] = set()
    for columns in batches:
        are_episodes = isinstance(columns["mask"], Ragged)
        with_final = np.pad(columns["mask"].padded() if are_episodes else columns["mask"], ((0, 0), (0, 1)))
        if not are_episodes:
            fixed = {name: columns[name] for name in timed if not isinstance(columns[name], Ragged)}
            repeated |= _find_repeats(fixed, probes)
        for name in timed:
            column = columns[name]
            if are_episodes:
                is_stored = np.arange(with_final.shape[1]) < column.lengths[:, None]
                columns[name] = _select(column.values, with_final[is_stored])
            else:
                columns[name] = _select(column, with_final[:, : column.shape[1]])
        yield columns
    # A single repeat may be chance, and the newest sequences have no successor yet.
    if repeated and 2 * len(repeated) >= len(probes):
        raise InvalidInputError(
            f"the sequences of table {table!r} repeat steps, as they do with burn_in or a stride below their "
            "length, so each step cannot be counted once: write the steps to a table of rc.Steps, and ask that"
        )


def _select(column: Any, wanted: np.ndarray) -> np.ndarray:
    """The values of the rows where `wanted` is true. It has the column's leading axes."""
    if not isinstance(column, Ragged):
        return column[wanted]
    lengths = column.lengths
    wanted = np.repeat(wanted.reshape(-1), math.prod(lengths.shape[wanted.ndim :]))
    return _select(column.values, np.repeat(wanted, lengths.reshape(-1)))


def _find_repeats(sequences: Columns, probes: list[Columns]) -> set[int]:
    """Look for signs that sequences overlap, which a table does not record.

    A probe is the last step of a sequence whose episode goes on. This batch adds its own, up to `_PROBES`.
    Returns the indices of the probes that one of these sequences holds before its end.
    """
    mask = sequences["mask"]
    steps = {name: column[:, : mask.shape[1]] for name, column in sequences.items() if name != "mask"}
    steps.update({f"next_{name}": column[:, 1:] for name, column in sequences.items() if covers("obs", name)})
    goes_on = mask[:, -1] & ~steps.pop("terminated")[:, -1] & ~steps.pop("truncated")[:, -1]
    for row in np.flatnonzero(goes_on)[: _PROBES - len(probes)]:
        probes.append({name: column[row, -1:].copy() for name, column in steps.items()})
    repeated = set()
    for index, probe in enumerate(probes):
        rows, times = np.nonzero(mask[:, :-1])
        for name in sorted(probe, key=lambda name: probe[name].size):
            seen = steps[name][rows, times]
            is_same = ((seen == probe[name]) | (seen != seen)).all(axis=tuple(range(1, seen.ndim)))
            rows, times = rows[is_same], times[is_same]
        if len(rows):
            repeated.add(index)
    return repeated


class _Moments:
    """A field's running statistics. Chan's formula merges batches, and keeps a small spread beside a large mean."""

    def __init__(self, field: Field) -> None:
        varying = [axis for axis, length in enumerate(field.shape) if length is None]
        self._shape = tuple(length or 0 for length in field.shape[max(varying, default=-1) + 1 :])
        self._count = 0
        self._mean = np.zeros(self._shape)
        self._squares = np.zeros(self._shape)  # the sum of squared distances from the mean
        self._min = self._max = np.full(self._shape, np.nan)

    def add(self, column: Any) -> None:
        while isinstance(column, Ragged):
            column = column.values
        count = math.prod(column.shape[: column.ndim - len(self._shape)])
        if not count:
            return
        values = column.reshape(count, *self._shape)
        total = self._count + count
        with np.errstate(invalid="ignore", over="ignore"):  # NaN and infinity show in the result
            distances = values.astype(np.float64)
            mean = distances.mean(0)
            distances -= mean
            shift = mean - self._mean
            self._squares += np.square(distances, out=distances).sum(0) + shift**2 * (self._count * count / total)
            self._mean += shift * (count / total)
            self._min = np.minimum(self._min, values.min(0)) if self._count else values.min(0)
            self._max = np.maximum(self._max, values.max(0)) if self._count else values.max(0)
        self._count = total

    def result(self) -> FieldStats:
        """The statistics, which are all NaN for a field that had no values."""
        if not self._count:
            return FieldStats(*(np.full(self._shape, np.nan) for _ in FieldStats._fields))
        return FieldStats(*map(np.asarray, (self._mean, np.sqrt(self._squares / self._count), self._min, self._max)))
