"""What a `DataLoader` worker does: it sends empty tokens, which become lazy batches in the process that reads them."""

import contextlib
import itertools
import json
import multiprocessing
import os
import uuid
import weakref
from collections.abc import Iterator
from multiprocessing import connection
from typing import Any, NamedTuple, NoReturn, Protocol

import replay_core as rc
from replay_core.threads import start_thread
from replay_torch._batch import LazyBatch


class Owner(Protocol):
    def _open_worker_pass(self) -> tuple[int, int, int | None]:
        """Start shuffled epochs. Returns the pass's number, its first batch and its length, None for no end."""

    def _lazy_batch(self, number: int | None, index: int) -> LazyBatch: ...


class Home(NamedTuple):
    """How a worker refers to its dataset in the reading process."""

    name: str
    process: int
    listener: Any  # the address at which to open a pass; None for a dataset that samples, whose passes hold no state


_owners: "weakref.WeakValueDictionary[str, Owner]" = weakref.WeakValueDictionary()
_listeners: dict[int, Any] = {}  # by process, since a forked child inherits this but not the thread


def register(owner: Owner, has_passes: bool) -> Home:
    name = uuid.uuid4().hex
    process = os.getpid()
    _owners[name] = owner
    if has_passes and process not in _listeners:
        listener = connection.Listener(backlog=16, authkey=multiprocessing.current_process().authkey)
        start_thread("epochs", _serve, listener)
        _listeners[process] = listener.address  # last, so that no worker is sent to a listener without a thread
    return Home(name, process, _listeners[process] if has_passes else None)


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


def tokens(home: Home, first: int, count: int | None) -> Iterator["Token"]:
    number = None
    if home.listener is not None:
        with connection.Client(home.listener, authkey=multiprocessing.current_process().authkey) as reader:
            reader.send_bytes(home.name.encode())
            reply = json.loads(reader.recv_bytes())
        if isinstance(reply, dict):
            raise getattr(rc, reply["kind"], rc.ReplayError)(reply["message"])
        number, first, count = reply
    for index in itertools.islice(itertools.count(), first, count):
        yield Token(home.name, number, index)


class Token(LazyBatch):
    __slots__ = ("_index", "_name", "_number")

    def __init__(self, name: str, number: int | None, index: int) -> None:
        super().__init__(lambda handover: refuse())
        self._name = name
        self._number = number
        self._index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._name, self._number, self._index)


def _arrive(name: str, number: int | None, index: int) -> LazyBatch:
    return _owner(name)._lazy_batch(number, index)


def refuse() -> NoReturn:
    raise rc.InvalidInputError(
        "a replay batch cannot be read or updated in a DataLoader worker, where it would go stale: "
        "pass the function as ReplayDataset(transform=...) instead of collate_fn"
    )
