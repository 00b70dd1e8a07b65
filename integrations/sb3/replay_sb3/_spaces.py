"""Values as a Gymnasium space declares them. A table holds them so, whatever shape Stable-Baselines3 trains on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

import replay_core as rc

_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)


def take(obs: Any, index: Any) -> Any:
    """Index an observation, or each entry of a dict observation."""
    return {key: each[index] for key, each in obs.items()} if isinstance(obs, dict) else obs[index]


def as_rows(array: Any, space: Any, dtype: Any = None) -> Any:
    """Values of a space, with one leading axis."""
    if isinstance(array, dict):
        return {key: as_rows(array[key], each) for key, each in space.spaces.items()}
    rows = np.asarray(array, space.dtype if dtype is None else dtype)
    shape = space.shape
    return rows if rows.ndim and rows.shape[1:] == shape else rows.reshape(-1, *shape)


def as_trained(array: Any, space: Any) -> Any:
    """Rows in the shape that Stable-Baselines3 trains on, which gives a discrete observation an axis of its own."""
    if isinstance(array, dict):
        return {key: as_trained(array[key], each) for key, each in space.spaces.items()}
    array = np.asarray(array, space.dtype)
    shape = space.shape or (1,)
    return array if array.shape[1:] == shape else array.reshape(len(array), *shape)


def action_dtype(space: Any) -> Any:
    return _FLOAT32 if space.dtype == _FLOAT64 else space.dtype


def stack_depths(space: Any, frame_stack: int | Mapping[str, int] | None) -> dict[str, int]:
    """By path in a step, the frames in each field that is a stack. A wrong count costs memory, and nothing else."""
    if isinstance(frame_stack, Mapping):
        return {f"obs/{key}": depth for key, depth in frame_stack.items()}
    if isinstance(space, spaces.Dict):
        fields = {f"obs/{key}": each for key, each in space.spaces.items()}
        depths = {path: _depth_of_image(each, frame_stack) for path, each in fields.items()}
    else:
        depths = {"obs": frame_stack or _depth_of_image(space, None)}
    return {path: depth for path, depth in depths.items() if depth > 1}


def _depth_of_image(space: Any, frames: int | None) -> int:
    return rc.stack_depth(space.shape, frames) if space.dtype == np.uint8 else 1


def from_dataset(observation_space: Any, action_space: Any, steps: dict[str, Any]) -> dict[str, Any]:
    """Steps as an env gave them, in the form in which the algorithm would have added them."""
    actions = np.asarray(steps["action"]).reshape(-1, *action_space.shape)
    if isinstance(action_space, spaces.Box):  # the policies act in [-1, 1]
        actions = 2 * (actions - action_space.low) / (action_space.high - action_space.low) - 1
    return {
        "obs": _from_env(steps["obs"], observation_space),
        "next_obs": _from_env(steps["next_obs"], observation_space),
        "action": actions.astype(action_dtype(action_space)),
        **{name: steps[name] for name in ("reward", "terminated", "truncated")},
    }


def _from_env(array: Any, space: Any) -> Any:
    if isinstance(array, dict):
        return {key: _from_env(array[key], each) for key, each in space.spaces.items()}
    if array.shape[1:] != space.shape and array.ndim == 4:  # as `VecTransposeImage` does
        array = np.moveaxis(array, -1, 1)
    return np.asarray(array, space.dtype).reshape(len(array), *space.shape)
