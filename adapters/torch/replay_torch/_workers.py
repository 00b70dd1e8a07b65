"""What a `DataLoader` worker does: it sends placeholders, which become lazy batches in the process that reads them."""

import contextlib
import json
import multiprocessing
import os
import sys
import threading
import uuid
import weakref
from collections.abc import Iterator
from multiprocessing import connection
from typing import Any, NamedTuple, NoReturn

import replay_core as rc
from replay_torch._batch import LazyBatch


class DatasetAddress(NamedTuple):
    """How a worker refers to its dataset in the reading process."""

    name: str
    process: int
    listener: Any  # the address at which that process answers

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the dataset there, with plain values."""
        with connection.Client(self.listener, authkey=multiprocessing.current_process().authkey) as reader:
            reader.send_bytes(json.dumps([self.name, method, arguments]).encode())
            error, result = json.loads(reader.recv_bytes())
        if error is not None:
            raise getattr(rc, error, rc.ReplayError)(result)
        return result


Home = DatasetAddress  # as released pickles name it

_datasets: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_listeners: dict[int, Any] = {}  # by process, since a forked child inherits this but not the thread


def register(dataset: Any) -> DatasetAddress:
    """Let workers reach a dataset of this process."""
    name = uuid.uuid4().hex
    process = os.getpid()
    _datasets[name] = dataset
    if process not in _listeners:
        # The default is a path under TMPDIR, which may be too long for a socket.
        address = f"\0replay-core-{name}" if sys.platform == "linux" else ("127.0.0.1", 0)
        listener = connection.Listener(address, backlog=16, authkey=multiprocessing.current_process().authkey)
        threading.Thread(target=_serve, args=(listener,), name="replay-core workers", daemon=True).start()
        _listeners[process] = listener.address  # last, so that no worker is sent to a listener without a thread
    return DatasetAddress(name, process, _listeners[process])


def _serve(listener: connection.Listener) -> None:
    """Answer the calls of workers.

    Only this process knows a dataset's place, and a `DataLoader` tells it nothing when a pass starts.
    """
    while True:
        with contextlib.suppress(OSError, EOFError, multiprocessing.AuthenticationError), listener.accept() as worker:
            name, method, arguments = json.loads(worker.recv_bytes())
            try:
                reply = json.dumps([None, getattr(_dataset(name), method)(*arguments)])
            except Exception as error:
                reply = json.dumps([type(error).__name__, str(error)])
            worker.send_bytes(reply.encode())


def _dataset(name: str) -> Any:
    if (dataset := _datasets.get(name)) is None:
        raise rc.ClosedError("this batch's ReplayDataset is gone, or belongs to another process")
    return dataset


class WorkerPass(Iterator["BatchPlaceholder"]):
    """Iterates over one pass, in a worker. It opens at its first use, where a `DataLoader` passes an error on."""

    def __init__(self, address: DatasetAddress) -> None:
        self._address = address
        self._is_open = False

    def _open(self) -> None:
        if not self._is_open:
            self._number, self._batches, self._length, self._first_step = self._address.call("_open_worker_pass")
            self._is_open = True

    def __next__(self) -> "BatchPlaceholder":
        self._open()
        if self._length is not None and self._batches >= self._length:
            raise StopIteration
        self._batches += 1
        return BatchPlaceholder(self._address.name, self._number, self._batches, self._batches == self._length)

    def dataset_state(self) -> Any:
        """The dataset's state as it will be once the placeholders so far have been read."""
        self._open()
        return self._address.call("_worker_state", self._number, self._batches, self._first_step + self._batches)


class BatchPlaceholder(LazyBatch):
    """A batch in a worker, where it cannot be read. It unpickles as the `LazyBatch` of that place."""

    __slots__ = ("_origin",)

    def __init__(self, name: str, number: int, batches: int, is_last: bool) -> None:
        super().__init__(draw=lambda finish: refuse())
        self._origin = name, number, batches, is_last

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._origin


def _arrive(name: str, *place: Any) -> Any:
    return _dataset(name)._lazy_batch(*place)


def refuse() -> NoReturn:
    raise rc.InvalidInputError(
        "a replay batch cannot be read or updated in a DataLoader worker, where it would go stale: "
        "pass the function as ReplayDataset(transform=...) instead of collate_fn"
    )
