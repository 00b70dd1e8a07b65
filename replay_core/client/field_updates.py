"""Checking and copying the values that `update` writes into stored fields."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from replay_core.client.user_columns import as_numbers
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.limits import MAX_DEPTH, MAX_MESSAGE_BYTES
from replay_core.protocol.calls import FieldValues
from replay_core.spec import arrays, tree
from replay_core.spec.containers import unwrap
from replay_core.spec.keys import as_keys, keys_as_given
from replay_core.spec.paths import covers
from replay_core.spec.ragged import Ragged, offsets_of, put_together, take_apart

_MOST_BYTES = MAX_MESSAGE_BYTES // 4  # of one update


def as_field_update(
    keys: Any, values: Any, mask: Any, is_field: Callable[[str], bool]
) -> tuple[np.ndarray, tuple[FieldValues, ...]]:
    """Flat keys, and a copy of each field's values with a row for each. `mask` is a batch's, or None.

    `is_field` is asked about the path of each list, which may hold either the rows of a field or several fields.
    """
    given = keys_as_given(keys)
    flat = as_keys(given)
    lead = given.shape if given.size == len(flat) else given.shape[:-1]
    named = list(_named_leaves(values, (), is_field))
    if not named:
        raise InvalidInputError(f"update needs fields and their values, such as {{'extras/state': h}}, got {values!r}")
    columns = [(name, _as_column(leaf, name)) for name, leaf in named]
    if (nbytes := sum(column.nbytes for _, column in columns)) > _MOST_BYTES:
        raise InvalidInputError(f"one update writes up to {_MOST_BYTES} bytes, got {nbytes}")
    fields = []
    for name, column in columns:
        array, levels = take_apart(_rows_of(column, name, lead))
        if arrays.is_text(arrays.dtype_of(array, name)):
            raise InvalidInputError(f"{tree.describe(name)} cannot be written, since it holds text")
        own_mask = mask_for(name, mask)
        if own_mask is None and mask is not None:
            raise InvalidInputError(f"the mask has no entry for {tree.describe(name)}; it has {list(mask)}")
        if own_mask is not None:
            own_mask = _rows_of(arrays.to_numpy(own_mask, "mask"), "mask", lead).astype(bool)
        copy = put_together(np.array(array, arrays.dtype_of(array, name), order="C"), list(map(np.copy, levels)))
        fields.append(FieldValues(name, copy, own_mask))
    return flat, tuple(fields)


def _named_leaves(nest: Any, path: tuple[Any, ...], is_field: Callable[[str], bool]) -> Iterator[tuple[str, Any]]:
    nest = unwrap(nest)
    if hasattr(nest, "_asdict"):
        nest = nest._asdict()
    if isinstance(nest, Mapping) and len(path) < MAX_DEPTH:
        for key, child in nest.items():
            yield from _named_leaves(child, (*path, key), is_field)
    elif isinstance(nest, (list, tuple)) and is_field(tree.path_name(path)):
        yield tree.path_name(path), nest
    else:
        node, leaves = tree.flatten(nest)
        yield from zip(map(tree.path_name, node.paths(path)), leaves)


def _as_column(leaf: Any, name: str) -> np.ndarray | Ragged:
    may_vary = (
        isinstance(leaf, (Ragged, list, tuple)) or hasattr(leaf, "row_splits") or getattr(leaf, "is_nested", False)
    )
    return as_numbers(leaf, name) if may_vary else arrays.to_numpy(leaf, name)


def mask_for(name: str, mask: Any) -> Any:
    """A field's part of a batch's mask: a `Window` has one for each of its names."""
    if isinstance(mask, Mapping):
        return next((each for path, each in mask.items() if covers(path, name)), None)
    return mask


def _rows_of(array: np.ndarray | Ragged, name: str, lead: tuple[int, ...]) -> Any:
    if array.shape[: len(lead)] != lead:
        raise SignatureError(f"{tree.describe(name)} has shape {array.shape}, which must start with the keys' {lead}")
    if isinstance(array, Ragged):
        lengths = array.lengths
        return Ragged(array.values, offsets_of(lengths.reshape(int(np.prod(lead)), *lengths.shape[len(lead) :])))
    if array.size > _MOST_BYTES:
        raise InvalidInputError(f"one update writes up to {_MOST_BYTES} bytes, but {name} has {array.size} entries")
    return array.reshape(int(np.prod(lead)), *array.shape[len(lead) :])
