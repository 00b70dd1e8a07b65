"""One moment of an engine, held while the engine goes on."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_core.engine.checkpoint.settings import describe_table
from replay_core.engine.engine import Engine
from replay_core.engine.table import LiveTable
from replay_core.kernels import checkpoints as kernels
from replay_core.kernels.checkpoints import SLOT
from replay_core.kernels.rows import thaw

COUNTERS = ("num_inserted", "num_sampled", "num_unique_sampled", "num_removed", "num_deleted_episodes")
_THAW_ROWS = 2048


@dataclass
class Snapshot:
    manifest: dict[str, Any]
    slots: list[np.ndarray]  # of each table
    rows: np.ndarray  # the store's row table, in which the marked rows stay as they are
    generations: np.ndarray  # by row id
    marks: np.ndarray  # by row id: whether an item uses it


@contextlib.contextmanager
def snapshot_of(engine: Engine) -> Iterator[Snapshot]:
    """Under the engine's lock this only copies the slots. Rows are immutable, so it is enough that none is freed."""
    tables, store = list(engine.tables.values()), engine.store
    slots = [_copy_slots(table, np.empty(0, SLOT)) for table in tables]  # a rehearsal, to fault the pages in

    def freeze() -> tuple[Any, ...]:
        store.state.frozen = store.state.counts_reuse = 1
        copies = [_copy_slots(table, buffer) for table, buffer in zip(tables, slots)]
        states = [_state_of(table) for table in tables]
        signatures = [table.signature for table in tables]
        of_store = store.table, store.generations, store.state.high
        return copies, states, signatures, of_store, engine.next_key, engine.layouts.all[:], [*engine.receipts.items()]

    try:
        slots, states, signatures, (rows, generations, high), next_key, layouts, receipts = engine.lock.run(freeze)
        slots, marks = [each[: state["slots"]] for each, state in zip(slots, states)], np.zeros(high, np.bool_)
        for each in slots:
            kernels.mark_rows(each.ctypes.data, len(each), rows.ctypes.data, engine.layouts.plans.ctypes.data, marks)
        manifest = {
            "time": time.time(),
            "next_key": next_key,
            "row_ids": high,
            "layouts": [layout.text for layout in layouts],
            "receipts": [(lane, serial, *written) for lane, (serial, written) in receipts],
            "tables": [
                {"settings": describe_table(table.config, signature), **state}
                for table, signature, state in zip(tables, signatures, states)
            ],
        }
        yield Snapshot(manifest, slots, rows, generations, marks)
    finally:
        engine.lock.run(setattr, store.state, "frozen", 0)
        while store.state.limbo:
            engine.lock.run(thaw, store.address, _THAW_ROWS)
            time.sleep(1e-4)  # locks are not fair: without a pause, no waiter would get its turn


def _copy_slots(table: LiveTable, buffer: np.ndarray) -> np.ndarray:
    items = table.items
    count = min(table.state.high, len(items)) - 1
    if count > len(buffer):
        buffer = np.empty(len(items), SLOT)  # pages count only once they are used
    kernels.copy_slots(items.ctypes.data, count, buffer.ctypes.data)
    return buffer


def _state_of(table: LiveTable) -> dict[str, Any]:
    """Leased items are saved as if they had not been drawn."""
    state, counts = table.state, table.counts()
    return {
        **{name: getattr(state, name) for name in ("free_slot", "random", "num_expired", *COUNTERS)},
        "size": table.size,
        "slots": state.high - 1,
        "limiter_inserts": counts.inserts,
        "limiter_samples": counts.samples - state.leased,
    }
