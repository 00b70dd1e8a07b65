"""Options that name fields by their paths, as in "obs/pixels"."""

from collections.abc import Sequence

from replay_core.errors import InvalidInputError


def covers(path: str, name: str) -> bool:
    """Whether `path` names that field, or a group that holds it."""
    return name == path or name.startswith(path + "/")


def matches(pattern: str, name: str) -> bool:
    """Like `covers`, but the pattern may leave out the first part."""
    return covers(pattern, name) or covers(pattern, name.partition("/")[2])


def names_step_field(pattern: str, name: str) -> bool:
    """Like `matches`, but a pattern that starts with a part of a step stays within that part."""
    if pattern.partition("/")[0] in ("obs", "action", "extras"):
        return covers(pattern, name)
    return matches(pattern, name)


def check_patterns(option: str, patterns: Sequence[str], names: Sequence[str]) -> None:
    for pattern in patterns:
        if not isinstance(pattern, str) or not any(matches(pattern, name) for name in names):
            raise InvalidInputError(f"{option} names {pattern!r}, but the fields are {list(names)}")


def as_paths(option: str, value: Sequence[str] | str) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    try:
        paths = tuple(value)
    except TypeError:
        paths = (value,)  # type: ignore[assignment]
    if not all(isinstance(path, str) for path in paths):
        raise InvalidInputError(f"{option} must be paths such as 'extras/state', got {value!r}")
    return paths
