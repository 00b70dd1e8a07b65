"""The gate: where Ctrl-C, and any other signal's handler, may run during a call.

Python runs a handler between any two steps of the main thread, and what it raises could leave a change half made. So a
`gated` call sets the program's handlers aside. A signal that comes meanwhile is held, and handled at the first of:

- `handle_signals`, which every wait calls, and which stands only where a timeout could be raised as well;
- `call_back`, which runs a user's function;
- the call's return.

Code inside the gate therefore needs no thought of signals. Outside it, the program has its own handlers as it set them.
A handler that stayed installed would cost less, but `asyncio.run` cancels its task at Ctrl-C only if it finds Python's
own handler in place.

The gate costs a microsecond, which is as much as a whole step. A call that makes its change in one kernel or one store
uses `run_locked` instead, and leaves anything else to a `gated` function.
"""

import functools
import os
import signal
import threading
import time
from _signal import getsignal  # type: ignore[import-not-found]
from _signal import signal as setsignal  # those of `signal` make enums of their results, at ten times the cost
from collections.abc import Callable
from threading import get_ident
from types import FrameType, MethodType
from typing import Any, NamedTuple, ParamSpec, TypeVar

from replay_core.errors import ReentrantCallError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Handler = Callable[[int, FrameType | None], object]
_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
_STUCK_SECONDS = 5.0  # if Ctrl-C has been held for so long, another is not


class _Held(NamedTuple):
    """A signal that waits for its handler."""

    handler: Handler
    frame: FrameType | None
    since: float


class _FromHandler(BaseException):
    """Carries what a handler has raised to the end of the call, so that no `except` takes it for the call's own."""


# Add a thread's ident, and its wait raises `KeyboardInterrupt`. For threads where Python handles no signal.
threads_to_interrupt: set[int] = set()
_main = threading.main_thread().ident
_set_aside: list[tuple[int, Handler, Handler]] = []  # with their stand-ins; the gate is closed while it has any
_held: dict[int, _Held] = {}
_last_lock: Any = threading.RLock()  # of the main thread's last `run_locked`


def gated(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Hold signals while the function runs. On another thread, or within another gated call, it does nothing."""

    @functools.wraps(function)
    def call(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        if _set_aside or get_ident() != _main:
            return function(*arguments, **options)
        try:
            try:
                _close()
                return function(*arguments, **options)
            finally:
                _open()
        except BaseException as error:
            _open()  # a handler may have cut the first one short
            if isinstance(error, _FromHandler):
                raise error.args[0] from None
            raise

    return call


def handle_signals(grace: float = 0.0) -> None:
    """Run the handlers of held signals, once one has been held for `grace` seconds. Call it with no plain lock held."""
    if _held and is_closed() and any(time.monotonic() - held.since >= grace for held in tuple(_held.values())):
        call_back(lambda: None)  # opening the gate runs them
    if threads_to_interrupt and get_ident() in threads_to_interrupt:
        threads_to_interrupt.discard(get_ident())
        raise KeyboardInterrupt


def call_back(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a user's function with the gate open, since it may take any time."""
    if not _set_aside or get_ident() != _main:
        return function(*arguments)
    try:
        try:
            _open()
        except Exception as error:
            raise _FromHandler(error) from None
        return function(*arguments)
    finally:
        _close()


def run_locked(lock: Any, work: Callable[..., Result], *arguments: Any) -> Result:
    """`with lock: work(...)` for an `RLock` outside the gate. A signal may end the work at any line."""
    global _last_lock
    if _last_lock._is_owned():
        raise ReentrantCallError()
    if lock is not _last_lock and get_ident() == _main:
        _last_lock = lock
    try:
        lock.acquire()
        result = work(*arguments)
        lock.release()
        return result
    except BaseException:
        if lock._is_owned():
            lock.release()
        raise


def refuse_reentry() -> None:
    """Raise in a handler or a finalizer that has interrupted `run_locked`."""
    if _last_lock._is_owned():
        raise ReentrantCallError()


def is_closed() -> bool:
    """Whether this thread holds signals now."""
    return bool(_set_aside) and get_ident() == _main


def on_main_thread() -> bool:
    return get_ident() == _main


def _close() -> None:
    for number in _SIGNALS:
        handler = getsignal(number)
        if handler and callable(handler):
            stand_in = MethodType(_hold, handler)
            _set_aside.append((number, handler, stand_in))
            setsignal(number, stand_in)


def _open() -> None:
    while _set_aside:
        number, handler, stand_in = _set_aside[-1]
        if getsignal(number) is stand_in:  # or the program has set a new one meanwhile
            setsignal(number, handler)
        del _set_aside[-1:]
    while _held:
        number = next(iter(_held))
        held = _held.pop(number)
        held.handler(number, held.frame)


def _hold(handler: Handler, number: int, frame: FrameType | None) -> None:
    """Stands in for a handler. A library that was imported during a call may keep it, and call it later."""
    now = time.monotonic()
    held = _held.setdefault(number, _Held(handler, frame, now))
    if not _set_aside or (number == signal.SIGINT and now - held.since > _STUCK_SECONDS):
        del _held[number]
        handler(number, frame)


def _open_in_child() -> None:
    """Reset the gate after a fork. The thread that forked is now the main one, and held signals were the parent's."""
    global _main, _last_lock
    _main = get_ident()
    _last_lock = threading.RLock()
    _held.clear()
    _open()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_in_child)
