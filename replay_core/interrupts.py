"""Ctrl-C and exit for calls that a framework runs on its own threads, as in a TensorFlow op or a JAX callback.

While such a call waits, the main thread sits in the framework's C++, where Python cannot run a signal's handler. So a
thread watches the signal wakeup descriptor, and has the call's wait raise `KeyboardInterrupt`. The op fails, and the
main thread returns to Python and handles the signal.

`PyThreadState_SetAsyncExc` won't do for the call's thread: up to Python 3.11 it can hit a thread that its target has
just started.
"""

import atexit
import contextlib
import ctypes
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from replay_core import gate, threads
from replay_core.errors import ClosedError
from replay_core.gate import gated

__all__ = ["arm", "gated", "interruptibly", "is_exiting", "signalled_since"]

_Result = TypeVar("_Result")
_GRACE_SECONDS = 0.1  # a call that is not blocked ends by itself, so a handler that only sets a flag breaks nothing
_QUIET_SECONDS = 0.5
_EXIT_SECONDS = 5.0


class _FrameworkCall:
    """A call in progress on a framework's thread."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.was_interrupted = False


class _Watch:
    """This process's calls in progress, and the thread that interrupts them at a signal."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # a call cannot leave while it is being interrupted
        self.calls: set[_FrameworkCall] = set()
        self.threads: set[int] = set()  # all that have made a call
        self.last_call = -math.inf
        self.last_signal = -math.inf
        self.exiting = False
        self.alarm: socket.socket | None = None
        self.main_frame: FrameType | None = None  # where the main thread stood at the last SIGINT
        self.previous = -1  # the wakeup descriptor that ours replaced, such as asyncio's

    def listen(self, signals: socket.socket) -> None:
        while numbers := signals.recv(256):
            if self.previous >= 0:
                with contextlib.suppress(OSError):
                    os.write(self.previous, numbers)
            if signal.SIGINT in numbers or signal.SIGTERM in numbers:
                self.main_frame = _main_frame() if signal.SIGINT in numbers else None
                self.last_signal = time.monotonic()
                calls = self.calls.copy()
                time.sleep(_GRACE_SECONDS)
                self.interrupt(calls)

    def interrupt(self, calls: set[_FrameworkCall]) -> None:
        with self.lock:
            for call in calls & self.calls.copy():
                if not call.was_interrupted:
                    call.was_interrupted = True
                    gate.threads_to_interrupt.add(call.thread)

    def repeat_ctrl_c(self) -> None:
        """Before a call fails: if the main thread still waits in TensorFlow, give it a second `KeyboardInterrupt`.

        Up to Python 3.11 the first lands in the constructor of the op's error, and pybind11 makes it a RuntimeError.
        """
        frame, self.main_frame = self.main_frame, None
        if frame is None or frame is not _main_frame() or sys.version_info >= (3, 12):
            return
        is_in_tensorflow = frame.f_globals.get("__name__", "").startswith("tensorflow.")
        if is_in_tensorflow and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            main = ctypes.c_ulong(threading.main_thread().ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(KeyboardInterrupt))

    def leave(self, call: _FrameworkCall) -> None:
        with self.lock:
            self.calls.discard(call)
            gate.threads_to_interrupt.discard(call.thread)
        self.last_call = time.monotonic()


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


_watch = _Watch()


@gated
def arm() -> None:
    """Start watching for signals. Python allows that only on the main thread."""
    if not gate.on_main_thread():
        return
    if _watch.alarm is None:
        signals, alarm = socket.socketpair()
        signals.setblocking(True)
        alarm.setblocking(False)
        threads.start_thread("signals", _watch.listen, signals)
        _watch.alarm = alarm
    previous = signal.set_wakeup_fd(_watch.alarm.fileno(), warn_on_full_buffer=False)
    if previous != _watch.alarm.fileno():
        _watch.previous = previous


def signalled_since(moment: float) -> bool:
    """Whether SIGINT or SIGTERM came after that `time.monotonic()`. For a wait that is made of many short calls."""
    return _watch.last_signal > moment


def is_exiting() -> bool:
    """Whether calls are being ended because the interpreter exits."""
    return _watch.exiting


@gated
def interruptibly(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call `function`. SIGINT, a handled SIGTERM and the interpreter's exit end its waits with `KeyboardInterrupt`."""
    watch = _watch
    call = _FrameworkCall()
    watch.threads.add(call.thread)
    watch.calls.add(call)
    try:
        if watch.exiting:
            raise ClosedError("the interpreter is exiting")
        return gate.call_back(function, *arguments)
    except KeyboardInterrupt:
        watch.repeat_ctrl_c()
        raise
    finally:
        watch.leave(call)


@atexit.register
def _end_calls() -> None:
    """End the calls in progress at exit.

    An iterator's destructor waits for a read in progress, which never ends once the interpreter is finalizing.
    A `prefetch` goes on calling until its buffer is full of errors, so the calls must also have died down.
    """
    _watch.exiting = True
    _watch.interrupt(_watch.calls.copy())
    deadline = time.monotonic() + _EXIT_SECONDS
    while (now := time.monotonic()) < deadline:
        if (_watch.threads & sys._current_frames().keys()) - _python_threads():
            _watch.last_call = now  # still in a call, or formatting its error
        if not _watch.calls and now > _watch.last_call + _QUIET_SECONDS:
            return
        time.sleep(0.01)


def _python_threads() -> set[int | None]:
    return {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}


def _leave_parent() -> None:
    """Stop watching after a fork, so that the child's signals do not reach the parent's watcher."""
    global _watch
    inherited = _watch
    _watch = _Watch()
    if inherited.alarm is None:
        return
    current = signal.set_wakeup_fd(-1)
    if current != inherited.alarm.fileno():
        signal.set_wakeup_fd(current)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_parent)
