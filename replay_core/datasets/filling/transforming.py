"""The `transform` of a load."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replay_core.datasets.columns import leaves_of, map_leaves, row_shapes
from replay_core.datasets.steps.chaining import differing_rows, find_jumps
from replay_core.datasets.steps.splitting import StepBatch
from replay_core.errors import InvalidInputError
from replay_core.spec.arrays import to_numpy

Transform = Callable[[Any], Any] | None
_STEP_FIELDS = {"obs", "action", "reward", "terminated", "truncated", "next_obs"}
_ROUNDING = 1e-3  # of the largest value; a matrix product may round a row by its place in the batch


def transform_rows(data: Any, transform: Transform, copy: bool) -> Any:
    """The transformed batch. `copy` keeps a transform that works in place from changing the caller's arrays."""
    if transform is None:
        return data
    result = transform(map_leaves(lambda array: array.copy() if copy or not array.flags.writeable else array, data))
    if result is None:
        raise InvalidInputError("transform returned None: it must return the batch")
    return map_leaves(to_numpy, result)


def transform_steps(steps: StepBatch, transform: Transform) -> StepBatch:
    """The transformed steps. Each observation is stored once, so a change to `obs` alone goes to `next_obs` too."""
    if transform is None:
        return steps
    shown = {key: each for key, each in steps.items() if key not in ("first", "discount")}
    result, touches_only_obs = _call(transform, shown)
    ends = steps["terminated"] | steps["truncated"]
    flags = [result[name] for name in ("terminated", "truncated")]
    if any(np.shape(flag) != ends.shape for flag in flags) or not np.array_equal(np.logical_or(*flags), ends):
        raise InvalidInputError("with item=, transform must keep the rows, and where each episode ends")
    if touches_only_obs:
        result["next_obs"] = _call(transform, {**shown, "obs": steps["next_obs"]})[0]["obs"]
    is_noisy = find_jumps(steps, ~ends[:-1])  # in the file already, so the transform is not at fault
    _check_chain(result["obs"], result["next_obs"], ends | np.append(is_noisy, False))
    result["first"] = steps["first"]
    if "discount" in steps:  # who takes a terminal away wants that step to bootstrap
        result["discount"] = np.where(steps["terminated"] > result["terminated"], np.float32(1), steps["discount"])
    return result


def _call(transform: Callable[[Any], Any], steps: StepBatch) -> tuple[StepBatch, bool]:
    """The result, and whether the transform has worked on `obs` but not on `next_obs`."""
    copies = map_leaves(np.copy, steps)
    given = {key: list(leaves_of(copies[key]).values()) for key in ("obs", "next_obs")}
    result = transform_rows(copies, transform, copy=False)
    if not isinstance(result, Mapping) or result.keys() - {"extras"} != _STEP_FIELDS:
        raise InvalidInputError(f"with item=, transform must return a dict of {sorted(_STEP_FIELDS)}, and any extras")
    is_new = {key: list(map(id, leaves_of(result[key]).values())) != list(map(id, given[key])) for key in given}
    touches_obs = (is_new["obs"] and not is_new["next_obs"]) or not _are_equal(steps["obs"], result["obs"])
    return dict(result), touches_obs and _are_equal(steps["next_obs"], result["next_obs"])


def _are_equal(one: Any, other: Any) -> bool:
    ones, others = leaves_of(one), leaves_of(other)
    return ones.keys() == others.keys() and all(
        (array.shape, array.dtype) == (others[name].shape, others[name].dtype)
        and not differing_rows(array, others[name], np.ones(len(array), bool)).any()
        for name, array in ones.items()
    )


def _check_chain(obs: Any, next_obs: Any, ends: np.ndarray) -> None:
    following = leaves_of(next_obs)
    is_chain = row_shapes(obs) == row_shapes(next_obs) and all(
        len(array) == len(following[name]) == len(ends) and _nearly_follows(array[1:], following[name][:-1], ~ends[:-1])
        for name, array in leaves_of(obs).items()
    )
    if not is_chain:
        raise InvalidInputError(
            "with item=, each observation is stored once, so transform must treat obs and next_obs alike, and each row "
            "by itself. After this one, a step's next_obs is not the next step's obs"
        )


def _nearly_follows(starts: np.ndarray, ends: np.ndarray, among: np.ndarray) -> bool:
    differs = differing_rows(starts, ends, among)
    if not differs.any() or starts.dtype.kind != "f":
        return not differs.any()
    tolerance = _ROUNDING * np.abs(starts[differs]).max()
    return bool(np.abs(starts[differs] - ends[differs]).max() <= tolerance)
