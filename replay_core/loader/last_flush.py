"""A loader that was never closed still delivers its updates: when it is collected, or at exit."""

import _thread
import atexit
import contextlib
import weakref
from typing import Any

from replay_core.client.state import ClientState
from replay_core.errors import ReplayError, log
from replay_core.loader.updates import PendingUpdates

_FLUSH_SECONDS = 2.0
_owed: dict[PendingUpdates, ClientState] = {}  # of loaders that are open, or whose last flush is under way
_hooked: "weakref.WeakSet[ClientState]" = weakref.WeakSet()


class LastFlush:
    def __init__(self, loader: Any, client: ClientState, pending: PendingUpdates) -> None:
        self._pending = pending
        _owed[pending] = client
        weakref.finalize(loader, _flush_soon, pending).atexit = False
        # Exit hooks run newest first, so a new client's hook runs before that of a server started in this process.
        if client not in _hooked:
            _hooked.add(client)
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
    client = _owed.get(pending)
    try:
        if client is not None and pending and not client.closed and not client.inherited:
            deadline = client.begin("a dropped loader's flush", _FLUSH_SECONDS)
            pending.in_turn(deadline, pending.send, client.backend, deadline)
    except ReplayError as error:
        log.warning("the loader's last priority updates were not delivered: %s", error)
    _owed.pop(pending, None)
