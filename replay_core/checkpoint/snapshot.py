"""One moment of an engine, held while the engine goes on."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from replay_core.checkpoint import kernels
from replay_core.checkpoint.kernels import SavedSlot
from replay_core.engine.engine import Engine
from replay_core.engine.intake_kernels import Receipt
from replay_core.engine.table import LiveTable
from replay_core.spec.settings import describe_table
from replay_core.spec.signature import Signature
from replay_core.storage.layout import Layout
from replay_core.storage.packed import plans_of

if TYPE_CHECKING:
    from replay_core.checkpoint.steps import StepsCopy

COUNTERS = ("num_inserted", "num_sampled", "num_unique_sampled", "num_removed", "num_deleted_episodes")


@dataclass
class Snapshot:
    manifest: dict[str, Any]
    body: list[np.ndarray]  # the bytes of each table's slots and streams
    blobs: np.ndarray  # the store's, of which the marked ones stay as they are
    births: np.ndarray  # by blob id
    clock: int  # the store's, by which those are told
    marks: np.ndarray  # by blob id: whether an item uses it
    has_new_codecs: bool  # some that format 2 lacks


@dataclass
class _Moment:
    """What is read under the engine's lock. The first four have an entry for each table."""

    slots: list[np.ndarray]
    steps: "list[StepsCopy | None]"
    states: list[dict[str, Any]]
    signatures: list[Signature | None]
    blobs: np.ndarray
    births: np.ndarray
    clock: int
    blob_ids: int
    next_key: int
    layouts: dict[int, Layout]
    receipts: list[tuple[int, tuple[int, Receipt]]]


@contextlib.contextmanager
def snapshot_of(engine: Engine) -> Iterator[Snapshot]:
    """Under the engine's lock this only copies the slots. While the store is pinned, no blob changes or is freed."""
    tables = list(engine.tables.values())
    store = engine.store
    reader = object()
    buffers = [_copy_slots(table, np.empty(0, SavedSlot.dtype)) for table in tables]  # to fault the pages in

    def freeze() -> _Moment:
        store.pin_for_save(reader)
        return _Moment(
            slots=[_copy_slots(table, buffer)[: table.state.high - 1] for table, buffer in zip(tables, buffers)],
            steps=[_copy_steps(table) for table in tables],
            states=[_state_of(table) for table in tables],
            signatures=[table.signature for table in tables],
            blobs=store.blobs,
            births=store.births,
            clock=store.state.clock,
            blob_ids=store.state.high,
            next_key=engine.next_key,
            layouts=dict(sorted(engine.layouts.all.items())),
            receipts=list(engine.receipts.items()),
        )

    try:
        moment = engine.lock.run(freeze)
        buffers.clear()
        marks = np.zeros(moment.blob_ids, np.bool_)
        body = []
        layouts = list(moment.layouts.values())
        for slots, steps in zip(moment.slots, moment.steps):
            body.append(slots.view(np.uint8))
            if steps is None:
                _renumber_layouts(slots, list(moment.layouts))
                kernels.mark_blobs(slots, moment.blobs, plans_of(layouts), marks)
            else:
                steps.mark_blobs(moment.blobs, marks)
                body += steps.body()
        has_new_codecs = any(layout.has_new_codecs for layout in layouts)
        yield Snapshot(
            _manifest(tables, moment), body, moment.blobs, moment.births, moment.clock, marks, has_new_codecs
        )
    finally:
        store.unpin(reader)
        engine.tidier.run()


def _renumber_layouts(slots: np.ndarray, numbers: list[int]) -> None:
    """The engine's ascending `numbers` may have gaps, and a manifest's have none."""
    if numbers and numbers[-1] >= len(numbers):
        slots["layout"] = np.searchsorted(numbers, slots["layout"])


def _copy_steps(table: LiveTable) -> "StepsCopy | None":
    if table.steps is None:
        return None
    from replay_core.checkpoint.steps import StepsCopy  # only programs with steps compile its kernels

    return StepsCopy(table, table.steps)


def _copy_slots(table: LiveTable, buffer: np.ndarray) -> np.ndarray:
    """Returns `buffer`, or a larger one."""
    items = table.slots.items
    used = items[1 : table.state.high]
    if len(used) > len(buffer):
        buffer = np.empty(len(items), SavedSlot.dtype)  # pages count only once they are used
    kernels.copy_slots(used, buffer)
    return buffer


def _manifest(tables: list[LiveTable], moment: _Moment) -> dict[str, Any]:
    for state, steps in zip(moment.states, moment.steps):
        if steps is not None:
            state["steps"] = steps.entry
    return {
        "time": time.time(),
        "next_key": moment.next_key,
        "row_ids": moment.blob_ids,
        "layouts": [layout.text for layout in moment.layouts.values()],
        "receipts": [(session, serial, each.first_key, each.inserted) for session, (serial, each) in moment.receipts],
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
        "size": table.size + state.waiting + state.retired,
        "slots": state.high - 1,
        "holds_items": table.holds_items,
        "limiter_inserts": counts.inserts,
        "limiter_samples": counts.samples - state.leased,
    }
