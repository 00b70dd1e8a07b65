"""The client's part of a `Hindsight` view: putting in the new goals, and their rewards."""

import functools
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.gate import call_back
from replay_core.spec import arrays
from replay_core.spec.signature import Signature
from replay_core.spec.views import Hindsight
from replay_core.storage.batches.reading import ColumnBlock
from replay_core.storage.steps.rows import FLAG, FLOAT


def with_new_goals(block: ColumnBlock, view: Hindsight) -> ColumnBlock:
    """The block as users see it. In the service's, a goal, whether to use it, and gamma follow the transition."""
    if not block.is_plain:
        block = block.decoded()
    *columns, goals, is_replaced, gammas = block.arrays
    signature = transition_of(block.signature)
    by_name = dict(zip(signature.names, columns))
    rows = is_replaced.nonzero()[0]
    if len(rows):
        goals = goals.take(rows, axis=0)
        by_name[view.desired][rows] = goals
        by_name[f"next_{view.desired}"][rows] = goals
        achieved = by_name[f"next_{view.achieved}"].take(rows, axis=0)
        shape = (len(rows), *by_name["reward"].shape[1:])
        by_name["reward"][rows] = _check_result("reward", call_back(view.reward, achieved, goals), shape)
        if view.terminated is not None:
            ends = _check_result("terminated", call_back(view.terminated, achieved, goals), (len(rows),)) != 0
            going_on = np.where(by_name["terminated"], gammas, by_name["discount"]).take(rows)
            by_name["terminated"][rows] = ends
            by_name["discount"][rows] = going_on * ~ends
    return ColumnBlock(signature, columns, block.is_plain, block.rows)


@functools.lru_cache(maxsize=64)
def transition_of(signature: Signature) -> Signature:
    """The signature that users see of a block that a service gives for `Hindsight`."""
    return Signature(signature.node.children[0], signature.fields[:-3])


def with_own_goals(block: ColumnBlock, view: Hindsight) -> ColumnBlock:
    """Finished transitions as a service gives rows for `Hindsight`. They have no episode, so none gets a new goal."""
    signature = _with_goal(block.signature, view.desired)
    blanks = [np.zeros((len(block), *field.shape), field.dtype) for field in signature.fields[-3:]]  # type: ignore[type-var]
    return ColumnBlock(signature, [*block.arrays, *blanks], block.is_plain, block.rows)


@functools.lru_cache(maxsize=64)
def _with_goal(signature: Signature, desired: str) -> Signature:
    goal = signature.fields[signature.names.index(desired)]
    return Signature.of_spec((signature.spec(), goal, FLAG, FLOAT))


def _check_result(name: str, result: Any, shape: tuple[int, ...]) -> np.ndarray:
    values = arrays.to_numpy(result, name)
    if values.shape not in (shape, (*shape, 1)) or values.dtype.kind not in "fiubV":
        raise InvalidInputError(
            f"Hindsight's {name} function must give numbers of shape {shape}, one for each row of its arguments, "
            f"but gave {values.dtype} of shape {values.shape}"
        )
    return values.reshape(shape)
