"""A loader that was never closed still delivers its updates: when it is collected, or at exit."""

import _thread
import atexit
import contextlib
import weakref
from typing import Any

from replay_core.client.core import Core
from replay_core.errors import ReplayError, log
from replay_core.loader.updates import PendingUpdates

_FLUSH_SECONDS = 2.0
_owed: dict[PendingUpdates, Core] = {}  # of loaders that are open, or whose last flush is under way
_hooked: "weakref.WeakSet[Core]" = weakref.WeakSet()


class LastFlush:
    def __init__(self, loader: Any, core: Core, pending: PendingUpdates) -> None:
        self._pending = pending
        _owed[pending] = core
        weakref.finalize(loader, _flush_soon, pending).atexit = False
        # Exit hooks run newest first, so a new client's hook runs before that of a server started in this process.
        if core not in _hooked:
            _hooked.add(core)
            atexit.unregister(_flush_all)
            atexit.register(_flush_all)

    @property
    def is_owed(self) -> bool:
        return self._pending in _owed

    def cancel(self) -> None:
        _owed.pop(self._pending, None)


def _flush_soon(pending: PendingUpdates) -> None:
    """The garbage collector may run while its thread holds any lock, so another thread does the work."""
    if not pending:
        _owed.pop(pending, None)
    elif pending in _owed:
        with contextlib.suppress(RuntimeError, MemoryError):  # then it is done at exit
            _thread.start_new_thread(_flush, (pending,))


def _flush_all() -> None:
    for pending in list(_owed):
        _flush(pending)


def _flush(pending: PendingUpdates) -> None:
    core = _owed.get(pending)
    try:
        if core is not None and pending and not core.closed and not core.inherited:
            patience = core.begin("a dropped loader's flush", _FLUSH_SECONDS)
            pending.in_turn(patience, pending.send, core.backend, patience)
    except ReplayError as error:
        log.warning("the loader's last priority updates were not delivered: %s", error)
    _owed.pop(pending, None)
