"""The forms in which users give one field of several items, checked against a signature."""

import contextlib
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError, SignatureError
from replay_core.limits import MAX_ITEM_BYTES
from replay_core.spec import arrays, tree
from replay_core.spec.compression import Codec
from replay_core.spec.ragged import Ragged, has_sound_offsets, offsets_of, regroup, take_apart
from replay_core.spec.signature import Field, element_count, shape_fits
from replay_core.spec.tree import Node, describe
from replay_core.storage.batches.columns import RowList, Shape, cast_column, new_array, packed, shapes_in
from replay_core.storage.codecs import coding
from replay_core.storage.items.flat import is_group
from replay_core.storage.items.plans import JPEG

_PLAIN = frozenset({np.ndarray, list, tuple, bool, int, float, complex})


def transposed(node: Node, items: Sequence[Any]) -> list[RowList]:
    """For each leaf of `node`, the items' values."""
    if node.kind == "leaf" and type(items[0]) is not dict and items[0] is not None:
        return [RowList(items)]
    if node.kind == "dict" and set(map(type, items)) == {dict} and set(map(len, items)) == {len(node.keys)}:
        try:
            parts = [RowList(map(operator.itemgetter(key), items)) for key in node.keys]
            return [rows for child, part in zip(node.children, parts) for rows in transposed(child, part)]
        except (KeyError, SignatureError):
            pass  # the slow way says what is wrong, and where
    return list(map(RowList, zip(*(tree.flatten_as(node, item) for item in items))))


def refuse_lists_of_items(data: Any) -> None:
    """Refuse a batch whose lists may as well count its items. Only a signature could tell them from nesting."""
    node, leaves = tree.flatten(data)
    parts = list(_outer_lists(node, iter(leaves), ()))
    lists = [path for path, _, is_list in parts if is_list]
    counts = {count for _, count, _ in parts}
    if lists and len(counts) == 1:
        raise SignatureError(
            f"{describe(tree.path_name(lists[0]))} is a list of {counts.pop()} like entries, which insert would take "
            "for parts of each item. If each entry is an item, use insert_items, or stack them. If they are parts, "
            "give them as a tuple, or give the table a signature"
        )


def _outer_lists(node: Node, leaves: Iterator[Any], path: tuple[Any, ...]) -> Iterator[tuple[Any, int | None, bool]]:
    """The path and the length of each outermost list of like entries, and of each field outside of those."""
    if node.kind == "leaf":
        leaf = next(leaves)
        yield path, len(leaf) if isinstance(leaf, list) else next(iter(getattr(leaf, "shape", ())), None), False
        return
    if node.kind == "list" and len(set(node.children)) == 1:
        entries = [[next(leaves) for _ in child.paths()] for child in node.children]
        if entries[0] and len({tuple(map(_form_of_leaf, entry)) for entry in entries}) == 1:
            yield path, len(entries), True
            return
        leaves = itertools.chain.from_iterable(entries)
    for key, child in zip(node.keys, node.children):
        yield from _outer_lists(child, leaves, (*path, key))


def _form_of_leaf(leaf: Any) -> Any:
    """What the values of one field have in common, though their first axes may differ."""
    shape = getattr(leaf, "shape", None)
    return None if shape is None or not len(shape) else tuple(shape)[1:]


def check_item_bytes(columns: Sequence[Any], fields: Sequence[Field], codecs: Sequence[Codec | None]) -> None:
    """Refuse an item that is too large, before any is copied. Text and coded frames are measured once encoded."""
    sizes: Any = 0
    for column, field, codec in itertools.zip_longest(columns, fields, codecs):
        if codec is None and len(column) == len(columns[0]):
            sizes = sizes + _elements_in_rows(column, field) * max(field.dtype.itemsize, 1)  # text has no itemsize
    largest = sizes.max(initial=0) if isinstance(sizes, np.ndarray) else sizes
    if largest > MAX_ITEM_BYTES:
        raise InvalidInputError(f"an item may take {MAX_ITEM_BYTES} bytes, but this one takes {largest:.0f}")


def _elements_in_rows(column: Any, field: Field) -> Any:
    """The elements in each row, or one number for all. A malformed row counts 0, and is left to `check_column`."""
    if isinstance(column, np.ndarray):
        return math.prod(column.shape[1:])
    if None not in field.shape:
        return element_count(field.shape)
    if field.shape[0] is None and None not in field.shape[1:]:
        entry = float(element_count(field.shape))
        if isinstance(column, Ragged) and column.offsets.ndim == 1:
            return column.lengths * entry
        with contextlib.suppress(TypeError):
            return np.fromiter(map(len, column), np.int64, len(column)) * entry
    if is_group(field) and isinstance(column, RowList):
        with contextlib.suppress(TypeError):
            return np.array([sum(map(len, row)) for row in column]) * float(element_count(field.shape[1:]))
    shapes = (getattr(row, "shape", (0,)) for row in column)
    return np.array([element_count(tuple(shape)) for shape in shapes], float)


def with_empty_arrays(items: Sequence[Any]) -> Sequence[Any]:
    """The items, with an empty array for an empty list where another has an array. It would count as a nest."""
    flat = list(map(tree.flatten, items))
    node, fullest = max(flat, key=lambda each: len(each[1]))
    result = list(items)
    for index, (_, leaves) in enumerate(flat):
        if len(leaves) < len(fullest):
            with contextlib.suppress(SignatureError):  # it has other fields
                result[index] = tree.builder(node)(list(map(_or_empty, tree.flatten_as(node, items[index]), fullest)))
    return result


def _or_empty(leaf: Any, like: Any) -> Any:
    if isinstance(leaf, (list, tuple)) and not leaf and (array := as_array(like, "")).ndim:
        return array[:0].astype(arrays.dtype_of(array))
    if tree.flatten(leaf)[0].kind != "leaf":
        raise SignatureError("a nest stands where another item has an array")
    return leaf


def as_column(value: Any, name: str, may_vary: bool = False) -> Any:
    """An array, a `Ragged` of NumPy arrays, or a `RowList` that is yet to be checked."""
    if type(value) is RowList:
        return value
    if hasattr(value, "row_splits"):
        return _from_tensorflow(value, name)
    if isinstance(value, Ragged):
        return _checked_ragged(value, name)
    if getattr(value, "is_nested", False):  # torch's
        return RowList(value.unbind())
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1 and len(value):
        return RowList(value) if isinstance(value[0], (np.ndarray, list)) else value
    if may_vary and isinstance(value, (list, tuple)) and value and not np.isscalar(value[0]):
        return RowList(value)
    array = arrays.to_numpy(value, name)
    if array.ndim == 0:
        raise SignatureError(f"{describe(name)} has shape (): it lacks the axis that counts items")
    return array


def _from_tensorflow(value: Any, name: str) -> Ragged:
    """A `tf.RaggedTensor` as a `Ragged`. Its levels that have one length become leading axes of the offsets."""
    lead = [len(value.row_splits) - 1]
    while getattr(value, "uniform_row_length", None) is not None and hasattr(value.values, "row_splits"):
        lead.append(int(value.uniform_row_length))
        value = value.values
    ragged = _checked_ragged(Ragged(value.values, value.row_splits), name)
    return ragged if len(lead) == 1 else regroup(ragged, lead)


def _checked_ragged(given: Ragged, name: str) -> Ragged:
    offsets = arrays.to_numpy(given.offsets, name)
    values = given.values
    if isinstance(values, Ragged) or hasattr(values, "row_splits"):
        values = as_column(values, name)
    else:
        values = arrays.to_numpy(values, name)
    if not (values.shape and has_sound_offsets(offsets, len(values))):
        raise SignatureError(f"{describe(name)} is a Ragged whose offsets do not rise from 0 to its number of values")
    return Ragged(values, offsets.astype(np.int64, copy=False))


def as_numbers(value: Any, name: str) -> np.ndarray | Ragged:
    """Numbers in any of the forms of a column, as an array or, where the lengths of its parts differ, a `Ragged`."""
    column = as_column(value, name, may_vary=True)
    if not isinstance(column, RowList):
        if arrays.is_text(arrays.dtype_of(take_apart(column)[0], name)):
            raise SignatureError(f"{describe(name)} holds text, expected numbers")
        return column
    if all(getattr(row, "ndim", None) == 0 for row in column):
        return as_numbers(arrays.to_numpy(column, name), name)
    rows = [as_numbers(row, name) for row in column]
    filled = [row for row in rows if take_apart(row)[0].size] or rows
    like = max((row.shape for row in filled), key=len)
    dtype = np.result_type(*{row.dtype for row in filled})
    for index, row in enumerate(rows):
        if isinstance(row, np.ndarray) and not row.size:  # empty lists tell neither their dtype nor their later axes
            rows[index] = row = np.empty((*row.shape, *(length or 0 for length in like[row.ndim :])), dtype)
        if len(row.shape) != len(like):
            raise SignatureError(f"{describe(name)} has parts with different numbers of axes")
    return packed(rows, _common_shape(row.shape for row in rows), dtype)


def field_of(column: Any, name: str, lets_rows_differ: bool) -> Field:
    """What a table without a signature takes a column for. Unless rows may differ, the first one settles it."""
    if not isinstance(column, RowList):
        return Field(column.shape[1:], arrays.dtype_of(take_apart(column)[0], name))
    first = as_array(column[0], name)
    shape: Any = first.shape
    if lets_rows_differ:
        shape = _common_shape({as_array(row, name).shape for row in column})
    return Field(shape, arrays.dtype_of(first, name))


def _common_shape(shapes: Iterable[Shape]) -> Shape:
    """The shape that all of these fit, with None where they differ."""
    return tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in zip(*shapes))


def as_array(row: Any, name: str) -> np.ndarray:
    """One item's value of a field."""
    if row is None or isinstance(row, dict):
        raise SignatureError(f"{describe(name)} is of type {type(row).__name__}, expected an array")
    has_arrays = isinstance(row, (list, tuple)) and row and type(row[0]) is np.ndarray
    if (has_arrays and len(set(map(np.shape, row))) > 1) or (isinstance(row, Ragged) and len(shapes_in(row)) > 1):
        raise SignatureError(
            f"{describe(name)} has parts of different lengths within one item. That takes a signature such as "
            "Field((3, None), dtype): a fixed number of parts, which hold numbers and have no codec"
        )
    return row.padded() if isinstance(row, Ragged) else arrays.to_numpy(row, name)


def check_column(column: Any, field: Field, name: str, codec: Codec | None = None) -> Any:
    """An array if the field's shape is fixed. Else also a `Ragged`, if one of two first axes varies, or a `RowList`."""
    if isinstance(column, np.ndarray):
        if column.shape == (0,) and None in field.shape:  # a list of no rows
            return packed([], field.shape, field.dtype)
        if not shape_fits(column.shape[1:], field.shape):
            expected = (len(column) if column.ndim > len(field.shape) else "n", *field.shape)
            raise SignatureError(f"{describe(name)} has shape {column.shape}, expected {expected}".replace("'", ""))
        if arrays.is_text(field.dtype) or None in field.shape:
            return arrays.cast(column, field.dtype, name)
        arrays.check_cast(column, field.dtype, name)
        return column
    has_groups = codec is None and is_group(field)
    is_ragged = has_groups or (field.shape[:1] == (None,) and None not in field.shape[1:])
    if isinstance(column, Ragged) and is_ragged and column.shape[1:] == field.shape:
        return cast_column(column, field.dtype, name)
    is_joined = is_ragged or None not in field.shape
    if is_joined and not has_groups and isinstance(column, RowList):
        joined = _joined_at_once(column, field)
        if joined is not None:
            return joined
    no_entries = (field.shape[0], 0) if has_groups else (0,)  # empty lists tell neither their dtype nor later axes
    rows = RowList(as_numbers(row, name) if has_groups else as_array(row, name) for row in column)
    for index, row in enumerate(rows):
        if is_ragged and row.shape == no_entries:
            row = np.empty((*row.shape, *field.shape[row.ndim :]), field.dtype)
        if not shape_fits(row.shape, field.shape):
            hint = ". In a signature, None marks an axis whose length varies" if index and not has_groups else ""
            raise SignatureError(
                f"{describe(name)} has shape {row.shape} in item {index}, expected {field.shape}{hint}"
            )
        rows[index] = cast_column(row, field.dtype, name)
    return packed(rows, field.shape, field.dtype) if is_joined else rows


def _joined_at_once(rows: RowList, field: Field) -> np.ndarray | Ragged | None:
    """The usual rows, without Python code for each. None if they need a closer look."""
    if arrays.is_text(field.dtype) or not (type(rows[0]) in _PLAIN or isinstance(rows[0], np.number)):
        return None
    if type(rows[0]) is np.ndarray and not shape_fits(rows[0].shape, field.shape):
        return None
    try:
        if None in field.shape:
            return _concatenated(rows, field)
        values = np.array(rows)
        return arrays.cast(values, field.dtype) if values.shape[1:] == field.shape else None
    except (ValueError, TypeError, RuntimeError):
        return None


def _concatenated(rows: RowList, field: Field) -> Ragged | None:
    offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
    shape = (int(offsets[-1]), *field.shape[1:])
    if type(rows[0]) is np.ndarray and rows[0].dtype == field.dtype:
        return Ragged(np.concatenate(rows, out=new_array(shape, field.dtype), casting="no"), offsets)
    values = np.concatenate(rows)
    return Ragged(arrays.cast(values, field.dtype), offsets) if values.shape == shape else None


def find_jpegs(column: Any, field: Field | None, name: str) -> tuple[Any, RowList | None]:
    """If the column holds JPEG files: arrays of their images' shapes that take no memory, and each row's files."""
    if isinstance(column, Ragged) or (isinstance(column, np.ndarray) and column.dtype.kind not in "OS"):
        return column, None
    if not any(map(_starts_with_bytes, column)):
        return column, None
    files = RowList(_as_files(row, name) for row in column)
    by_shape: dict[tuple[int, ...], list[bytes]] = {}
    shapes = []
    for row in files:
        like = None if field is None else field.shape[row.ndim :]
        own = {coding.shape_of_jpeg(blob, like, name) for blob in row.flat}
        if like and not own:  # a clip of no frames
            own = {tuple(length or 0 for length in like)}
        if len(own) != 1:
            raise SignatureError(f"{describe(name)} needs images of one shape in each item, got {sorted(own)}")
        (shape,) = own
        if row.size:
            by_shape.setdefault(shape, []).extend(row.flat)
        shapes.append(row.shape + shape)
    for shape, blobs in by_shape.items():
        coding.check_coded(JPEG, blobs, shape, int(np.prod(shape)), name)
    if len(set(shapes)) == 1:
        return np.broadcast_to(np.uint8(0), (len(shapes), *shapes[0])), files
    return RowList(map(np.broadcast_to, itertools.repeat(np.uint8(0)), shapes)), files


def _as_files(row: Any, name: str) -> np.ndarray:
    files = as_array(row, name)
    if files.size and not _starts_with_bytes(files):
        raise SignatureError(f"{describe(name)} holds JPEG files in some items, so it must in all of this insert")
    return arrays.cast(files, arrays.BYTES, name)


def _starts_with_bytes(value: Any) -> bool:
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    if isinstance(value, np.ndarray) and value.size and value.dtype.kind in "OS":
        value = value.flat[0]
    return isinstance(value, bytes)
