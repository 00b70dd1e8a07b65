"""Letting Ctrl-C arrive as `KeyboardInterrupt` from an op that it has made fail.

The signal's handler raises in the first Python that the main thread runs. While TensorFlow's C++ builds the op's
exception, that can be two places which lose it:

- the exception's `__init__`, where pybind11 turns it into a RuntimeError;
- a garbage collection's callbacks and finalizers, where Python ignores it. JAX has such a callback.

So for a few seconds after a signal, `__init__` is put off until a field is read, and the collector is paused.
"""

import contextlib
import gc
import os
import threading
from typing import Any

import tensorflow as tf

_SECONDS = 5.0
_CLASSES: list[Any] = [tf.errors.UnknownError]
with contextlib.suppress(ImportError):  # not public; without it the wait still ends
    from tensorflow.python.eager.core import _NotOkStatusException

    _CLASSES.append(_NotOkStatusException)
_INITS = {kind: kind.__init__ for kind in _CLASSES}
_timer: threading.Timer | None = None
_has_paused_gc = False


def protect_interrupt() -> None:
    """Call after a signal, before the op fails."""
    global _timer, _has_paused_gc
    if _timer is not None:
        _timer.cancel()
    for kind in _CLASSES:
        kind.__getattr__ = _read_field
        kind.__init__ = Exception.__init__
    if gc.isenabled():
        _has_paused_gc = True
        gc.disable()
    _timer = threading.Timer(_SECONDS, _restore)
    _timer.daemon = True
    _timer.start()


def _restore() -> None:
    global _has_paused_gc
    for kind, init in _INITS.items():
        kind.__init__ = init
    if _has_paused_gc:
        _has_paused_gc = False
        gc.enable()


def _read_field(error: BaseException, name: str) -> Any:
    if not vars(error) and (init := _INITS.get(type(error))):
        init(error, *error.args)
    return object.__getattribute__(error, name)


def _restore_in_child() -> None:
    """The timer's thread does not survive a fork."""
    if _has_paused_gc:
        gc.freeze()  # the parent's garbage may hold an iterator, and freeing that crashes without TensorFlow's threads
    _restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)
