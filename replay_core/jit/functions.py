"""The functions that only kernels call. A function's annotations are its signature."""

import functools
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from replay_core.jit import settings

_Plain = TypeVar("_Plain", bound=Callable[..., Any])


class Function:
    """What the compiler needs to know of a function. If it has `emit`, that gives its instructions, not its body."""

    def __init__(self, python: Any, *, inline: bool = False, emit: Callable[..., Any] | None = None) -> None:
        self.python = python
        self.inline = inline
        self.emit = emit
        self.kernel: Any = None  # what Python calls, if it may
        self.name = f"{python.__module__}.{python.__qualname__}"
        annotations = typing.get_type_hints(python, include_extras=True)
        names = python.__code__.co_varnames[: python.__code__.co_argcount]
        if python.__defaults__ or annotations.keys() != {*names, "return"}:
            raise TypeError(f"{self.name} must annotate its result and its parameters, which can have no defaults")
        self.parameters = {name: annotations[name] for name in names}
        self.result = annotations["return"]

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"only kernels can call {self.name}")


kernels: dict[int, Function] = {}  # by the id of what Python calls, so that other kernels can call that too


def helper(python: _Plain) -> _Plain:
    """Mark a function that only kernels call."""
    return _unless_interpreted(python)


def inlined(python: _Plain) -> _Plain:
    """A helper that is too small, or too hot, to pay for a call."""
    return _unless_interpreted(python, inline=True)


def intrinsic(emit: Callable[..., Any]) -> Callable[[_Plain], _Plain]:
    """A helper on numbers, compiled by `emit(builder, *values)`. Its Python body runs only when interpreted."""
    return functools.partial(_unless_interpreted, emit=emit)


def _unless_interpreted(python: Any, **options: Any) -> Any:
    if settings.INTERPRETED:
        return python
    return Function(python, **options)
