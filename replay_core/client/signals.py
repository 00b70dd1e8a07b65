"""Saving a checkpoint when the process is told to end."""

import _thread
import os
import signal
from collections.abc import Callable, Sequence
from types import FrameType

from replay_core.errors import InvalidInputError, log
from replay_core.gate import Handler, on_main_thread


def save_on_signals(numbers: Sequence[int], save: Callable[[], object]) -> None:
    """Have each signal call `save`, and only then do what it did before."""
    if not on_main_thread():
        raise InvalidInputError("checkpoint_on_signal must be called on the main thread, which alone handles signals")
    for number in numbers:
        if not isinstance(number, int) or number not in signal.valid_signals():
            raise InvalidInputError(f"a signal is given as, for one, signal.SIGTERM, got {number!r}")
    for number in dict.fromkeys(numbers):
        handler = _saving_handler(save, signal.getsignal(number))
        try:
            signal.signal(number, handler)
        except (OSError, ValueError):
            raise InvalidInputError(f"{signal.Signals(number).name} cannot be handled") from None


def _saving_handler(save: Callable[[], object], previous: object) -> Handler:
    """A signal's handler that has a checkpoint saved before the `previous` one runs.

    A handler may have interrupted a call that holds the tables' lock, so it can't save, or wait for a save.
    It leaves the save to a thread and returns. That thread then sends the signal a second time.
    """
    process = os.getpid()
    is_saving = has_saved = False

    def save_and_resend(number: int) -> None:
        nonlocal has_saved
        try:
            save()
        except Exception as error:
            log.error("no checkpoint was saved on signal %d: %s", number, error)
        finally:
            has_saved = True
            os.kill(process, number)

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal is_saving, has_saved
        if has_saved or process != os.getpid():
            is_saving = has_saved = False
            if callable(previous):
                previous(number, frame)
            elif previous != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif not is_saving:
            _thread.start_new_thread(save_and_resend, (number,))  # `Thread.start` takes locks
            is_saving = True

    return handle
