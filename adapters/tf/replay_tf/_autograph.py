"""Keeping AutoGraph out of this package."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import tensorflow as tf

Function = TypeVar("Function", bound=Callable[..., Any])


def unconverted(function: Function) -> Function:
    """`do_not_convert`, whose own annotations would hide the function's signature from an editor."""
    return cast(Function, tf.autograph.experimental.do_not_convert(function))
