"""Priority updates that wait for a loader's next batch."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay_core.engine.calls import Update
from replay_core.structure.arrays import to_numpy
from replay_core.structure.keys import as_keys, as_priorities, as_update


class _CudaCopy:
    """A torch tensor on its way to the host. Reading it later would wait for all the work queued since, too."""

    def __init__(self, tensor: Any) -> None:
        import torch

        self._host, self._done = tensor.detach().to("cpu", non_blocking=True), torch.cuda.Event()
        self._done.record(torch.cuda.current_stream(tensor.device))

    def result(self) -> Any:
        self._done.synchronize()
        return self._host


def _fetched(value: Any) -> Any:
    return value.result() if isinstance(value, _CudaCopy) else value


def _snapshot(value: Any) -> tuple[Any, bool]:
    """A value that later writes cannot change, and whether reading it might wait for a device."""
    if hasattr(value, "copy_to_host_async"):  # JAX: immutable, but a later call may be donated its buffer
        if value.is_ready() and next(iter(value.devices())).platform == "cpu":
            return np.array(value), False
        value = value.copy()
        value.copy_to_host_async()
        return value, True
    if hasattr(value, "detach") and value.device.type != "cpu":  # torch
        return _CudaCopy(value) if value.is_cuda else value.detach().clone(), True
    if hasattr(value, "backing_device") and "CPU" not in value.backing_device:  # TensorFlow: immutable
        return value, True
    return value, False


class PendingUpdates:
    """Updates in the order given. Those on the host are checked at once, those on a device when they are due."""

    def __init__(self, tables: Sequence[str]) -> None:
        self._tables = tables
        self._entries: list[tuple[Any, Any, bool]] = []
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, keys: Any, priorities: Any) -> None:
        on_device = False
        if type(keys) is not np.ndarray or type(priorities) is not np.ndarray:
            (keys, keys_on_device), (priorities, priorities_on_device) = _snapshot(keys), _snapshot(priorities)
            on_device = keys_on_device or priorities_on_device
            if on_device:
                if not keys_on_device:
                    keys = to_numpy(keys, "keys").copy()
                    as_keys(keys)
                if not priorities_on_device:
                    given = to_numpy(priorities, "priorities")
                    priorities = as_priorities(given, given.size).reshape(given.shape)
        if not on_device:
            keys, priorities = as_update(keys, priorities)
        with self._lock:
            self._entries.append((keys, priorities, on_device))

    def take(self, lag: int) -> list[Update]:
        """Remove and return all updates but the last `lag`. A faulty one raises and is dropped; the others stay."""
        with self._lock:
            entries = self._entries
            due = max(len(entries) - lag, 0)
            for index in range(due):
                if entries[index][2]:
                    try:
                        entries[index] = *as_update(_fetched(entries[index][0]), _fetched(entries[index][1])), False
                    except Exception:
                        del entries[index]
                        raise
            self._entries = entries[due:]
        # Keys are unique within a service, so each table of a mix picks out its own and skips the rest.
        return [Update(table, keys, priorities) for keys, priorities, _ in entries[:due] for table in self._tables]

    def put_back(self, updates: Sequence[Update]) -> None:
        """Undo a `take` whose updates may not have arrived."""
        with self._lock:
            self._entries[:0] = [(keys, priorities, False) for _, keys, priorities, _ in updates[:: len(self._tables)]]
