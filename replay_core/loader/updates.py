"""Priority updates, written fields, acks and nacks that wait for a loader's next batch."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from replay_core.client.backend import Backend
from replay_core.errors import InvalidInputError, NotFoundError
from replay_core.jit import ReadOnly, kernel
from replay_core.limits import MAX_BATCH_ROWS, MIN_KEY
from replay_core.protocol.calls import NO_PRIORITIES, Action, FieldValues, Update
from replay_core.spec.arrays import to_numpy
from replay_core.spec.keys import as_keys, as_priorities, as_update
from replay_core.sync import Turn
from replay_core.waiting import Deadline

Result = TypeVar("Result")
_INT64 = np.dtype(np.int64)
_FLOAT64 = np.dtype(np.float64)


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


def _snapshot(value: Any) -> tuple[Any, bool]:
    """A value that later writes cannot change, and whether reading it might wait for a device."""
    if hasattr(value, "copy_to_host_async"):  # JAX: immutable, but a later call may be donated its buffer
        if value.is_ready() and next(iter(value.devices())).platform == "cpu":
            return to_numpy(value).copy(), False
        return _start_jax_copy(value), True
    if hasattr(value, "detach") and value.device.type != "cpu":  # torch
        return _CudaCopy(value) if value.is_cuda else value.detach().clone(), True
    if hasattr(value, "backing_device") and "CPU" not in value.backing_device:  # TensorFlow: immutable
        return value, True
    return value, False


class _Entry(NamedTuple):
    keys: Any
    priorities: Any
    action: Action
    is_on_device: bool
    fields: tuple[FieldValues, ...] = ()
    view: str = ""

    def for_table(self, table: str) -> Update:
        return Update(table, self.keys, self.priorities, self.action, self.fields, self.view)


@kernel
def _is_valid(keys: ReadOnly[int], priorities: ReadOnly[float]) -> bool:
    faults = 0
    for index in range(len(keys)):
        faults += int(keys[index] < MIN_KEY or not 0.0 <= priorities[index] < math.inf)
    return faults == 0


def _plain_update(keys: Any, priorities: Any) -> _Entry | None:
    """A shortcut for a batch's own keys with flat, valid priorities. It leaves all errors to `as_update`."""
    if type(keys) is not np.ndarray or type(priorities) is not np.ndarray:
        return None
    if keys.dtype != _INT64 or priorities.dtype.kind != "f" or keys.ndim != 1 or keys.shape != priorities.shape:
        return None
    keys = keys.copy()
    priorities = priorities.astype(_FLOAT64)
    if len(keys) > MAX_BATCH_ROWS or not _is_valid(keys, priorities):
        return None
    return _Entry(keys, priorities, Action.PRIORITIZE, False)


class PendingUpdates:
    """Updates in the order given. Those on the host are checked at once, those on a device when they are due.

    Any thread may `add`. The rest is called `in_turn`. An update stays here until the service has confirmed it.
    """

    def __init__(self, tables: Sequence[str], max_lag: int) -> None:
        self._tables = tables
        self._max_lag = max_lag
        self._entries: dict[int, _Entry] = {}
        self._numbers = itertools.count()
        self._sent: list[int] = []
        self._turn = Turn()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, keys: Any, priorities: Any) -> None:
        if (plain := _plain_update(keys, priorities)) is not None:
            self._entries[next(self._numbers)] = plain
            return
        on_device = False
        if type(keys) is not np.ndarray or type(priorities) is not np.ndarray:
            keys, keys_on_device = _snapshot(keys)
            priorities, priorities_on_device = _snapshot(priorities)
            on_device = keys_on_device or priorities_on_device
            if on_device and not keys_on_device:
                keys = to_numpy(keys, "keys").copy()
                as_keys(keys)
            if on_device and not priorities_on_device:
                given = to_numpy(priorities, "priorities")
                priorities = as_priorities(given, given.size).reshape(given.shape)
        if not on_device:
            keys, priorities = as_update(keys, priorities)
        self._entries[next(self._numbers)] = _Entry(keys, priorities, Action.PRIORITIZE, on_device)

    def add_lease_end(self, keys: Any, action: Action) -> None:
        keys, on_device = _snapshot(keys)
        if not on_device:
            keys = as_keys(keys).copy()
        self._entries[next(self._numbers)] = _Entry(keys, NO_PRIORITIES, action, on_device)

    def add_write(self, keys: np.ndarray, fields: tuple[FieldValues, ...], view: str) -> None:
        self._entries[next(self._numbers)] = _Entry(keys, NO_PRIORITIES, Action.WRITE, False, fields, view)

    def in_turn(self, deadline: Deadline, work: Callable[..., Result], *arguments: Any) -> Result:
        """One thread sends at a time, so that updates reach the table in the order given."""
        return self._turn.run(lambda: deadline.next_slice("another thread is using the loader"), work, *arguments)

    def due(self) -> list[Update]:
        """What must arrive before the next batch is drawn: all but the last `max_lag` priority updates."""
        return self._select(self._max_lag)

    def all(self) -> list[Update]:
        return self._select(0)

    def _select(self, lag: int) -> list[Update]:
        """A faulty update raises and is dropped; the others stay."""
        self._sent = []
        if not self._entries:
            return []
        entries = self._entries.copy()
        if lag:
            for number in [number for number, each in entries.items() if each.action == Action.PRIORITIZE][-lag:]:
                del entries[number]
        updates = []
        for number, entry in entries.items():
            if entry.is_on_device:
                entry = self._bring_to_host(number, entry)
            # Keys are unique within a service, so each table of a mix picks out its own and skips the rest.
            for table in self._tables:
                updates.append(entry.for_table(table))
        self._sent = list(entries)
        return updates

    def _bring_to_host(self, number: int, entry: _Entry) -> _Entry:
        try:
            if entry.action == Action.PRIORITIZE:
                keys, priorities = as_update(_fetched(entry.keys), _fetched(entry.priorities))
            else:
                keys = as_keys(_fetched(entry.keys))
                priorities = NO_PRIORITIES
        except Exception:
            del self._entries[number]
            raise
        self._entries[number] = _Entry(keys, priorities, entry.action, False)
        return self._entries[number]

    def confirm(self) -> None:
        """The updates that were last given out have arrived. Oldest first, so that a repeat can't undo a later one."""
        for number in self._sent:
            self._entries.pop(number, None)
        self._sent = []

    def send(self, backend: Backend, deadline: Deadline) -> None:
        """Deliver all updates."""
        if updates := self.all():
            try:
                backend.update(updates, deadline)
            except (InvalidInputError, NotFoundError):
                self.salvage(backend, deadline)
                raise
            self.confirm()

    def salvage(self, backend: Backend, deadline: Deadline) -> None:
        """After a refusal, send each update alone. One that is refused itself would be for ever, and is dropped."""
        for number in self._sent:
            if (entry := self._entries.get(number)) is not None:
                for table in self._tables:
                    with contextlib.suppress(InvalidInputError, NotFoundError):
                        backend.update([entry.for_table(table)], deadline)
                del self._entries[number]
        self._sent = []
