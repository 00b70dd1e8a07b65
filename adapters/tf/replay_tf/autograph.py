"""Keeping AutoGraph out of our functions, and on for a user's. It is not public, but `replay_reverb` shares it."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

Function = TypeVar("Function", bound=Callable[..., Any])


def unconverted(function: Function) -> Function:
    """Keeps AutoGraph from rewriting `function`.

    Unlike `do_not_convert`, this costs a call nothing, and leaves AutoGraph on for a user's function within it.
    """
    vars(function)["autograph_info__"] = None  # the mark of code that AutoGraph has already dealt with
    return function


def as_tf_data_calls(function: Function) -> Function:
    """A user's function, with AutoGraph applied as tf.data would apply it here."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx())
