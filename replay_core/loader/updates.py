"""A loader's priority updates: made at once, or as snapshots for its client's queue."""

import functools
import math
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay_core.client.backlog import QueuedUpdate, UpdateOwner
from replay_core.client.state import ClientState
from replay_core.gate import run_locked
from replay_core.jit import ReadOnly, kernel
from replay_core.limits import MAX_BATCH_ROWS, MIN_KEY
from replay_core.protocol.calls import Update
from replay_core.spec.arrays import to_numpy
from replay_core.spec.keys import as_priorities, as_update

_INT64 = np.dtype(np.int64)
_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)
_MOST_KEYS_AT_ONCE = 2**13  # more are queued, and the engine takes them in pieces
_POLL_SECONDS = 5e-4  # a step on the CPU that ends this soon is cheaper to wait for than to come back to
_yield_core = getattr(os, "sched_yield", int)


class _CudaCopy:
    """A torch tensor on its way to the host. Reading it later would wait for all the work queued since, too."""

    def __init__(self, tensor: Any) -> None:
        import torch

        self._host = tensor.detach().to("cpu", non_blocking=True)
        self._done = torch.cuda.Event()
        self._done.record(torch.cuda.current_stream(tensor.device))

    def result(self) -> Any:
        self._done.synchronize()
        return self._host


def _fetched(value: Any) -> Any:
    return value.result() if isinstance(value, _CudaCopy) else value


def _start_jax_copy(array: Any) -> Any:
    import jax

    with jax.transfer_guard("allow"):
        if hasattr(jax, "set_mesh"):  # `copy` would run on that mesh, which may have other devices than the array
            array = jax.device_put(array, array.sharding, may_alias=False)
        else:
            array = array.copy()
        array.copy_to_host_async()
    return array


def _if_ready(value: Any, seconds: float) -> Any:
    """A JAX array on the CPU as NumPy's view of it, if it is computed within `seconds`. Anything else stays."""
    if not hasattr(value, "copy_to_host_async"):
        return value
    device, *others = value.devices()
    if device.platform != "cpu":
        return value
    end = time.perf_counter() + seconds
    while not value.is_ready():
        if time.perf_counter() >= end:
            return value
        _yield_core()
    is_shared = not others and value.dtype.kind != "V"  # with NumPy as it lies, which no transfer guard forbids
    return np.asarray(value) if is_shared else to_numpy(value)


def from_jax(keys: Any, priorities: Any, may_wait: bool) -> tuple[Any, Any]:
    """An update in the form that takes the quickest path: JAX's arrays as NumPy's, and keys in words as int64."""
    priorities = _if_ready(priorities, _POLL_SECONDS * may_wait)
    keys = _if_ready(keys, 0.0)
    if type(keys) is np.ndarray and keys.dtype == np.uint32 and keys.shape[-1:] == (2,) and keys.size < MAX_BATCH_ROWS:
        keys = keys[..., ::-1].copy().view(np.int64)[..., 0]
    return keys, priorities


def set_at_once(client: ClientState, tables: Sequence[str], keys: Any, priorities: Any) -> bool:
    """Update embedded tables now, if nothing is pending and the values are valid arrays on the host."""
    backlog = client.backlog
    if type(keys) is not np.ndarray or type(priorities) is not np.ndarray or backlog.entries or backlog.lagging:
        return False
    client.check_usable()
    engine: Any = client.backend.engine
    if priorities.dtype is _FLOAT32:
        priorities = priorities.astype(_FLOAT64)
    if keys.ndim > 1 and keys.shape == priorities.shape:
        keys = keys.ravel()
        priorities = priorities.ravel()
    try:
        for table in tables:
            set_priorities = engine.tables[table].set_priorities
            if len(keys) > _MOST_KEYS_AT_ONCE or run_locked(engine.lock, set_priorities, keys, priorities) < 0:
                return False
    except TypeError:  # the kernel takes only flat arrays of int64 and float64
        return False
    return True


def _snapshot(value: Any) -> tuple[Any, bool]:
    """A value that later writes cannot change, and whether reading it might wait for a device."""
    if hasattr(value, "copy_to_host_async"):  # JAX: immutable, but a later call may be donated its buffer
        return _start_jax_copy(value), True
    if hasattr(value, "detach") and value.device.type != "cpu":  # torch
        return _CudaCopy(value) if value.is_cuda else value.detach().clone(), True
    if hasattr(value, "backing_device") and "CPU" not in value.backing_device:  # TensorFlow: immutable
        return value, True
    return value, False


@kernel
def _is_valid(keys: ReadOnly[int], priorities: ReadOnly[float]) -> bool:
    faults = 0
    for index in range(len(keys)):
        faults += int(keys[index] < MIN_KEY or not 0.0 <= priorities[index] < math.inf)
    return faults == 0


def priority_update(owner: UpdateOwner, keys: Any, priorities: Any) -> QueuedUpdate:
    """A snapshot of an update. Values on the host are checked at once, and those on a device when they are due."""
    if type(keys) is np.ndarray and type(priorities) is np.ndarray:
        # A shortcut for a batch's own keys with flat, valid priorities. It leaves all errors to `as_update`.
        if keys.dtype == _INT64 and priorities.dtype.kind == "f" and keys.ndim == 1 and keys.shape == priorities.shape:
            keys = keys.copy()
            priorities = priorities.astype(_FLOAT64)
            if len(keys) <= MAX_BATCH_ROWS and _is_valid(keys, priorities):
                return QueuedUpdate(owner, [Update(table, keys, priorities) for table in owner.tables])
        return QueuedUpdate(owner, _on_host(owner, keys, priorities))
    keys, keys_on_device = _snapshot(keys)
    priorities, priorities_on_device = _snapshot(priorities)
    if not keys_on_device and not priorities_on_device:
        return QueuedUpdate(owner, _on_host(owner, keys, priorities))
    if not keys_on_device:
        keys = to_numpy(keys, "keys").copy()
        as_update(keys, 0.0)
    if not priorities_on_device:
        given = to_numpy(priorities, "priorities")
        priorities = as_priorities(given, given.size).reshape(given.shape)
    return QueuedUpdate(owner, (), functools.partial(_on_host, owner, keys, priorities))


def _on_host(owner: UpdateOwner, keys: Any, priorities: Any) -> list[Update]:
    """The checked update for each table. Keys are unique in a service, so each table of a mix picks out its own."""
    keys, priorities = as_update(_fetched(keys), _fetched(priorities))
    return [Update(table, keys, priorities) for table in owner.tables]
