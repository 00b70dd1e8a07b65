"""Reading what environments say about themselves, without importing any of their libraries."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.limits import check_int
from replay_core.writers.env.parts import StepPart, scalars
from replay_core.writers.env.spaces import has_batch_axis, layers_of, space_of

NEXT_STEP = "next_step"
SAME_STEP = "same_step"
DISABLED = "disabled"
MODES = (NEXT_STEP, SAME_STEP, DISABLED)
_FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")
FINAL_OBS_KEYS = frozenset(_FINAL_OBS_KEYS)
# Batched envs whose mode is fixed, but which do not all state it: by the module of a base class.
_MODES_BY_MODULE = {"isaaclab.envs.": SAME_STEP, "mani_skill.envs.": DISABLED}
_INT = np.dtype(np.int64)


def _mode(value: Any) -> str:
    spelt = str(getattr(value, "value", value)).lower().replace("_", "").replace("-", "")
    for mode in MODES:
        if mode.replace("_", "") == spelt:
            return mode
    raise InvalidInputError(f"autoreset must be one of {MODES}, got {value!r}")


def _own_mode(env: Any) -> str | None:
    if hasattr(env, "step_wait") and hasattr(env, "env_is_wrapped"):  # Stable-Baselines3
        return SAME_STEP
    for each in (env, getattr(env, "unwrapped", None)):
        if (mode := getattr(each, "autoreset_mode", None)) is not None:
            return _mode(mode)
    return None


def _own_count(env: Any, given: int | None) -> int | None:
    """The env's `num_envs`, which may lie behind wrappers for single envs, as `gym.make` adds them."""
    if (count := getattr(env, "num_envs", None)) is not None:
        return int(count)
    for layer in layers_of(env)[1:]:
        if (count := getattr(layer, "num_envs", None)) is not None:
            return int(count) if count == given or _shows_batch(env, layer) else None
    return None


def _shows_batch(env: Any, inner: Any) -> bool:
    """Whether observations have an axis for the envs of `inner`. A wrapper may have removed it."""
    space = getattr(env, "observation_space", None)
    if hasattr(inner, "single_observation_space"):
        return space is not inner.single_observation_space and has_batch_axis(space, inner.num_envs)
    is_plain = inner.num_envs == 1 and _mode_in_metadata(env) is None  # a first axis of 1 says nothing
    return not is_plain and has_batch_axis(space, inner.num_envs)


def _mode_in_metadata(env: Any) -> str | None:
    metadata = getattr(env, "metadata", None)
    bases = type(layers_of(env)[-1]).__mro__
    if any(base.__module__ == "gymnasium.core" and vars(base).get("metadata") is metadata for base in bases):
        return None  # all envs without their own share this dict, and a vector env of any of them writes its mode there
    return _mode(metadata["autoreset_mode"]) if isinstance(metadata, Mapping) and "autoreset_mode" in metadata else None


def _likely_mode(env: Any, is_batched: bool) -> str | None:
    """The autoreset mode of an env that does not state its own."""
    if "Autoreset" in _layer_names(env):
        return NEXT_STEP
    if not is_batched:
        return DISABLED
    if mode := _mode_in_metadata(env):  # this comes late, since it may be a dict that all envs of a class share
        return mode
    bases = [kind.__module__ for kind in type(layers_of(env)[-1]).__mro__]
    return next((mode for start, mode in _MODES_BY_MODULE.items() for base in bases if base.startswith(start)), None)


def read_env(env: Any, num_envs: int | None, autoreset: Any) -> tuple[int | None, str]:
    """The number of envs, or None for a single unbatched one, and the autoreset mode."""
    count = None if num_envs is None else check_int("num_envs", num_envs, 1, 2**24)
    mode = None if autoreset is None else _mode(autoreset)
    if env is not None:
        own_count = _own_count(env, count)
        own_mode = None if own_count is None else _own_mode(env)
        for name, given, own in (("num_envs", count, own_count), ("autoreset", mode, own_mode or mode)):
            if given is not None and given != own:
                raise InvalidInputError(f"{name}={given!r} contradicts the env, which has {own!r}")
        count = own_count
        mode = own_mode or mode or _likely_mode(env, is_batched=count is not None)
    if mode is None:
        raise InvalidInputError(
            f"the autoreset mode can't be guessed: pass a Gymnasium env as env=, or autoreset= one of {MODES}"
        )
    return count, mode


def tells_mode(env: Any, autoreset: Any) -> bool:
    """Whether the mode that `read_env` gives is the env's own word, and not just the caller's."""
    return env is not None and (autoreset is None or _own_mode(env) is not None)


def _layer_names(env: Any) -> list[str]:
    return [type(layer).__name__ for layer in layers_of(env)]


def is_ale(env: Any) -> bool:
    return "AtariVectorEnv" in _layer_names(env)


def shows_play(ale: Any, stacks: np.ndarray) -> bool:
    """Whether one of ALE's own stacks is surely not a game's first, in which only the newest frame is filled in."""
    own = ale.unwrapped.single_observation_space
    return stacks.dtype == own.dtype and stacks.shape[1:] == own.shape and bool(stacks[:, :-1].any())


def as_in_space(part: StepPart, env: Any) -> StepPart:
    """The part with its space's dtypes, so that a policy's float64 or a first whole number does not set the table's.

    An observation changes only from int32 or int64 to floats. The user may have converted it on purpose, as to uint8.
    """
    dtypes = {}
    whole = space_of(env, part.name)
    for name, path, field in zip(part.names, part.signature.paths, part.signature.fields):
        try:
            dtype = getattr(functools.reduce(operator.getitem, path, whole), "dtype", None)
        except (KeyError, IndexError, TypeError):
            continue
        if not isinstance(dtype, np.dtype):
            continue
        if part.name == "action":
            is_changed = field.dtype.kind in {"f": "fiu", "i": "iu", "u": "iu"}.get(dtype.kind, "")
        else:
            is_changed = field.dtype in (np.int32, np.int64) and dtype.kind == "f"
        if is_changed:
            dtypes[name] = dtype
    return part.with_dtypes(dtypes)


def final_obs_in(info: Any) -> Any:
    """The final observations in a vector env's dict, or in a list with a dict for each env. None if it has none."""
    if isinstance(info, Mapping):
        return next((info[key] for key in _FINAL_OBS_KEYS if key in info), None)
    if isinstance(info, (list, tuple)):
        return np.fromiter(map(final_obs_in, info), object, len(info))
    return None


def has_final_obs(info: Any) -> bool:
    if isinstance(info, (list, tuple)):
        return any(map(has_final_obs, info))
    return final_obs_in(info) is not None


def with_final_obs(
    obs: StepPart, observed: list[np.ndarray], batch_shape: tuple[int, ...], ended: np.ndarray, final_obs: Any
) -> list[np.ndarray]:
    """The observations' columns, with the last of an episode in place of the next one's first at the rows `ended`.

    `final_obs` is dense, like the observations, or has an object for each env, which is None for those that run on.
    """
    if final_obs is None:
        raise InvalidInputError(
            "an episode ended in same-step mode, where obs is already the next episode's, and there is no final "
            "observation: pass the env's info, or final_obs=. If the env has none and next_obs at an end does not "
            "matter, say so with final_obs=obs"
        )
    has_objects = isinstance(final_obs, np.ndarray) and final_obs.dtype == object and final_obs.shape == batch_shape
    is_list = len(batch_shape) == 1 and isinstance(final_obs, list) and obs.signature.node.kind != "list"
    if is_list or (batch_shape and has_objects):
        entries = final_obs if is_list else final_obs.reshape(-1)
        if len(entries) != math.prod(batch_shape):
            raise InvalidInputError(f"final_obs has {len(entries)} entries for {math.prod(batch_shape)} envs")
        if missing := [row for row in ended.tolist() if entries[row] is None]:
            raise InvalidInputError(f"env {missing[0] % batch_shape[-1]} has ended, but has no final observation")
        finals = [np.concatenate(each) for each in zip(*(obs.columns(entries[row], ()) for row in ended.tolist()))]
    else:
        finals = [column[ended] for column in obs.columns(final_obs, batch_shape)]
    columns = [column.copy() for column in observed]
    for column, final in zip(columns, finals):
        column[ended] = final
    return columns


class GameCounters(NamedTuple):
    """ALE's frame counters, which tell whether it has reset a game. Its flags don't: a lost life may set them too."""

    # For each env; -1 where it is not known.
    began: np.ndarray  # the frame at which its game began
    frames: np.ndarray  # how far that game has come

    def all_go_on(self, info: Mapping[str, Any]) -> bool:
        """Whether every env has a row, and surely goes on with its game. That is the usual case, and cheap to tell."""
        total = info["frame_number"]
        own = info["episode_frame_number"]
        if type(own) is not np.ndarray or own.shape != self.frames.shape or type(total) is not np.ndarray:
            return False
        return (total - own).tolist() == self.began.tolist() and not np.count_nonzero(own < self.frames)

    @staticmethod
    def read(info: Mapping[str, Any], batch_shape: tuple[int, ...]) -> np.ndarray:
        """The counters of each row: `began`, and then `frames`."""
        total, own = (scalars(key, info[key], batch_shape, _INT) for key in ("frame_number", "episode_frame_number"))
        return np.array([total - own, own])

    def compare(self, envs: np.ndarray, counters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows that surely go on with their env's game, and those that surely are of a new one."""
        before = np.concatenate([np.array(self)[:, envs], counters[:, : -len(envs)]], axis=1)
        known = before[1] >= 0
        same = (counters[0] == before[0]) & (counters[1] >= before[1])
        return known & same, known & ~same

    def after(self, envs: np.ndarray, counters: np.ndarray | None) -> "GameCounters":
        """A copy with the last counters of these envs or, without any, with theirs unknown."""
        last = np.array(self, np.int64)
        last[:, envs] = -1 if counters is None else counters[:, -len(envs) :]
        return GameCounters(*last)
