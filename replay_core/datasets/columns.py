"""Nests of columns. A column has a `shape`, and gives rows when sliced: an array, a tensor, or part of a file."""

import collections
import math
import mmap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.spec import tree
from replay_core.spec.arrays import dtype_of, to_numpy
from replay_core.spec.paths import is_under
from replay_core.spec.ragged import Ragged
from replay_core.spec.signature import Field

CHUNK_BYTES = 2**24
_CHUNK_ROWS = 2**18  # narrow rows cost more in keys and flags than in data
_FIRST_TEXT_ROWS = 16
_LISTED_NAMES = 40


@dataclass(eq=False, slots=True)
class LazyColumn:
    """A column whose rows are read only when it is sliced.

    Attributes:
        read: Gives the rows from a start to a stop.
        check: Raises if they cannot be read. It is called before the first insert, and only if the column is wanted.
        cell_shape: If each row is an array of its own: their shape, with None for each axis that varies.
    """

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[int, int], Any]
    check: Callable[[], object] | None = None
    cell_shape: tuple[int | None, ...] | None = None

    def __getitem__(self, rows: slice) -> Any:
        start, stop, _ = rows.indices(self.shape[0])
        return self.read(start, stop)


def unreadable(shape: tuple[int, ...], fault: str) -> LazyColumn:
    """Stands in for a column that a dataset promises and cannot give. Only a load that wants it is refused."""

    def refuse(*rows: int) -> NoReturn:
        raise InvalidInputError(fault)

    return LazyColumn(shape, np.dtype(np.uint8), refuse, check=refuse)


def converted(column: Any, convert: Callable[[np.ndarray], np.ndarray]) -> LazyColumn:
    """A column whose rows pass through a function as they are read. It must have a row."""
    first = convert(first_row(column))

    def read(start: int, stop: int) -> np.ndarray:
        if stop <= 1 or start == stop:
            return first[: stop - start].copy()
        return convert(to_numpy(column[start:stop]))

    return LazyColumn((column.shape[0], *first.shape[1:]), first.dtype, read)


def rows_of(nest: Any, start: int, count: int) -> Any:
    """Some consecutive rows of each column, without reading them."""

    def cut(column: Any) -> Any:
        if isinstance(column, np.ndarray):
            return column[start : start + count]
        return LazyColumn(
            (count, *column.shape[1:]),
            column.dtype,
            lambda first, stop: column[start + first : start + stop],
            column.check if isinstance(column, LazyColumn) else None,
            getattr(column, "cell_shape", None),
        )

    return map_leaves(cut, nest)


def check_readable(nest: Any) -> None:
    for column in leaves_of(nest).values():
        if isinstance(column, LazyColumn) and column.check is not None:
            column.check()


def is_readable(nest: Any) -> bool:
    """Whether the files can give these columns. One that they cannot is harmless, unless it is wanted."""
    try:
        check_readable(nest)
    except InvalidInputError:
        return False
    return True


def leaves_of(nest: Any) -> dict[str, Any]:
    """The columns by their paths."""
    if type(nest) in (np.ndarray, LazyColumn):  # a dataset of short episodes asks this very often
        return {"": nest}
    if type(nest) is dict and all(type(key) is str and key for key in nest):
        children = ((key, leaves_of(nest[key])) for key in sorted(nest) if nest[key] is not None)
        return {f"{key}/{name}" if name else key: leaf for key, leaves in children for name, leaf in leaves.items()}
    node, leaves = tree.flatten(nest)
    return dict(zip(map(tree.path_name, node.paths()), leaves))


def map_leaves(function: Callable[..., Any], nest: Any, *others: Any) -> Any:
    if type(nest) in (np.ndarray, LazyColumn):
        return function(nest, *others)
    if type(nest) is dict and not others:  # every chunk passes here several times
        return {key: None if child is None else map_leaves(function, child) for key, child in nest.items()}
    node, leaves = tree.flatten(nest)
    other_leaves = [tree.flatten_as(node, other) for other in others]
    return tree.builder(node)(list(map(function, leaves, *other_leaves)))


def map_named(function: Callable[[str, Any], Any], nest: Any) -> Any:
    """Like `map_leaves`, for a function of a column's path and the column."""
    node, leaves = tree.flatten(nest)
    return tree.builder(node)(list(map(function, map(tree.path_name, node.paths()), leaves)))


def take(nest: Any, rows: slice | np.ndarray) -> Any:
    """Some rows of each array."""
    if isinstance(rows, slice) or rows.dtype == bool:
        return map_leaves(lambda array: array[rows], nest)
    return map_leaves(lambda array: array.take(rows, axis=0), nest)  # several times as fast as indexing


def nest_by_slashes(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The nest that the names' slashes describe: {"obs/x": a} gives {"obs": {"x": a}}."""
    nest: dict[str, Any] = {}
    for name, column in columns.items():
        *groups, last = name.split("/")
        level: Any = nest
        for group in groups:
            if isinstance(level, dict):
                level = level.setdefault(group, {})
        if not isinstance(level, dict) or last in level:
            raise InvalidInputError(f"{name!r} clashes with another column: one name is both an array and a group")
        level[last] = column
    return nest


def listing(names: list[str]) -> str:
    """The first of these names, for a message."""
    text = ", ".join(names[:_LISTED_NAMES])
    if len(names) > _LISTED_NAMES:
        text += f" and {len(names) - _LISTED_NAMES} more"
    return text


def children_of(nest: Any) -> dict[str, Any]:
    """One level of a nest, by the names that paths use. Empty for a column."""
    if hasattr(nest, "_asdict"):
        nest = nest._asdict()
    if isinstance(nest, Mapping):
        return {str(key): child for key, child in nest.items() if child is not None}
    if type(nest) in (list, tuple):
        return {str(index): child for index, child in enumerate(nest) if child is not None}
    return {}


def look_up(nest: Any, path: str) -> Any:
    """The column or group at a path such as "infos/goal", or None."""
    if not path:
        return nest
    if type(nest) is dict and path in nest:
        return nest[path]
    children = children_of(nest)
    if path in children:
        return children[path]
    key, _, rest = path.partition("/")
    return look_up(children[key], rest) if key in children else None


def find(nest: Any, path: str) -> Any:
    """Like `look_up`, for a column that must be there."""
    found = look_up(nest, path)
    if found is None:
        raise InvalidInputError(f"there is no column {path!r}; the columns are {listing(list(leaves_of(nest)))}")
    return found


def map_paths(function: Callable[[str], Any], paths: Any) -> Any:
    """Apply a function to each path in a nest of paths, as in `fields`. A list of strings is not one leaf."""
    if paths is None:
        return None
    if isinstance(paths, str):
        return function(paths)
    if isinstance(paths, Mapping):
        return {key: map_paths(function, each) for key, each in paths.items()}
    if not isinstance(paths, (list, tuple)):
        raise InvalidInputError(f"fields must map names to columns, as in {{'obs': 'state'}}, got {paths!r:.100}")
    make = getattr(paths, "_make", type(paths))
    return make(map_paths(function, each) for each in paths)


def list_paths(paths: Any) -> list[str]:
    found: list[str] = []
    map_paths(found.append, paths)
    return found


def select(nest: Any, paths: Any) -> Any:
    """`paths` with each path replaced by what it names."""
    return map_paths(lambda path: find(nest, path), paths)


def lies_under(name: str, paths: list[str]) -> bool:
    """Whether a column is one of these, or in one of these groups."""
    return any(is_under(path, name) for path in paths)


def without(nest: Any, column: Any) -> Any:
    """The nest without this very column."""
    if not isinstance(nest, Mapping):
        return nest
    return {key: without(each, column) for key, each in nest.items() if each is not column}


def count_rows(nest: Any) -> int:
    """The number of rows. It refuses columns that differ in it."""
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


def row_shapes(nest: Any) -> dict[str, tuple[int, ...]]:
    return {name: tuple(column.shape[1:]) for name, column in leaves_of(nest).items()}


def check_same_columns(before: dict[str, Any], after: dict[str, Any]) -> None:
    """Refuse a batch whose `row_shapes` differ from those before it."""
    if before != after:
        old = dict(before.items() - after.items())
        new = dict(after.items() - before.items())
        raise InvalidInputError(f"the columns change from one batch to the next: from {old} to {new}")


def has_one_value_a_row(column: Any) -> bool:
    """Whether it is a column with a single number or text in each row. False for a group."""
    shape = getattr(column, "shape", ())
    return len(shape) > 0 and math.prod(shape[1:]) == 1


def first_row(column: Any) -> np.ndarray:
    """A column's first row, with its leading axis, which is empty if the column is."""
    return to_numpy(column[:1])


def fields_of(nest: Any) -> Any:
    """The nest of `Field`s of one row."""
    return map_named(_field_of, nest)


def _field_of(name: str, column: Any) -> Field:
    first = first_row(column)
    if not is_ragged(first) or first.ndim > 1 or not first[0].ndim:
        return Field(first.shape[1:], dtype_of(first, name))
    if is_ragged(first[0]):  # a group, whose parts have their own lengths
        return Field((len(first[0]), None, *first[0][0].shape[1:]), dtype_of(first[0][0], name))
    shape = getattr(column, "cell_shape", None)  # which a file's column may know
    if shape is None:
        shapes = {np.shape(cell) for cell in (column if isinstance(column, np.ndarray) else first)}
        axes = zip(*(each for each in shapes if len(each) == first[0].ndim))
        shape = (None, *[lengths[0] if len(set(lengths)) == 1 else None for lengths in axes][1:])
    return Field(shape, dtype_of(first[0], name))


def is_ragged(column: Any) -> bool:
    """Whether a column holds an array for each row."""
    if not isinstance(column, np.ndarray) or column.dtype != object or not column.size:
        return False
    return isinstance(column.flat[0], np.ndarray)


def size_of(array: Any) -> int:
    """About the memory that an array or a block's column takes, with the texts or arrays that it holds."""
    if isinstance(array, Ragged):
        return size_of(array.values)
    if not isinstance(array, np.ndarray) or array.dtype.kind != "O":
        return array.nbytes
    return sum(size_of(cell) if isinstance(cell, np.ndarray) else cell.__sizeof__() + 24 for cell in array.flat)


def read_chunks(nest: Any) -> Iterator[Any]:
    """The rows, in nests of native arrays of a bounded size. Those of arrays in memory are views."""
    total = count_rows(nest)
    node, columns = tree.flatten(nest)
    build = tree.builder(node)
    names = [tree.path_name(path) for path in node.paths()]
    start = 0
    rows = _rows_in_first_chunk(columns)
    while start < total:
        stop = min(start + rows, total)
        arrays = [_native(to_numpy(column[start:stop], name)) for column, name in zip(columns, names)]
        yield build(arrays)
        for column in columns:
            drop_pages(column)
        if stop < total:
            row_bytes = sum(map(size_of, arrays)) // (stop - start)
            rows = min(_rows_for(row_bytes), 4 * rows)
        start = stop


def is_small(nest: Any) -> bool:
    """Whether it is known to take no more memory than a chunk."""
    columns = leaves_of(nest).values()
    nbytes = sum(math.prod(column.shape) * getattr(column.dtype, "itemsize", 8) for column in columns)
    return nbytes <= CHUNK_BYTES and not any(getattr(column.dtype, "kind", "") == "O" for column in columns)


def _native(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _rows_for(row_bytes: int) -> int:
    return min(max(CHUNK_BYTES // max(row_bytes, 1), 1), _CHUNK_ROWS)


def _rows_in_first_chunk(columns: list[Any]) -> int:
    """The size of objects shows only once they are read."""
    has_objects = any(getattr(column.dtype, "kind", "") == "O" for column in columns)
    row_bytes = sum(math.prod(column.shape[1:]) * getattr(column.dtype, "itemsize", 8) for column in columns)
    return min(_rows_for(row_bytes), _FIRST_TEXT_ROWS if has_objects else _CHUNK_ROWS)


def drop_pages(column: Any) -> None:
    """Keep a memory map from growing the process. A copy-on-write map would lose its changes."""
    if isinstance(column, np.memmap) and column.mode in ("r", "r+", "w+") and hasattr(mmap, "MADV_DONTNEED"):
        mapping = getattr(column, "_mmap", None)
        if mapping is not None:
            mapping.madvise(mmap.MADV_DONTNEED)
