"""Nests of columns. A column has a `shape`, and gives rows when sliced: an array, a tensor, or part of a file."""

import collections
import math
import mmap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.spec import tree
from replay_core.spec.arrays import dtype_of, to_numpy
from replay_core.spec.signature import Field

CHUNK_BYTES = 2**24
_CHUNK_ROWS = 2**18  # narrow rows cost more in keys and flags than in data
_FIRST_TEXT_ROWS = 16


def leaves_of(nest: Any) -> dict[str, Any]:
    node, leaves = tree.flatten(nest)
    return dict(zip(map(tree.path_name, node.paths()), leaves))


def map_leaves(function: Callable[..., Any], nest: Any, *others: Any) -> Any:
    node, leaves = tree.flatten(nest)
    return tree.builder(node)(list(map(function, leaves, *(tree.flatten_as(node, other) for other in others))))


def nest_by_slashes(columns: Mapping[str, Any]) -> dict[str, Any]:
    """{"obs/x": a} as {"obs": {"x": a}}."""
    nest: dict[str, Any] = {}
    for name, column in columns.items():
        *groups, last = name.split("/")
        level: Any = nest
        for group in groups:
            level = level.setdefault(group, {}) if isinstance(level, dict) else None
        if not isinstance(level, dict) or last in level:
            raise InvalidInputError(f"{name!r} clashes with another column: one name is both an array and a group")
        level[last] = column
    return nest


def listing(nest: Any) -> str:
    names = list(leaves_of(nest))
    return ", ".join(names[:40]) + (f" and {len(names) - 40} more" if len(names) > 40 else "")


def find(nest: Any, path: str) -> Any:
    """The column or group at a path such as "infos/goal"."""
    found, rest = nest, path
    while rest:
        if hasattr(found, "_asdict"):
            found = found._asdict()
        pairs = (
            found.items() if isinstance(found, Mapping) else enumerate(found) if type(found) in (list, tuple) else ()
        )
        children = {str(key): child for key, child in pairs}
        key, _, rest = (rest, "", "") if rest in children else rest.partition("/")
        if key not in children:
            raise InvalidInputError(f"there is no column {path!r}; the columns are {listing(nest)}")
        found = children[key]
    return found


def select(nest: Any, paths: Any) -> Any:
    """`paths` with each path replaced by what it names."""
    if paths is None or isinstance(paths, str):
        return None if paths is None else find(nest, paths)
    if isinstance(paths, Mapping):
        return {key: select(nest, each) for key, each in paths.items()}
    if not isinstance(paths, (list, tuple)):
        raise InvalidInputError(f"fields must map names to columns, as in {{'obs': 'state'}}, got {paths!r:.100}")
    return getattr(paths, "_make", type(paths))(select(nest, each) for each in paths)


def without(nest: Any, column: Any) -> Any:
    if not isinstance(nest, Mapping):
        return nest
    return {key: without(each, column) for key, each in nest.items() if each is not column}


def count_rows(nest: Any) -> int:
    lengths = {}
    for name, column in leaves_of(nest).items():
        if not len(column.shape):
            raise InvalidInputError(f"{tree.describe(name)} is a single value: it lacks the axis that counts rows")
        lengths[name] = int(column.shape[0])
    if not lengths:
        raise InvalidInputError("there are no columns to load")
    usual = collections.Counter(lengths.values()).most_common(1)[0][0]
    if odd := [f"{name} has {rows} rows" for name, rows in lengths.items() if rows != usual]:
        like = next(name for name, rows in lengths.items() if rows == usual)
        raise InvalidInputError(
            f"the columns are uneven: {', '.join(odd[:10])}, but {like} has {usual}; fields= can leave columns out"
        )
    return usual


def fields_of(nest: Any) -> Any:
    """The nest of `Field`s of one row."""
    firsts = leaves_of(map_leaves(lambda column: to_numpy(column[:1]), nest))
    fields = [Field(first.shape[1:], dtype_of(first, name)) for name, first in firsts.items()]
    return tree.builder(tree.flatten(nest)[0])(fields)


def is_ragged(column: Any) -> bool:
    """Whether a column holds an array for each row."""
    if not isinstance(column, np.ndarray) or column.dtype != object or not column.size:
        return False
    return isinstance(column.flat[0], np.ndarray)


def size_of(array: np.ndarray) -> int:
    """About the memory that an array takes, with the texts or arrays that it holds."""
    if array.dtype.kind != "O":
        return array.nbytes
    return sum(size_of(cell) if isinstance(cell, np.ndarray) else cell.__sizeof__() + 24 for cell in array.flat)


def read_chunks(nest: Any) -> Iterator[Any]:
    """The rows, in nests of arrays of a bounded size. Those of arrays in memory are views."""
    total, (node, columns) = count_rows(nest), tree.flatten(nest)
    build, names = tree.builder(node), [tree.path_name(path) for path in node.paths()]
    start, rows = 0, _first_rows(columns)
    while start < total:
        stop = min(start + rows, total)
        arrays = [to_numpy(column[start:stop], name) for column, name in zip(columns, names)]
        yield build(arrays)
        for column in columns:
            _drop_pages(column)
        if stop < total:
            rows = min(_rows_for(sum(map(size_of, arrays)) // (stop - start)), 4 * rows)
        start = stop


def _rows_for(row_bytes: int) -> int:
    return min(max(CHUNK_BYTES // max(row_bytes, 1), 1), _CHUNK_ROWS)


def _first_rows(columns: list[Any]) -> int:
    dtypes = [getattr(column, "dtype", None) for column in columns]
    sizes = (math.prod(column.shape[1:]) * getattr(dtype, "itemsize", 8) for column, dtype in zip(columns, dtypes))
    rows = _rows_for(sum(sizes))
    is_text = any(getattr(dtype, "kind", "") == "O" for dtype in dtypes)  # whose size shows only once it is read
    return min(rows, _FIRST_TEXT_ROWS) if is_text else rows


def _drop_pages(column: Any) -> None:
    """Keep a memory map from growing the process. A copy-on-write map would lose its changes."""
    if isinstance(column, np.memmap) and column.mode in ("r", "r+", "w+") and hasattr(mmap, "MADV_DONTNEED"):
        mapping = getattr(column, "_mmap", None)
        if mapping is not None:
            mapping.madvise(mmap.MADV_DONTNEED)


class Window:
    """Some consecutive rows of a column."""

    def __init__(self, column: Any, start: int, rows: int) -> None:
        self._column, self._start = column, start
        self.shape, self.dtype = (rows, *column.shape[1:]), column.dtype

    def __getitem__(self, rows: slice) -> Any:
        start, stop, _ = rows.indices(self.shape[0])
        return self._column[self._start + start : self._start + stop]
