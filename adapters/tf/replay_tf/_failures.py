"""Letting Ctrl-C arrive as `KeyboardInterrupt` from an op that it has made fail.

TensorFlow's C++ builds the op's exception with a Python `__init__`. That is the first Python that the main thread runs,
so the signal's handler raises in there, and pybind11 turns what it raises into a RuntimeError. For a few seconds after
a signal, those classes therefore put their `__init__` off until one of their fields is read.
"""

import contextlib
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


def defer_inits() -> None:
    global _timer
    if _timer is not None:
        _timer.cancel()
    for kind in _CLASSES:
        kind.__getattr__ = _read_field
        kind.__init__ = Exception.__init__
    _timer = threading.Timer(_SECONDS, _restore_inits)
    _timer.daemon = True
    _timer.start()


def _restore_inits() -> None:
    for kind, init in _INITS.items():
        kind.__init__ = init


def _read_field(error: BaseException, name: str) -> Any:
    if not vars(error) and (init := _INITS.get(type(error))):
        init(error, *error.args)
    return object.__getattribute__(error, name)
