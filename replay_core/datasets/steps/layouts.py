"""The layouts of other libraries' datasets: how each is recognised, and what its columns mean."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from replay_core.datasets.columns import (
    children_of,
    first_row,
    has_one_value_a_row,
    is_readable,
    leaves_of,
    read_chunks,
)
from replay_core.datasets.formats import rllib
from replay_core.datasets.options import OpenOptions
from replay_core.datasets.source import DataPart
from replay_core.datasets.steps import roles, unpacking
from replay_core.spec.arrays import to_numpy

Unpack = Callable[[DataPart], Iterable[DataPart]]


class FirstPart(NamedTuple):
    """What a layout is recognised by."""

    data: Any  # the columns of the dataset's first part
    format: str
    options: OpenOptions


@dataclass(frozen=True)
class FileLayout:
    """How one library saves steps. In `marks` and `roles`, "a|b" is the first of these paths that the data has.

    Attributes:
        marks: The paths that the data must have. Without any, only a reader can name this layout.
        absent: Roles that no column may be spelt like.
        test: What else must hold.
        unpack: Turns one of the reader's parts into parts of plain columns.
        unpack_steps: The same, but only for reading steps, since the rows make sense as they are.
        root: The group that holds the steps. Paths may leave it out.
        roles: Paths, or functions from the data to a nest of paths. Other roles are found by their spellings, except
            that a layout which names one role about episodes' ends has named them all.
        alignment: One of `options.ALIGNMENTS`, or None if the layout does not settle it.
        episode: Whether each part is one whole episode; None if it probably is.
        ends_are_terminal: An episode that no column ends has terminated.
        needs_reward: If false, missing rewards are zeros, and the data then counts as demonstrations.
        has_last_action: Without rewards, the action in an episode's last row is one that was taken.
        keeps_action_axis: An integer action of shape (1,) is not a scalar that was saved as a column.
        ignored: Columns that look like episodes' ends, and add nothing.
        optional: Columns that a row holds only if `fields` names them.
    """

    name: str
    marks: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    test: Callable[[FirstPart], bool] | None = None
    unpack: Unpack | None = None
    unpack_steps: Unpack | None = None
    root: str | None = None
    roles: Mapping[str, Any] = field(default_factory=dict)
    alignment: str | None = "departure"
    episode: bool | None = False
    ends_are_terminal: bool = False
    needs_reward: bool = True
    has_last_action: bool = True
    keeps_action_axis: bool = True
    ignored: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()

    def matches(self, part: FirstPart) -> bool:
        data = part.data
        if not self.marks or not all(roles.first_present(data, mark) for mark in self.marks):
            return False
        if any(roles.spelt_like(data, role) for role in self.absent):
            return False
        return self.test is None or self.test(part)


def _starts_with_a_reset(part: FirstPart) -> bool:
    """Whether the first row has neither an action nor a reward."""
    columns = [part.data["action"], part.data["reward"]]
    rows = map(first_row, leaves_of(columns).values())
    return is_readable(columns) and all(row.size and row.dtype.kind in "biuf" and not np.any(row) for row in rows)


def _is_dreamer(part: FirstPart) -> bool:
    """Whether it is Dreamer's. With `observation` its names are those of RLDS, whose last row has no action."""
    if not _starts_with_a_reset(part):
        return False
    if "observation" not in part.data:
        return True
    action = part.data["action"]
    if part.format != "npz" or isinstance(action, Mapping) or action.dtype.kind != "f":
        return False
    return bool(np.any(action[action.shape[0] - 1 :]))


def _is_one_dm_env_episode(part: FirstPart) -> bool:
    discount = part.data["discount"]
    if part.format != "npz" or part.options.max_episode_steps is not None:
        return False
    if not has_one_value_a_row(discount) or not is_readable(discount):
        return False
    return _starts_with_a_reset(part) and bool(to_numpy(discount[:])[:-1].all())


def _is_ogbench(part: FirstPart) -> bool:
    """Whether it is OGBench's, whose names are D4RL's.

    Who has given all that such a file would need means its terminals as terminals.
    """
    names = set(children_of(part.data))
    if not names <= {"observations", "actions", "terminals", "next_observations", *_OGBENCH_STATE}:
        return False
    options = part.options
    has_ends = options.max_episode_steps is not None or options.episodes or "next_observations" in names
    return "qpos" in names or not (has_ends and options.names_role("reward"))


def _has_terminal_masks(part: FirstPart) -> bool:
    """Whether `masks` is 0 at the terminals. In others' files it says which rows are valid.

    Its zeros then lie among the ends or, in OGBench's own files, where the reward is 0 and not negative.
    """
    data = part.data
    names = [name for name in ("masks", "terminals", "rewards") if has_one_value_a_row(data.get(name))]
    if names[:2] != ["masks", "terminals"] or len({data[name].shape[0] for name in names}) > 1:
        return False
    if any(not is_readable(data[name]) or first_row(data[name]).dtype.kind not in "biuf" for name in names):
        return False
    has_zeros = False
    lies_at_ends = True
    follows_rewards = "rewards" in names
    for chunk in read_chunks([data[name] for name in names]):
        masks, ends, *rewards = (array.reshape(-1) for array in chunk)
        is_zero = masks == 0
        has_zeros |= is_zero.any()
        lies_at_ends &= ends[is_zero].all()
        follows_rewards = follows_rewards and np.array_equal(is_zero, rewards[0] == 0) and (rewards[0] <= 0).all()
    has_own_names = set(data) <= {"observations", "next_observations", "actions", *names, *_OGBENCH_STATE}
    has_own_types = all(first_row(data[name]).dtype == np.float32 for name in ("masks", "terminals"))
    is_own = follows_rewards and has_own_names and has_own_types
    return bool(is_own or (has_zeros and (lies_at_ends or follows_rewards)))


def _dreamer_observation(data: Any) -> Any:
    """The paths of the observation, each of whose keys Dreamer puts beside the step's own."""
    if found := roles.spelt_like(data, "obs"):
        return found[0]
    own = {"action", "reward", "discount", "is_first", "is_last", "is_terminal", "reset", "stepid", "logprob", "consec"}
    state = {"enc", "dyn", "dec", "deter", "stoch", "logit", "log"}  # of the agent
    return {key: key for key in children_of(data) if key not in own | state and not key.startswith("log_")}


def _torchrl_observation(data: Any) -> Any:
    """The paths of the observation: the usual key, or else what a step has both before and after."""
    if found := roles.spelt_like(data, "obs"):
        return found[0]
    own = {"done", "terminated", "truncated", "reward", "step_count", "is_init", "episode_reward"}
    after = children_of(data.get("next"))
    return {key: key for key in children_of(data) if key in after and key not in own}


def _robot_observation(data: Any) -> Any:
    """The columns named `observation.*` and every camera. Without such names, all that has no other meaning."""
    columns = {key: child for key, child in children_of(data).items() if not key.startswith(("next.", "next_"))}
    cameras = {key: key for key, child in columns.items() if len(getattr(child, "shape", ())) == 4}
    if dotted := roles.dotted_observation(data):
        return {**{key: key for key in cameras if not key.startswith("observation.")}, **dotted}
    if (found := roles.spelt_like(data, "obs")) and found[0].lower().startswith("obs") and cameras.keys() <= {found[0]}:
        return found[0]
    numbers = {key: child for key, child in columns.items() if has_one_value_a_row(child)}
    others = {key for role in ("reward", *roles.END_ROLES) for key in roles.any_spelt_like(numbers, role)}
    others.update(*(roles.spelt_like(data, role) for role in ("action", "extras")))
    observed = [key for key in columns if key not in others and not _OF_A_RECORDING.fullmatch(key)]
    return found[0] if found and observed == found else {key: key for key in observed}


def _base_action(data: Any) -> Any:
    """The paths of Mobile ALOHA's base velocities, which it keeps apart from the action of its arms."""
    return {key: key for key in children_of(data) if key.startswith("base_action")}


_OF_A_RECORDING = re.compile(r"timestamp|index|(frame|task|subtask)_index|task|success|(language_|actions?[._]).*")
_OGBENCH_STATE = ("qpos", "qvel", "button_states", "oracle_reps")
_ENDS = ("truncated", "done", "next_obs")
_DREAMER = {"obs": _dreamer_observation, "first": "is_first", "last": "is_last", "terminated": "is_terminal"}
_RLDS = {"first": "is_first", "last": "is_last", "terminated": "is_terminal"}
_TORCHRL_END = "next/done|next/terminated|next.done|next.terminated"
_TORCHRL = {
    "obs": _torchrl_observation,
    "reward": "next/reward|next.reward",
    "terminated": "next/terminated|next.terminated",
    "truncated": "next/truncated|next.truncated",
    "done": "next/done|next.done",
    "episode": "collector/traj_ids|collector.traj_ids|episode|episode_index|episode_id",
}

PLAIN = FileLayout("plain columns", alignment=None, keeps_action_axis=False)

# The first that matches is taken.
LAYOUTS = (
    FileLayout("Minari", optional=("infos",)),
    FileLayout(
        "LeRobot",
        roles={
            "obs": _robot_observation,
            "reward": "next.reward|reward",
            "done": "next.done|done",
            "truncated": "next.truncated|truncated",
        },
        ends_are_terminal=True,
        needs_reward=False,
        ignored=("episode_index", "frame_index", "next.success"),
    ),
    FileLayout("Diffusion Policy", roles={"obs": _robot_observation}, needs_reward=False),
    FileLayout("ALOHA", roles={"obs": "observations", "extras": _base_action}, needs_reward=False),
    FileLayout(
        "d3rlpy",
        marks=("columns", "actions_0", "rewards_0"),
        unpack=unpacking.d3rlpy,
        keeps_action_axis=False,
    ),
    FileLayout(
        "Tianshou",
        marks=("_meta", "last_index"),
        unpack=unpacking.tianshou,
        ignored=("info", "policy"),
    ),
    FileLayout(
        "imitation",
        marks=("obs", "acts", "terminal"),
        test=lambda part: unpacking.has_a_row_for_each_episode(part.data),
        unpack=unpacking.imitation,
        needs_reward=False,
    ),
    FileLayout(
        "imitation, before 0.4",
        marks=("obs", "acts", "terminal", "indices"),
        unpack=unpacking.imitation_npz,
        needs_reward=False,
    ),
    FileLayout(
        "Stable Baselines expert",
        marks=("obs", "actions", "episode_starts", "episode_returns"),
        keeps_action_axis=False,
        optional=("episode_returns",),
    ),
    FileLayout(
        "RLlib episodes",
        marks=("item",),
        test=lambda part: rllib.holds_episodes(part.data["item"]),
        unpack=rllib.unpack_episodes,
    ),
    FileLayout(
        "RLlib columns",
        marks=("obs", "actions", "new_obs"),
        test=lambda part: "eps_id" in part.data or rllib.is_packed(part.data["obs"]),
        unpack=rllib.unpack_columns,
    ),
    FileLayout(
        "Isaac Lab",
        marks=("initial_state",),
        test=lambda part: "actions" in part.data or len(part.data) == 1,
        unpack=unpacking.isaac_lab,
        needs_reward=False,
    ),
    FileLayout(
        "ManiSkill",
        marks=("env_states", "actions", "terminated", "truncated"),
        roles={"obs": "obs|env_states"},
        needs_reward=False,
    ),
    FileLayout(
        "TorchRL",
        marks=("action|actions", "next/done|next/terminated|next.terminated|next.observation", _TORCHRL_END),
        unpack_steps=unpacking.env_by_env,
        roles=_TORCHRL,
        ignored=("done", "terminated", "truncated", "is_init", "step_count", "next/step_count"),
    ),
    FileLayout(
        "RLDS",
        marks=("steps/observation", "steps/action"),
        root="steps",
        roles=_RLDS,
        alignment="rlds",
        episode=True,
        needs_reward=False,
    ),
    FileLayout(
        "DreamerV3",
        marks=("stepid", "is_first", "is_last", "action", "reward"),
        roles=_DREAMER,
        alignment="mixed",
        ignored=("reset", "stepid", "consec"),
    ),
    FileLayout(
        "Dreamer",
        marks=("is_first", "action", "reward", "is_terminal|discount"),
        absent=_ENDS,
        test=_is_dreamer,
        roles={**_DREAMER, "not_done": "discount"},
        alignment="arrival",
    ),
    FileLayout(
        "RLDS steps",
        marks=("observation", "action", "is_first", "is_last"),
        absent=_ENDS,
        roles=_RLDS,
        alignment="rlds",
        needs_reward=False,
    ),
    FileLayout(
        "DrQ-v2",
        marks=("observation|image", "action", "reward", "discount"),
        absent=("terminated", *_ENDS),
        test=_is_one_dm_env_episode,
        roles={"obs": _dreamer_observation, "not_done": "discount"},
        alignment="arrival",
        episode=None,
    ),
    FileLayout(
        "OGBench, compact",
        marks=("observations", "actions", "terminals", "valids"),
        unpack_steps=unpacking.mark_invalid_rows,
        roles={"last": "is_last", "not_done": "masks"},
        needs_reward=False,
        has_last_action=False,
        ignored=("terminals", "valids"),
        optional=("is_last",),
    ),
    FileLayout(
        "OGBench, with masks",
        marks=("terminals", "masks"),
        absent=("truncated", "done"),
        test=_has_terminal_masks,
        roles={"last": "terminals", "not_done": "masks"},
        keeps_action_axis=False,
    ),
    FileLayout(
        "OGBench",
        marks=("observations", "actions", "terminals"),
        test=_is_ogbench,
        roles={"truncated": "terminals"},
        needs_reward=False,
        has_last_action=False,
    ),
    FileLayout("robomimic", marks=("actions", "states", "dones", "obs"), alignment=None, keeps_action_axis=False),
    FileLayout(
        "D4RL",
        marks=("observations", "actions", "rewards", "terminals"),
        alignment=None,
        keeps_action_axis=False,
    ),
)


def recognise(part: DataPart, format: str, options: OpenOptions) -> FileLayout:
    if part.layout is not None:
        return next(layout for layout in LAYOUTS if layout.name == part.layout)
    if format == "export" or not isinstance(part.data, Mapping):
        return PLAIN
    first = FirstPart(part.data, format, options)
    return next((layout for layout in LAYOUTS if layout.matches(first)), PLAIN)
