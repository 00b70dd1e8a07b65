"""Which column plays which part in a step. A role's columns are given as a path, or as a nest of paths."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from replay_core.datasets import columns
from replay_core.datasets.columns import children_of, list_paths, look_up
from replay_core.errors import InvalidInputError

# In lower case, with neither separators nor a plural s. Two columns with these spellings for one role are refused.
_SPELLINGS = {
    "obs": ("ob", "observation"),
    "action": ("action", "act"),
    "reward": ("reward", "rew"),
    "terminated": ("terminated", "terminal", "termination"),
    "truncated": ("truncated", "timeout", "truncation"),
    "done": ("done",),
    "next_obs": ("nextob", "nextobservation", "obsnext", "newob", "obs2"),
    "episode": ("episode", "episodeid", "episodeindex"),
    "extras": ("extra",),
}
_STATES = {"obs": ("state",), "next_obs": ("nextstate",)}  # beside observations, these are the simulator's
# These count only if the role has no column yet, and if the column has one value for each step.
_OTHER_SPELLINGS = {
    "reward": ("nextreward",),
    "terminated": ("isterminal", "isterminated", "nextterminated"),
    "truncated": ("istruncated", "timelimittruncated", "nexttruncated"),
    "done": ("isdone", "nextdone"),
    "not_done": ("notdone", "nonterminal", "notterminal", "mask", "discount", "cont", "continue"),
    "first": ("isfirst", "episodestart", "isinit"),
    "last": ("islast", "episodeend", "episodeterminal", "donesfloat"),
    "episode": ("epsid", "episodeidx", "trajid", "trajectoryid", "trajindex"),
}
END_ROLES = ("terminated", "truncated", "done", "not_done", "first", "last", "episode")
STORED_ROLES = ("obs", "action", "extras")  # whose columns are stored in their own shapes and dtypes
ROLES = ("obs", "action", "reward", "next_obs", *END_ROLES, "extras", "ignore")


@functools.lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.lower()).removesuffix("s")


def _spelt(data: Any, spellings: tuple[str, ...]) -> list[str]:
    return [key for key in children_of(data) if _plain(key) in spellings]


def spelt_like(data: Any, role: str) -> list[str]:
    """The top-level names that are usual for a role."""
    found = _spelt(data, _SPELLINGS.get(role, ()))
    if role in _STATES and not found and not _spelt(data, _SPELLINGS["obs"]):
        return _spelt(data, _STATES[role])
    return found


def any_spelt_like(data: Any, role: str) -> list[str]:
    """The names that a role may have, rare ones too, and for `terminated` also those of its opposite."""
    spellings = _SPELLINGS.get(role, ()) + _OTHER_SPELLINGS.get(role, ())
    if role == "terminated":
        spellings += _OTHER_SPELLINGS["not_done"]
    return _spelt(data, spellings)


def first_present(data: Any, alternatives: str) -> str | None:
    """The first of "a|b" that the data has."""
    return next((path for path in alternatives.split("|") if look_up(data, path) is not None), None)


def _declared(data: Any, declaration: Any) -> Any:
    if callable(declaration):
        return declaration(data) or None
    return first_present(data, declaration)


def dotted_observation(data: Any) -> Any:
    """LeRobot's "observation.state" and "observation.images.top" as a nest."""
    prefix = "observation."
    names = [key for key in children_of(data) if key.startswith(prefix)]
    paths = {name.removeprefix(prefix).replace(".", "/"): name for name in names}
    if any(other.startswith(f"{path}/") for path in paths for other in paths):
        return {name.removeprefix(prefix): name for name in names}
    return columns.nest_by_slashes(paths) or None


def likely_paths(data: Any, role: str, fields: Any, declared: Mapping[str, Any]) -> Any:
    """The paths of `obs` or `action`, or None. Unlike `assign`, this refuses nothing."""
    if isinstance(fields, Mapping) and fields.get(role) is not None:
        return fields[role]
    if role in declared and (paths := _declared(data, declared[role])):
        return paths
    return next(iter(spelt_like(data, role)), None)


def assign(data: Any, fields: Any, declared: Mapping[str, Any], required: tuple[str, ...]) -> dict[str, Any]:
    """The paths of each role that has some: as in `fields`, or as the layout has `declared`, or by their spelling."""
    given = {} if fields is None else fields
    if not isinstance(given, Mapping) or not set(given) <= set(ROLES):
        raise InvalidInputError(f"with item=, fields is a dict with some of the keys {list(ROLES)}, got {given!r}")
    roles = {role: paths for role, paths in given.items() if paths is not None}
    taken = [paths for role, paths in roles.items() if isinstance(paths, str) and role != "extras"]
    taken += list_paths(roles.get("ignore"))
    free = {key: child for key, child in children_of(data).items() if key not in taken}
    settled = set(given)
    for role in declared.keys() - settled:
        paths = _declared(free if callable(declared[role]) else data, declared[role])
        if paths is not None and paths not in taken:
            roles[role] = paths
            settled.add(role)
    if not declared.keys().isdisjoint(END_ROLES):
        settled.update(END_ROLES)
    if "obs" in roles and "next_obs" not in settled and (paths := _successors(data, roles["obs"])):
        roles["next_obs"] = paths
        settled.add("next_obs")
    for role in [role for role in _SPELLINGS if role not in settled]:
        if path := _usual_path(data, free, role, has_obs="obs" in settled):
            roles[role] = path
    if "obs" not in roles and "obs" not in given and (paths := dotted_observation(free)):
        roles["obs"] = paths
    _add_other_spellings(data, free, roles, settled)
    for role in required:
        if role != "reward" or role not in given:
            _require(data, roles, role)
    return {role: roles[role] for role in ROLES if role in roles}


def _usual_path(data: Any, free: Mapping[str, Any], role: str, has_obs: bool) -> str | None:
    spellings = _SPELLINGS[role]
    if not has_obs and not _spelt(data, _SPELLINGS["obs"]):
        spellings = _STATES.get(role, spellings)
    found = _spelt(free, spellings)
    if len(found) > 1:
        raise InvalidInputError(
            f"the layout is ambiguous: {' and '.join(map(repr, found))} could each be {role}; "
            f"choose with fields={{{role!r}: {found[0]!r}}}"
        )
    return next(iter(found), None)


def _require(data: Any, roles: Mapping[str, Any], role: str) -> None:
    if role not in roles:
        names = columns.listing(list(columns.leaves_of(data))) or "the rows of one array"
        advice = ", or None for demonstrations" if role == "reward" else ""
        raise InvalidInputError(
            f"no column is named like {role} among {names}: give fields={{{role!r}: ...}} its name{advice}"
        )


def _add_other_spellings(data: Any, free: Mapping[str, Any], roles: dict[str, Any], settled: set[str]) -> None:
    spelt = {_plain(key) for key in free}
    if not any(spelt.intersection(spellings) for spellings in _OTHER_SPELLINGS.values()):
        return
    steps = columns.count_rows({"action": columns.select(data, roles["action"])}) if "action" in roles else None
    usable = {
        key: column
        for key, column in free.items()
        if columns.has_one_value_a_row(column) and steps in (None, column.shape[0]) and columns.is_readable(column)
    }
    for role, spellings in _OTHER_SPELLINGS.items():
        if role in roles or role in settled:
            continue
        found = _spelt(usable, spellings)
        if role == "not_done":
            has_terminals = "terminated" in roles or "terminated" in settled
            found = [key for key in found if not has_terminals and _tells_terminals(key, usable[key], "done" in roles)]
        if found:
            roles[role] = found[0]


def _tells_terminals(name: str, column: Any, has_done: bool) -> bool:
    """Whether a column's zeros are terminals.

    A `mask` often marks padding, as boolean `masks` beside `done` do. A discount there may be no more than gamma.
    """
    first = columns.first_row(column)
    is_padding = name.lower() == "mask" or (name.lower() == "masks" and has_done and first.dtype == bool)
    if is_padding or first.dtype.kind not in "biuf":
        return False
    return not has_done or bool(((first == 0) | (first == 1)).all())


def _successors(data: Any, obs: Any) -> Any:
    """The paths of the next observation's columns, if every column of `obs` has one by a like name."""
    found = {path: _successor(data, path) for path in list_paths(obs)}
    if None in found.values():
        return None
    return columns.map_paths(found.get, obs)


def _successor(data: Any, path: str) -> str | None:
    head, slash, rest = path.partition("/")
    candidates = [f"next/{path}", f"next.{path}", f"next_{path}"]
    if _plain(head) in _SPELLINGS["obs"]:
        candidates += [f"{key}{slash}{rest}" for key in _spelt(data, _SPELLINGS["next_obs"])]
    return next((each for each in candidates if look_up(data, each) is not None), None)
