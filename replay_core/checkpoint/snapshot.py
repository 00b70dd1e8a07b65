"""One moment of an engine, held while the engine goes on."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_core.checkpoint import kernels
from replay_core.checkpoint.kernels import SavedSlot
from replay_core.engine.engine import Engine
from replay_core.engine.table import LiveTable
from replay_core.protocol.calls import Written
from replay_core.spec.settings import describe_table
from replay_core.spec.signature import Signature
from replay_core.storage.blobs import free_deferred
from replay_core.storage.layout import Layout

COUNTERS = ("num_inserted", "num_sampled", "num_unique_sampled", "num_removed", "num_deleted_episodes")
_FREES_AT_ONCE = 2048


@dataclass
class Snapshot:
    manifest: dict[str, Any]
    slots: list[np.ndarray]  # of each table
    blobs: np.ndarray  # the store's, of which the marked ones stay as they are
    generations: np.ndarray  # by blob id
    marks: np.ndarray  # by blob id: whether an item uses it


@dataclass
class _Moment:
    """What is read under the engine's lock. The first three have an entry for each table."""

    slots: list[np.ndarray]
    states: list[dict[str, Any]]
    signatures: list[Signature | None]
    blobs: np.ndarray
    generations: np.ndarray
    blob_ids: int
    next_key: int
    layouts: list[Layout]
    receipts: list[tuple[int, tuple[int, Written]]]


@contextlib.contextmanager
def snapshot_of(engine: Engine) -> Iterator[Snapshot]:
    """Under the engine's lock this only copies the slots. Blobs are immutable, so it is enough that none is freed."""
    tables = list(engine.tables.values())
    store = engine.store
    buffers = [_copy_slots(table, np.empty(0, SavedSlot.dtype)) for table in tables]  # to fault the pages in

    def freeze() -> _Moment:
        store.state.frozen = True
        store.state.counts_reuse = True
        return _Moment(
            slots=[_copy_slots(table, buffer)[: table.state.high - 1] for table, buffer in zip(tables, buffers)],
            states=[_state_of(table) for table in tables],
            signatures=[table.signature for table in tables],
            blobs=store.blobs,
            generations=store.generations,
            blob_ids=store.state.high,
            next_key=engine.next_key,
            layouts=list(engine.layouts.all),
            receipts=list(engine.receipts.items()),
        )

    try:
        moment = engine.lock.run(freeze)
        buffers.clear()
        marks = np.zeros(moment.blob_ids, np.bool_)
        for slots in moment.slots:
            kernels.mark_blobs(slots, moment.blobs, engine.layouts.plans, marks)
        yield Snapshot(_manifest(tables, moment), moment.slots, moment.blobs, moment.generations, marks)
    finally:
        engine.lock.run(setattr, store.state, "frozen", False)
        while store.state.deferred_frees:
            engine.lock.run(free_deferred, store.state, _FREES_AT_ONCE)
            time.sleep(1e-4)  # locks are not fair: without a pause, no waiter would get its turn


def _copy_slots(table: LiveTable, buffer: np.ndarray) -> np.ndarray:
    """Returns `buffer`, or a larger one."""
    items = table.slots.items
    used = items[1 : table.state.high]
    if len(used) > len(buffer):
        buffer = np.empty(len(items), SavedSlot.dtype)  # pages count only once they are used
    kernels.copy_slots(used, buffer)
    return buffer


def _manifest(tables: list[LiveTable], moment: _Moment) -> dict[str, Any]:
    return {
        "time": time.time(),
        "next_key": moment.next_key,
        "row_ids": moment.blob_ids,
        "layouts": [layout.text for layout in moment.layouts],
        "receipts": [(session, serial, *written) for session, (serial, written) in moment.receipts],
        "tables": [
            {"settings": describe_table(table.config, signature), **state}
            for table, signature, state in zip(tables, moment.signatures, moment.states)
        ],
    }


def _state_of(table: LiveTable) -> dict[str, Any]:
    """Leased items are saved as if they had not been drawn."""
    state = table.state
    counts = table.admission.counts()
    return {
        **{name: getattr(state, name) for name in ("free_slot", "random", "num_expired", *COUNTERS)},
        "size": table.size,
        "slots": state.high - 1,
        "limiter_inserts": counts.inserts,
        "limiter_samples": counts.samples - state.leased,
    }
