"""The one hook that runs at the end of a process, and the failing exit code of a process that has lost data.

A child of `multiprocessing` may end without Python's exit hooks, and a pool ends its workers with SIGTERM. The hook
runs in those cases too.
"""

import _thread
import atexit
import contextlib
import enum
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from replay_core.errors import log
from replay_core.gate import gated, on_main_thread
from replay_core.threads import start_thread
from replay_core.waiting import TimedLock

__all__ = ["Stage", "at_exit", "cancel", "run"]

PATIENCE_SECONDS = 15.0  # for which an exit waits for a server that is away, or for a table that no one reads
_LOSS_EXIT_CODE = 120  # as Python's own, when it cannot flush its output at exit
_AFTER_ALL_FINALIZERS = -1000  # those of `multiprocessing` flush its queues


class Stage(enum.IntEnum):
    """The order of the work at exit."""

    DELIVER = 0  # clients send what their writers and loaders hold
    CATCH_UP = 1  # sharded clients deliver what they owe shards that were down
    SAVE = 2  # services save, and stop


_work: dict[Callable[[], object], Stage] = {}
_losses: list[str] = []
_hooked: set[Callable[[], object]] = set()
_running = TimedLock()


def at_exit(work: Callable[[], object], stage: Stage) -> None:
    """Call `work` once when this process ends. Within a stage, the newest goes first."""
    _work[work] = stage
    if _at_interpreter_exit not in _hooked:
        atexit.register(_at_interpreter_exit)
        _hooked.add(_at_interpreter_exit)
    if _at_child_exit not in _hooked and "multiprocessing.util" in sys.modules:
        from multiprocessing import util

        util.register_after_fork(_hook_child, _hook_child)  # a child imports its script before it starts as a child
        _hook_child()
        _hooked.add(_at_child_exit)


def cancel(work: Callable[[], object]) -> None:
    _work.pop(work, None)


def note_loss(message: str) -> None:
    """Report a loss that no call is left to raise. The process will end with a failing exit code."""
    _losses.append(message)
    log.error("%s", message)


def run() -> None:
    """Do the work now. A second thread that comes meanwhile, as when a pool ends its worker, waits for the first."""
    with _running.taken(lambda: 1.0):
        while pending := _work.copy():
            work = min(reversed(pending), key=pending.__getitem__)
            cancel(work)
            try:
                gated(work)()
            except BaseException as error:  # Ctrl-C ends one piece of work, so a save still follows
                note_loss(f"the work at exit was cut short, and data may be lost: {error!r}")


def _at_interpreter_exit() -> None:
    run()
    if _losses:
        sys.stderr = _FailingStream(sys.stderr)


class _FailingStream:
    """A standard stream whose last flush fails, which sets the exit code and, unlike `os._exit`, skips no clean-up."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("replay-core has lost data")


def _hook_child(_: object = None) -> None:
    """In a child of `multiprocessing`, have the work done at its end, or when its pool ends it."""
    import multiprocessing.util

    process = multiprocessing.current_process()
    if multiprocessing.parent_process() is None or not _work:
        return
    multiprocessing.util.Finalize(None, _at_child_exit, exitpriority=_AFTER_ALL_FINALIZERS)
    if "PoolWorker" in process.name and on_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _at_terminate)


def _at_child_exit() -> None:
    """Do the work in a child of `multiprocessing`, once its other threads have ended, since they may be writing."""
    if _running_threads():
        start_thread("exit", _end_child, daemon=False)
    else:
        _end_child()


def _running_threads() -> list[threading.Thread]:
    own = threading.current_thread()
    return [
        each
        for each in threading.enumerate()
        if each.is_alive() and not each.daemon and each is not own and each.name != "replay-core exit"
    ]


def _end_child() -> None:
    while threads := _running_threads():
        threads[0].join()
    run()
    if _losses:
        _exit_now(_LOSS_EXIT_CODE)


def _at_terminate(number: int, frame: object) -> None:
    """Handle a pool's SIGTERM. It may have interrupted a writer's call, so a thread does the work."""
    signal.signal(number, signal.SIG_DFL)
    _thread.start_new_thread(_end_worker, ())


def _end_worker() -> None:
    run()
    _exit_now(_LOSS_EXIT_CODE if _losses else 0)


def _exit_now(code: int) -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(code)


def _forget_in_child() -> None:
    global _running
    _running = TimedLock()
    _work.clear()
    _losses.clear()
    _hooked.discard(_at_child_exit)
    if signal.getsignal(signal.SIGTERM) is _at_terminate:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
