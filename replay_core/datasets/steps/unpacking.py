"""Layouts that are not plain columns. Each function turns a part, as its file has it, into parts that are."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from replay_core.datasets import columns
from replay_core.datasets.columns import count_rows, leaves_of, list_paths, map_leaves, rows_of
from replay_core.datasets.formats.arrow import ArrowColumn
from replay_core.datasets.source import DataPart
from replay_core.datasets.steps import roles
from replay_core.errors import InvalidInputError
from replay_core.spec.arrays import to_numpy


def unfold(part: DataPart, fields: Any, declared: Mapping[str, Any]) -> DataPart:
    """The part with columns of one length, and with one such as `next_observations`. Other parts stay as they are.

    Each step gets the observation that it starts at. Of other long columns, such as infos, it gets the row that it
    leads to: their first row is the reset's.
    """
    data = part.data
    if not isinstance(data, Mapping):
        return part
    action_rows = _lengths(data, list_paths(roles.likely_paths(data, "action", fields, declared)))
    if len(action_rows) != 1:
        return part
    steps = action_rows.pop()
    chosen = list_paths(roles.likely_paths(data, "obs", fields, declared))
    usual = list_paths(roles.likely_paths(data, "obs", None, declared))
    observed = chosen + usual
    is_long = steps + 1 in _lengths(data, observed)
    if not is_long and not (part.episode and observed):
        return part

    def cut(name: str, column: Any) -> Any:
        if tuple(column.shape[:1]) != (steps + 1,):
            return column
        return rows_of(column, 0 if columns.lies_under(name, observed) else 1, steps)

    unfolded = columns.map_named(cut, data)
    for key, child in columns.children_of(data).items():
        is_observed = any(columns.lies_under(path, [key]) for path in observed)
        successors = _following(child, steps) if is_observed else None
        if successors is not None and f"next_{key}" not in data:
            unfolded[f"next_{key}"] = successors
    return part._replace(data=unfolded, episode=part.episode or None)


def _lengths(data: Any, paths: list[str]) -> set[int]:
    found = [column for path in paths for column in leaves_of(columns.look_up(data, path)).values()]
    return {int(column.shape[0]) for column in found if len(column.shape)}


def _following(nest: Any, steps: int) -> Any:
    """The long columns of a nest from their second row on, or None if it has none."""
    is_long = [tuple(column.shape[:1]) == (steps + 1,) for column in leaves_of(nest).values()]
    if is_long and all(is_long):
        return rows_of(nest, 1, steps)
    children = {key: _following(child, steps) for key, child in columns.children_of(nest).items()}
    return {key: child for key, child in children.items() if child is not None} or None


def episode_part(data: dict[str, Any], steps: int, terminated: Any, label: str) -> DataPart:
    """An episode for which the file says only once whether it terminated."""
    flags = np.zeros(steps, bool)
    flags[-1:] = bool(terminated)
    return DataPart({**data, "terminated": flags}, label, episode=True)


def d3rlpy(part: DataPart) -> Iterator[DataPart]:
    """The episodes, from arrays such as `actions_7`, and `observations_7_0` for a member of a tuple."""
    names = [name.decode() if isinstance(name, bytes) else name for name in part.data["columns"][:]]
    for index in range(int(part.settings["num_episodes"])):
        data = {name: _d3rlpy_column(part.data, f"{name}_{index}") for name in names if name != "terminated"}
        yield episode_part(data, count_rows(data), part.settings[f"terminated_{index}"], f"episode {index}")


def _d3rlpy_column(arrays: dict[str, Any], name: str) -> Any:
    if f"{name}_0" not in arrays:
        return arrays[name]
    members = (f"{name}_{index}" for index in itertools.count())
    return [arrays[member] for member in itertools.takewhile(arrays.__contains__, members)]


def tianshou(part: DataPart) -> Iterator[DataPart]:
    """The slots in use, oldest first. Each env has a ring, and all lie in the same arrays."""
    slots = _without_pickles(part.data["_meta"], keep=("obs", "act", "obs_next"))
    newest = part.data["last_index"][:].tolist()
    if "_lengths" in part.data:
        rings = list(zip(part.data["_offset"][:].tolist(), part.data["_lengths"][:].tolist()))
    else:
        rings = [(0, int(part.settings["_size"]))]
    for env, ((start, size), last) in enumerate(zip(rings, newest)):
        if size:
            newer = last + 1 - start
            yield DataPart(rows_of(slots, last + 1, size - newer), f"env {env}", continues=False)
            yield DataPart(rows_of(slots, start, newer), f"env {env}")


def _without_pickles(group: dict[str, Any], keep: tuple[str, ...] = ()) -> dict[str, Any]:
    kept = {}
    for name, member in group.items():
        if isinstance(member, dict) and name not in keep:
            member = _without_pickles(member)
        if name in keep or (member != {} and columns.is_readable(member)):
            kept[name] = member
    return kept


def has_a_row_for_each_episode(data: Any) -> bool:
    """Whether the first row has one observation more than actions."""
    if not all(isinstance(data[name], ArrowColumn) and data[name].shape[0] for name in ("obs", "acts")):
        return False
    obs, actions = (np.shape(columns.first_row(data[name])[0])[:1] for name in ("obs", "acts"))
    return bool(obs and actions) and obs[0] == actions[0] + 1 and "next_obs" not in data


def imitation(part: DataPart) -> Iterator[DataPart]:
    """The episodes of a Hugging Face dataset with a row for each. Its `infos` are pickles, and stay unread."""
    for index, terminated in enumerate(part.data["terminal"][:]):
        data = {name: part.data[name][index : index + 1][0] for name in ("obs", "acts", "rews") if name in part.data}
        yield episode_part(data, len(data["acts"]), terminated, f"episode {index}")


def imitation_npz(part: DataPart) -> Iterator[DataPart]:
    """The episodes, which lie joined, each with its final observation. `indices` splits the actions."""
    arrays = part.data
    edges = [0, *to_numpy(arrays["indices"][:]).astype(int).tolist(), arrays["acts"].shape[0]]
    if arrays["obs"].shape[0] != edges[-1] + len(edges) - 1 or edges != sorted(edges):
        raise InvalidInputError(f"indices does not split {arrays['obs'].shape[0]} observations and {edges[-1]} actions")
    terminals = to_numpy(arrays["terminal"][:])
    for index, (start, stop) in enumerate(itertools.pairwise(edges)):
        data = {name: rows_of(arrays[name], start, stop - start) for name in ("acts", "rews") if name in arrays}
        data["obs"] = rows_of(arrays["obs"], start + index, stop - start + 1)
        yield episode_part(data, stop - start, terminals[index], f"episode {index}")


def isaac_lab(part: DataPart) -> Iterator[DataPart]:
    """A demo, whose `states` follow each step and so start with `initial_state`. A success ends it."""
    data = dict(part.data)
    initial = data.pop("initial_state")
    if not data:  # the env was reset twice
        return
    if "states" in data and leaves_of(data["states"]).keys() == leaves_of(initial).keys():
        data["states"] = map_leaves(lambda first, rest: np.concatenate([first[:1], rest[:]]), initial, data["states"])
    if "dones" in data or "terminated" in data:
        yield DataPart(data, episode=True)
    else:
        yield episode_part(data, count_rows(data["actions"]), part.settings.get("success", False), "")


def env_by_env(part: DataPart) -> Iterator[DataPart]:
    """Each env's steps. TorchRL's batch axes end with time, and its flags have one more axis, of length 1."""
    flags = [
        columns.look_up(part.data, path) for path in ("next/done", "next/terminated", "next.done", "next.terminated")
    ]
    envs = next(tuple(flag.shape[:-2]) for flag in flags if flag is not None)
    if not envs:
        yield DataPart(part.data, episode=part.episode, continues=part.continues)
        return
    for env in np.ndindex(*envs):
        data = map_leaves(lambda column, env=env: to_numpy(column[env[0] : env[0] + 1])[(0, *env[1:])], part.data)
        yield DataPart(data, f"env {', '.join(map(str, env))}", continues=False)


def mark_invalid_rows(part: DataPart) -> Iterator[DataPart]:
    """The part with `is_last`, since OGBench's `valids` is 0 in the row of an episode's final observation."""
    is_last = columns.converted(part.data["valids"], np.logical_not)
    yield DataPart({**part.data, "is_last": is_last}, continues=part.continues)
