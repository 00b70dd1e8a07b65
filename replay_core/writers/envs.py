"""Reading what environments say about themselves, without importing any of their libraries."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.limits import check_int
from replay_core.structure.signature import Field, Signature
from replay_core.writers.staging import Part

NEXT_STEP, SAME_STEP, DISABLED = MODES = ("next_step", "same_step", "disabled")


def _mode(value: Any) -> str:
    spelt = str(getattr(value, "value", value)).lower().replace("_", "").replace("-", "")
    for mode in MODES:
        if mode.replace("_", "") == spelt:
            return mode
    raise InvalidInputError(f"autoreset must be one of {MODES}, got {value!r}")


def _mode_of(env: Any) -> str | None:
    # The attribute comes first: `metadata` may be a dict that all envs of a class share.
    for each in (env, getattr(env, "unwrapped", None)):
        if getattr(each, "autoreset_mode", None) is not None:
            return _mode(each.autoreset_mode)
    metadata = getattr(env, "metadata", None)
    return _mode(metadata["autoreset_mode"]) if isinstance(metadata, Mapping) and "autoreset_mode" in metadata else None


def read_env(env: Any, num_envs: int | None, autoreset: Any) -> tuple[int | None, str]:
    """The number of envs, or None for a single unbatched one, and the autoreset mode."""
    count = None if num_envs is None else check_int("num_envs", num_envs, 1, 2**24)
    mode = None if autoreset is None else _mode(autoreset)
    if env is not None:
        own_count = getattr(env, "num_envs", None)
        own_mode = _mode_of(env) if own_count is not None else None
        for name, given, own in (("num_envs", count, own_count), ("autoreset", mode, own_mode or mode)):
            if given is not None and given != own:
                raise InvalidInputError(f"{name}={given!r} contradicts the env, which has {own!r}")
        count, mode = own_count, own_mode or mode or (DISABLED if own_count is None else None)
    if mode is None:
        raise InvalidInputError(
            f"the autoreset mode can't be guessed: pass a Gymnasium env as env=, or autoreset= one of {MODES}"
        )
    return count, mode


def as_in_space(action: Part, env: Any) -> Part:
    """The action with its space's dtypes, so that a policy's float64 or first integer does not set the table's."""
    fields = []
    for path, field in zip(action.signature.paths, action.signature.fields):
        space = getattr(env, "single_action_space", None) or getattr(env, "action_space", None)
        try:
            for key in path:
                space = space[key]  # type: ignore[index]
        except (KeyError, IndexError, TypeError):
            space = None
        dtype = getattr(space, "dtype", None)
        fits = isinstance(dtype, np.dtype) and field.dtype.kind in {"f": "fiu", "i": "iu", "u": "iu"}.get(
            dtype.kind, ""
        )
        fields.append(Field(field.shape, dtype) if fits else field)
    return Part("action", Signature(action.signature.node, fields))


def final_observations(obs: Part, final_obs: Any, lead: tuple[int, ...], ended: np.ndarray) -> list[np.ndarray]:
    """The columns of the final observations at the flat indexes `ended`.

    `final_obs` is dense, like the observations, or has an object for each env, which is None for those that run on.
    """
    is_sparse = isinstance(final_obs, np.ndarray) and final_obs.dtype == object and final_obs.shape == lead
    if len(lead) == 1 and isinstance(final_obs, list) and obs.signature.node.kind != "list":
        entries: Any = final_obs
    elif is_sparse and lead:
        entries = final_obs.reshape(-1)
    else:
        return [column[ended] for column in obs.columns(final_obs, lead)]
    if len(entries) != np.prod(lead):
        raise InvalidInputError(f"final_obs has {len(entries)} entries for {np.prod(lead)} envs")
    if missing := [index for index in ended.tolist() if entries[index] is None]:
        raise InvalidInputError(f"env {missing[0] % lead[-1]} has ended, but its entry in final_obs is None")
    return [np.concatenate(parts) for parts in zip(*(obs.columns(entries[index], ()) for index in ended.tolist()))]
