"""Getting a batch to its caller, or else back into its table.

A draw from a table with `max_times_sampled` may take the only copy of an item. The service keeps that copy until the
client reports whether the batch reached its caller. `engine/taking/handovers.py` is the other side.
"""

import contextlib
import functools
import itertools
import secrets
from collections.abc import Callable
from typing import Any, TypeVar

from replay_core.errors import OutOfMemoryError, ReplayError, SignatureError
from replay_core.gate import gated

Result = TypeVar("Result")
Report = tuple[list[int], list[int]]  # the numbers of the draws that were delivered, and of those that failed
_MAX_REPORTS = 1024  # of each kind, in one request


class Handover:
    """One batch on its way to the caller, and what to undo if it never arrives."""

    __slots__ = ("delivered", "undos")

    def __init__(self) -> None:
        self.delivered = False
        self.undos: list[Callable[[], object]] = []  # add each before the change that it reverses

    @gated
    def take_back(self) -> None:
        """Undo what was done so far, newest first. The batch may then be drawn again."""
        while self.undos:
            self.undos[-1]()
            self.undos.pop()


def hand_over(make_batch: Callable[..., Result], *arguments: Any) -> Result:
    """Return `make_batch(handover, *arguments)`. If anything is raised, Ctrl-C too, the draws that it made are undone.

    It stands outside the gate, so that it also meets a signal that a gated `make_batch` handles at its return.
    A public call must return the result in the same statement: an interrupt after that loses the batch.
    """
    handover = Handover()
    try:
        batch = make_batch(handover, *arguments)
        handover.delivered = True
        return batch
    except BaseException as error:
        if isinstance(error, SignatureError) and error.items is not None:
            handover.delivered = True  # the error carries the items
            raise
        handover.delivered = False
        handover.take_back()
        if isinstance(error, MemoryError) and not isinstance(error, ReplayError):
            raise OutOfMemoryError(f"there is no memory for the batch, and its items stay put: {error}") from None
        raise


class HandoverLog:
    """The draws from one engine whose outcome it has yet to hear. Every change is one step, so it needs no lock."""

    def __init__(self) -> None:
        self._numbers = itertools.count(secrets.randbits(62) + 1)  # apart from those of other clients
        self._open: dict[int, Handover] = {}
        self._failed: dict[int, None] = {}

    def begin(self, handover: Handover, send_report: Callable[[], object]) -> int:
        """Give a draw its number. If the hand-over fails, `send_report` is to tell the engine at once."""
        number = next(self._numbers)
        self._open[number] = handover
        handover.undos.append(functools.partial(self.fail, number, send_report))
        return number

    def forget(self, number: int) -> None:
        """Drop a draw for which the engine awaits no report, as when it has used no item up."""
        self._open.pop(number, None)

    def fail(self, number: int, send_report: Callable[[], object] | None = None) -> None:
        """Have a draw undone. Unless `send_report` succeeds, the report rides with a later call."""
        if number in self._open:
            self._failed[number] = None
            if send_report is not None:
                with contextlib.suppress(ReplayError, MemoryError):
                    send_report()
            self.forget(number)

    def due(self) -> Report | None:
        """What the engine should hear. It stays due until `confirm`."""
        if not self._open and not self._failed:
            return None
        failed = self._failed.copy()
        delivered = [number for number, each in self._open.copy().items() if each.delivered and number not in failed]
        if not delivered and not failed:
            return None
        return delivered[:_MAX_REPORTS], list(failed)[:_MAX_REPORTS]

    def confirm(self, report: Report) -> None:
        """Drop the draws of a report that the engine has heard."""
        for number in itertools.chain(*report):
            self._open.pop(number, None)
            self._failed.pop(number, None)
