"""Locks, wake-ups and threads that an asynchronous exception cannot break.

Ctrl-C raises `KeyboardInterrupt` between any two steps of the main thread. That can leave a lock taken for ever, or
make `threading.Condition`, `Event` and `Thread.start` release another thread's. So code that a user's thread runs uses
only what is here, and changes shared state in one of three ways:

- with a single store, or a single kernel call;
- with `complete`, for several stores that belong together;
- with `ensure`, for a clean-up.

Each survives one interrupt. A second one within the same few microseconds is not provided for.
"""

import _thread
import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from replay_core.errors import ReentrantCallError

Result = TypeVar("Result")
_mutexes: dict[int, "weakref.ref[Mutex]"] = {}
# Add a thread's ident, and its wait raises `KeyboardInterrupt`. For threads where Python delivers no signal.
threads_to_interrupt: set[int] = set()


def complete(change: Callable[..., Result], *arguments: Any) -> Result:
    """Make a change whole or not at all. If it is interrupted it runs again, so a second run must do no harm."""
    try:
        return change(*arguments)
    except BaseException:
        change(*arguments)
        raise


def ensure(work: Callable[[], Result], clean_up: Callable[[], object]) -> Result:
    """`try: work() finally: clean_up()`, where the clean-up itself may be interrupted. It may run twice."""
    try:
        try:
            return work()
        finally:
            clean_up()
    except BaseException:
        clean_up()
        raise


class Mutex:
    """A lock for short work. Whoever holds it must not wait for anything."""

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()  # never taken twice; unlike a plain lock, it knows its owner
        _mutexes[id(self)] = weakref.ref(self, functools.partial(_mutexes.pop, id(self)))

    def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        lock = self._lock
        if lock._is_owned():
            raise ReentrantCallError()
        try:
            with lock:
                return work(*arguments)
        except BaseException:
            if lock._is_owned():  # the interrupt came just before `with` let go
                lock.release()
            raise


class Turn:
    """A lock for work that may wait. Those who queue for it can therefore time out."""

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()

    def is_mine(self) -> bool:
        return bool(self._lock._is_owned())

    def try_run(self, work: Callable[[], Result]) -> Result | None:
        """None if the turn is taken."""
        lock = self._lock
        if lock._is_owned():
            return None
        try:
            if not lock.acquire(False):
                return None
            result = work()
            lock.release()
            return result
        except BaseException:
            if lock._is_owned():
                lock.release()
            raise

    def run(self, next_slice: Callable[[], float], work: Callable[..., Result], *arguments: Any) -> Result:
        """While another thread has the turn, `next_slice` gives the seconds to wait, or raises."""
        lock = self._lock
        if lock._is_owned():
            raise ReentrantCallError()
        try:
            try:
                if not lock.acquire(False):
                    while not lock.acquire(timeout=next_slice()):
                        check_may_wait()
                return work(*arguments)
            finally:
                if lock._is_owned():
                    lock.release()
        except BaseException:
            if lock._is_owned():
                lock.release()
            raise


class Notifier:
    """Wakes the threads that wait for something to come true. It takes the place of a `Condition`, without a lock."""

    def __init__(self) -> None:
        self._bells: set[_thread.LockType] = set()

    def notify(self) -> None:
        """Call after the change. If an interrupt cuts this short, the waiters notice at the next call or timeout."""
        for bell in tuple(self._bells):
            if bell.locked():  # or it has been rung, and its waiter has yet to wake
                with contextlib.suppress(RuntimeError):  # another thread rang it just now
                    bell.release()

    def wait(self, is_ready: Callable[[], object], seconds: float) -> bool:
        """Block until `is_ready()`, or for `seconds`. Returns whether it came true."""
        end = time.monotonic() + seconds
        while True:
            bell = threading.Lock()
            bell.acquire()
            try:
                self._bells.add(bell)
                if is_ready():
                    return True
                left = end - time.monotonic()
                if left <= 0:
                    check_may_wait()
                    return False
                bell.acquire(timeout=min(left, threading.TIMEOUT_MAX))
            finally:
                self._bells.discard(bell)


class Flag:
    """Takes the place of a `threading.Event`. A signal handler or a finalizer may set it."""

    def __init__(self) -> None:
        self._is_set = False
        self._changed = Notifier()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        complete(self._set)

    def _set(self) -> None:
        self._is_set = True
        self._changed.notify()

    def wait(self, seconds: float) -> bool:
        return self._is_set or self._changed.wait(self.is_set, seconds)


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def check_may_wait() -> None:
    """Call between the slices of a wait."""
    raise_if_interrupted()
    refuse_reentry()


def raise_if_interrupted() -> None:
    if threading.get_ident() in threads_to_interrupt:
        threads_to_interrupt.discard(threading.get_ident())
        raise KeyboardInterrupt


def refuse_reentry() -> None:
    """Raise in a signal handler that has interrupted the holder of a `Mutex`: what it waits for may need that mutex."""
    if on_main_thread() and any(mutex._lock._is_owned() for mutex in _live_mutexes()):
        raise ReentrantCallError()


def _live_mutexes() -> list[Mutex]:
    return [mutex for reference in _mutexes.copy().values() if (mutex := reference()) is not None]


def _unlock_in_child() -> None:
    """A fork copies locks that other threads hold. The child must get as far as the error that tells it to spawn."""
    for mutex in _live_mutexes():
        mutex._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
