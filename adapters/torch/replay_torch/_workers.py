"""What a `DataLoader` worker does: it sends empty tokens, which become lazy batches in the process that reads them."""

import contextlib
import itertools
import json
import multiprocessing
import os
import threading
import uuid
import weakref
from collections.abc import Iterator
from multiprocessing import connection
from typing import Any, NamedTuple, NoReturn, Protocol

import replay_core as rc
from replay_torch._batch import LazyBatch


class Owner(Protocol):
    def _open_worker_pass(self) -> tuple[int, int | None]:
        """Start shuffled epochs. Returns the pass's number and its count of batches, None for no end."""

    def _lazy_batch(self, number: int | None) -> LazyBatch: ...


class Home(NamedTuple):
    """How a worker refers to its dataset in the reading process."""

    name: str
    process: int
    desk: Any  # the address at which to open a pass; None for a dataset that samples, whose passes hold no state


_owners: "weakref.WeakValueDictionary[str, Owner]" = weakref.WeakValueDictionary()
_desks: dict[int, Any] = {}  # by process, since a forked child inherits this but not the thread


def register(owner: Owner, has_passes: bool) -> Home:
    name, process = uuid.uuid4().hex, os.getpid()
    _owners[name] = owner
    if has_passes and process not in _desks:
        listener = connection.Listener(backlog=16, authkey=multiprocessing.current_process().authkey)
        _desks[process] = listener.address
        threading.Thread(target=_serve, args=(listener,), name="replay-core epochs", daemon=True).start()
    return Home(name, process, _desks[process] if has_passes else None)


def _serve(listener: connection.Listener) -> None:
    """Only this process can count an epoch's batches, and a `DataLoader` tells it nothing when a pass starts."""
    while True:
        with contextlib.suppress(OSError, EOFError, multiprocessing.AuthenticationError), listener.accept() as worker:
            name = worker.recv_bytes(64).decode()
            try:
                reply: Any = _owner(name)._open_worker_pass()
            except Exception as error:
                reply = {"kind": type(error).__name__, "message": str(error)}
            worker.send_bytes(json.dumps(reply).encode())


def _owner(name: str) -> Owner:
    if (owner := _owners.get(name)) is None:
        raise rc.ClosedError("this batch's ReplayDataset is gone, or belongs to another process")
    return owner


def tokens(home: Home, count: int | None) -> Iterator["Token"]:
    number = None
    if home.desk is not None:
        with connection.Client(home.desk, authkey=multiprocessing.current_process().authkey) as desk:
            desk.send_bytes(home.name.encode())
            reply = json.loads(desk.recv_bytes())
        if isinstance(reply, dict):
            raise getattr(rc, reply["kind"], rc.ReplayError)(reply["message"])
        number, count = reply
    for _ in itertools.count() if count is None else range(count):
        yield Token(home.name, number)


class Token(LazyBatch):
    __slots__ = ("_origin",)

    def __init__(self, name: str, number: int | None) -> None:
        super().__init__(refuse)
        self._origin = name, number

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._origin


def _arrive(name: str, number: int | None) -> LazyBatch:
    return _owner(name)._lazy_batch(number)


def refuse() -> NoReturn:
    raise rc.InvalidInputError(
        "a replay batch cannot be read or updated in a DataLoader worker, where it would go stale: "
        "pass the function as ReplayDataset(transform=...) instead of collate_fn"
    )
