"""The client's part of views: hindsight's new goals and rewards, and the values that `update` writes."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError, SignatureError
from replay_core.limits import MAX_MESSAGE_BYTES
from replay_core.protocol.calls import FieldValues
from replay_core.spec import arrays, tree
from replay_core.spec.keys import as_keys, keys_as_given
from replay_core.spec.paths import covers
from replay_core.spec.ragged import Ragged
from replay_core.spec.signature import Signature
from replay_core.spec.views import Hindsight, View
from replay_core.storage.reading import Block

_MOST_BYTES = MAX_MESSAGE_BYTES // 4  # of one update


def finish_block(block: Block, view: View | None) -> Block:
    """The block as users see it. For `Hindsight` a service sends the transition, a goal, and whether to use it."""
    if not isinstance(view, Hindsight):
        return block
    if not block.is_plain:
        block = block.decoded()
    *columns, goals, is_replaced = block.arrays
    signature = _transition_of(block.signature)
    by_name = dict(zip(signature.names, columns))
    rows = is_replaced.nonzero()[0]
    if len(rows):
        goals = goals.take(rows, axis=0)
        by_name[view.desired][rows] = goals
        by_name[f"next_{view.desired}"][rows] = goals
        achieved = by_name[f"next_{view.achieved}"].take(rows, axis=0)
        by_name["reward"][rows] = _check_rewards(
            view.reward(achieved, goals), (len(rows), *by_name["reward"].shape[1:])
        )
    return Block(signature, columns, block.is_plain, block.rows)


@functools.lru_cache(maxsize=64)
def _transition_of(signature: Signature) -> Signature:
    return Signature(signature.node.children[0], signature.fields[:-2])


def _check_rewards(result: Any, shape: tuple[int, ...]) -> np.ndarray:
    rewards = arrays.to_numpy(result, "reward")
    if rewards.shape not in (shape, (*shape, 1)) or rewards.dtype.kind not in "fiubV":
        raise InvalidInputError(
            f"Hindsight's reward function must give numbers of shape {shape}, one for each row of its arguments, "
            f"but gave {rewards.dtype} of shape {rewards.shape}"
        )
    return rewards.reshape(shape)


def as_field_update(keys: Any, values: Any, mask: Any) -> tuple[np.ndarray, tuple[FieldValues, ...]]:
    """Flat keys, and a copy of each field's values with a row for each. `mask` is a batch's, or None."""
    given = keys_as_given(keys)
    flat = as_keys(given)
    lead = given.shape if given.size == len(flat) else given.shape[:-1]
    node, leaves = tree.flatten(values)
    if not leaves:
        raise InvalidInputError(f"update needs fields and their values, such as {{'extras/state': h}}, got {values!r}")
    names = list(map(tree.path_name, node.paths()))
    leaves = [leaf if isinstance(leaf, Ragged) else arrays.to_numpy(leaf, name) for leaf, name in zip(leaves, names)]
    if (nbytes := sum(leaf.nbytes for leaf in leaves)) > _MOST_BYTES:
        raise InvalidInputError(f"one update writes up to {_MOST_BYTES} bytes, got {nbytes}")
    fields = []
    for name, leaf in zip(names, leaves):
        array = None if isinstance(leaf, Ragged) else _rows_of(leaf, name, lead)
        if array is None or arrays.is_text(arrays.dtype_of(array, name)):
            raise InvalidInputError(f"{tree.describe(name)} cannot be written, since its size varies")
        own_mask = mask_for(name, mask)
        if own_mask is None and mask is not None:
            raise InvalidInputError(f"the mask has no entry for {tree.describe(name)}; it has {list(mask)}")
        if own_mask is not None:
            own_mask = _rows_of(own_mask, "mask", lead).astype(bool)
        fields.append(FieldValues(name, np.array(array, arrays.dtype_of(array, name), order="C"), own_mask))
    return flat, tuple(fields)


def mask_for(name: str, mask: Any) -> Any:
    """A field's part of a batch's mask: a `Window` has one for each of its names."""
    if isinstance(mask, Mapping):
        return next((each for path, each in mask.items() if covers(path, name)), None)
    return mask


def _rows_of(value: Any, name: str, lead: tuple[int, ...]) -> np.ndarray:
    array = arrays.to_numpy(value, name)
    if array.shape[: len(lead)] != lead:
        raise SignatureError(f"{tree.describe(name)} has shape {array.shape}, which must start with the keys' {lead}")
    if array.size > _MOST_BYTES:
        raise InvalidInputError(f"one update writes up to {_MOST_BYTES} bytes, but {name} has {array.size} entries")
    return array.reshape(int(np.prod(lead)), *array.shape[len(lead) :])
