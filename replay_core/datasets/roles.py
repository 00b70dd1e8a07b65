"""Which column plays which part in a step."""

import re
from collections.abc import Mapping
from typing import Any

from replay_core.datasets.columns import Window, leaves_of, listing, map_leaves, select
from replay_core.errors import InvalidInputError

# In lower case, with neither separators nor a plural s.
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


def _plain(name: Any) -> str:
    return re.sub(r"[\s_.-]", "", str(name).lower()).removesuffix("s")


def _spelt(data: Mapping[Any, Any], spellings: tuple[str, ...]) -> list[Any]:
    return [key for key in data if _plain(key) in spellings]


def assign(data: Any, fields: Any) -> dict[str, Any]:
    """The columns of each role that has some. `fields` overrules the usual spellings."""
    given = {} if fields is None else fields
    if not isinstance(given, Mapping) or not set(given) <= set(_SPELLINGS):
        raise InvalidInputError(f"with item=, fields is a dict with some of the keys {list(_SPELLINGS)}, got {given!r}")
    named = data._asdict() if hasattr(data, "_asdict") else data if isinstance(data, Mapping) else {}
    free = {key: value for key, value in named.items() if key not in given.values() and value is not None}
    spellings = _SPELLINGS if _spelt(named, _SPELLINGS["obs"]) or "obs" in given else {**_SPELLINGS, **_STATES}
    roles = {role: select(data, paths) for role, paths in given.items() if paths is not None}
    for role in spellings.keys() - given.keys():
        found = _spelt(free, spellings[role])
        if len(found) > 1:
            raise InvalidInputError(
                f"the layout is ambiguous: {' and '.join(map(repr, found))} could each be {role}; "
                f"choose with fields={{{role!r}: {found[0]!r}}}"
            )
        if found:
            roles[role] = free[found[0]]
    for role in ("obs", "action", "reward"):
        if role not in roles and (role != "reward" or role not in given):
            advice = ", or None for zeros" * (role == "reward")
            raise InvalidInputError(
                f"no column is named like {role} among {listing(data)}: give fields={{{role!r}: ...}} its name{advice}"
            )
    if "next_obs" in roles:
        _check_alike(roles["obs"], roles["next_obs"])
    return roles


def _check_alike(obs: Any, next_obs: Any) -> None:
    shapes = [{name: tuple(each.shape[1:]) for name, each in leaves_of(nest).items()} for nest in (obs, next_obs)]
    if shapes[0] != shapes[1]:
        have, want = (each.get("", each) for each in reversed(shapes))
        raise InvalidInputError(f"next_obs is shaped {have}, but obs is shaped {want}; fields= can choose both")


def unfold_final_obs(data: Any, fields: Any) -> Any:
    """An episode that has one observation more than actions, with next observations instead. None for other data."""
    if not isinstance(data, Mapping) or _spelt(data, _SPELLINGS["next_obs"]):
        return None
    keys: list[Any] = []
    for role in ("obs", "action"):
        given = fields.get(role) if isinstance(fields, Mapping) else None
        is_key = isinstance(given, str) and given in data
        keys += [given] if is_key else _spelt(data, _SPELLINGS[role])[:1] or _spelt(data, _STATES.get(role, ()))[:1]
    lengths = [{tuple(column.shape[:1]) for column in leaves_of(data[key]).values()} for key in keys]
    if len(keys) < 2 or len(lengths[1]) != 1 or () in lengths[1]:
        return None
    (steps,) = lengths[1].pop()
    if lengths[0] != {(steps + 1,)}:
        return None

    def from_row(start: int, nest: Any) -> Any:
        return map_leaves(lambda c: Window(c, start, steps) if tuple(c.shape[:1]) == (steps + 1,) else c, nest)

    # Other columns that are as long, such as infos, start with the reset's row, which belongs to no step.
    unfolded = {key: from_row(int(key != keys[0]), value) for key, value in data.items()}
    return {**unfolded, f"next_{keys[0]}": from_row(1, data[keys[0]])}


def with_next_obs(fields: Any, data: Any) -> Any:
    """`fields` for an unfolded episode: where it chooses obs, next_obs follows."""
    if not isinstance(fields, Mapping) or "obs" not in fields or "next_obs" in fields:
        return fields

    def shift(paths: Any) -> Any:
        if isinstance(paths, Mapping):
            return {key: shift(each) for key, each in paths.items()}
        return type(paths)(map(shift, paths)) if type(paths) in (list, tuple) else f"next_{paths}"

    try:
        select(data, shifted := shift(fields["obs"]))
    except InvalidInputError:
        return {**fields, "next_obs": None}
    return {**fields, "next_obs": shifted}
