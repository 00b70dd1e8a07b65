"""Columns that have no role. They are left out, unless they seem to hold rewards, cameras or episodes' ends."""

import math
import re
from typing import Any

import numpy as np

from replay_core.datasets import columns
from replay_core.datasets.formats import images
from replay_core.datasets.steps import roles
from replay_core.datasets.steps.splitting import MarkedRows
from replay_core.datasets.steps.step_plan import StepPlan
from replay_core.errors import InvalidInputError

_LEAST_IMAGE_SIDE = 4
_LEAST_FLAT_IMAGE = 64  # values
_CAMERA_NAME = re.compile(r"(?<![a-z])(image|img|pixel|rgbd?|depth|frame|cam|camera)s?\d*(/bytes)?$", re.IGNORECASE)
# Patterns for a whole name, as lower-case words, by the role that the column may have. The first two are no roles.
_PREFIX = "((is|was|has|next|real|true|env|episode|traj|trajectory|game) ?)?"
_NAMES = {
    "counter": r"t|(time ?)?steps?|(step|frame) (id|idx|index|count|num|number)|elapsed steps",
    "stage": r"step type",
    "episode": r"(episode|eps?|traj|trajectory|demo|rollout|env|worker)( ?(id|idx|index|num|number|no)s?)?",
    "truncated": r"(time ?limit )?trunc(ated|ation)?s?|time ?outs?|timed out|time ?limit( reached)?",
    "not_done": r"not ?dones?|non ?terminals?|masks?|discounts?|cont|continues?|alive|valids?",
    "first": r"firsts?|resets?|new episode|(episode|traj|trajectory) (start|begin)s?",
    "terminated": r"terminals?|terminat(ed|ion)s?|dead|died|game ?over|absorbing",
    "done": r"dones?|last|finished|(episode|traj|trajectory) (ends?|ended|over)|end of episode|eoe",
}


def unused(plan: StepPlan) -> dict[str, Any]:
    """The columns without a role, by their paths."""
    used = columns.list_paths([paths for role, paths in plan.roles.items() if role != "ignore"])
    if plan.layout.root is not None:  # each column is there twice
        used.append(plan.layout.root)
    return _outside(columns.leaves_of(plan.part.data), used, plan)


def unexplained(plan: StepPlan) -> dict[str, Any]:
    """The unused columns that neither the user nor the layout has left out."""
    left_out = [*plan.layout.ignored, *plan.layout.optional, *columns.list_paths(plan.roles.get("ignore"))]
    for role in roles.END_ROLES:
        if plan.options.names_role(role) and role not in plan.roles:
            left_out += roles.any_spelt_like(plan.part.data, role)
    return _outside(unused(plan), left_out, plan)


def _outside(found: dict[str, Any], paths: list[str], plan: StepPlan) -> dict[str, Any]:
    paths = [path.removeprefix(f"{plan.layout.root}/") for path in paths]
    return {path: column for path, column in found.items() if not columns.lies_under(path, paths)}


def check(plan: StepPlan, path: str, column: Any) -> "FlagColumnCheck | None":
    """Refuse to leave out rewards or images, unless `fields` has chosen those. A possible flag gets a check."""
    is_single = columns.has_one_value_a_row(column)
    lacks_reward = "reward" not in plan.roles and not plan.options.names_role("reward")
    if lacks_reward and "reward" in path.lower() and is_single:
        raise InvalidInputError(
            f"column {path!r} would be left out, and all rewards be 0. Give fields={{'reward': {path!r}}}, or "
            "fields={'reward': None}"
        )
    is_recorded_aside = path.startswith(("info", "log", "next", "obs_next"))
    if not is_recorded_aside and not plan.options.names_role("obs") and _is_camera(path, column):
        raise InvalidInputError(
            f"column {path!r} holds images, which would be left out. Name all parts of the observation, as in "
            f"fields={{'obs': {{'state': {plan.roles['obs']!r:.100}, 'camera': {path!r}}}}}, or leave the column out "
            f"with fields={{'ignore': {path!r}}}"
        )
    role = _likely_role(path) if is_single else None
    if role is None or not columns.is_readable(column):
        return None
    if path == "discount" and plan.alignment == "rlds" and "terminated" in plan.roles:
        return None  # its zeros say the same, one row earlier
    has_terminals = plan.tells_terminals or "done" in plan.roles or plan.ends_are_terminal
    is_episode = plan.part.episode is True  # so only the kind of its end is open
    if is_episode and (role in ("counter", "stage", "episode", "first") or (has_terminals and role != "truncated")):
        return None
    if column.shape[0] == plan.rows:
        return FlagColumnCheck(path, role, has_terminals)
    if role in ("first", "done") and not is_episode:
        raise _refusal(path, "Give each episode as a batch with episodes=True")
    return None


def _is_camera(path: str, column: Any) -> bool:
    """Whether a column holds images: by its shape or, if it is named so, as floats, flattened or as image files."""
    shape = tuple(column.shape[1:])
    is_named = _CAMERA_NAME.search(path) is not None
    if sum(length >= _LEAST_IMAGE_SIDE for length in shape) >= 2:
        has_channels = len(shape) == 3 and (shape[0] in (1, 3) or shape[2] in (1, 3))
        return has_channels or is_named or str(column.dtype).endswith(("uint8", "uint16"))
    if is_named and math.prod(shape) >= _LEAST_FLAT_IMAGE:
        return True
    may_hold_files = getattr(column.dtype, "kind", "") in ("O", "S") and columns.is_readable(column)
    return may_hold_files and any(map(images.starts_like_an_image, columns.first_row(column)))


def _likely_role(path: str) -> str | None:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.rpartition("/")[2])
    words = " ".join(re.findall(r"[a-z]+", name.lower()))
    return next((role for role, pattern in _NAMES.items() if re.fullmatch(f"{_PREFIX}({pattern})", words)), None)


class FlagColumnCheck:
    """Checks one column that has no role. It passes if it tells nothing beyond the episodes that were found."""

    def __init__(self, path: str, role: str, has_terminals: bool) -> None:
        """`has_terminals` says that a column with a role tells the terminals."""
        self._path = path
        self._role = role
        self._explanations: set[str] | None = None  # the harmless things that all its values so far could be
        self._measures = False  # it is no flag
        self._may_hold_terminals = role == "terminated" or (role in ("done", "not_done") and not has_terminals)

    def watch(self, marked: MarkedRows) -> None:
        holding = self._explain(marked.rows["watched"][self._path].reshape(-1), marked)
        self._explanations = holding if self._explanations is None else holding & self._explanations
        self._may_hold_terminals &= not marked.terminated[: marked.count].any()

    def _explain(self, values: np.ndarray, marked: MarkedRows) -> set[str]:
        count = marked.count
        inside = np.flatnonzero(~marked.last[:count])
        if self._role == "episode":
            return {"an id"} if (values[inside + 1] == values[inside]).all() else set()
        if values.dtype.kind not in "biuf":
            return {"text"}
        if self._role in ("counter", "stage"):
            before, after = values[inside], values[inside + 1]
            if (after < before).any():
                return set()
            orders = {"rising": (after > before).all(), "constant": (after == before).all()}
            return {name for name, holds in orders.items() if holds or self._role == "stage"}
        if self._role == "not_done":
            is_set = values[:count] == 0
        else:
            is_set = values[:count] != 0
            self._measures |= bool((is_set & (values[:count] != 1)).any())
        flags = {"never set": np.zeros(count, bool), "truncated": marked.truncated}
        flags["flagged as truncated"] = marked.rows["truncated"]
        if self._role != "truncated":
            flags.update(terminated=marked.terminated, first=marked.first, last=marked.last)
            flags["flagged as last"] = marked.rows["last"]
        return {name for name, flag in flags.items() if np.array_equal(is_set, flag[:count])}

    def conclude(self) -> None:
        """Refuse the rows, unless the column is cleared."""
        if self._explanations is None or self._measures:
            return
        if self._explanations & {"never set", "first", "text"} if self._may_hold_terminals else self._explanations:
            return
        advice = f"Give it a role, as in fields={{{self._role!r}: {self._path!r}}}"
        if self._role in ("counter", "stage"):
            advice = "It falls back or repeats within one. Add a column of episode ids, or give max_episode_steps="
        raise _refusal(self._path, advice)


def _refusal(path: str, advice: str) -> InvalidInputError:
    return InvalidInputError(
        f"column {path!r} looks as if it marked episodes, and not as they would be read. {advice}, or leave it out "
        f"with fields={{'ignore': {path!r}}}"
    )
