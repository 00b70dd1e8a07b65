"""One moment of an engine, held while the engine goes on."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from replay_core.checkpoint.items import ItemsCopy
from replay_core.checkpoint.versions import VersionsCopy, copy_versions
from replay_core.engine.engine import Engine
from replay_core.engine.table import LiveTable
from replay_core.protocol.calls import Written
from replay_core.spec.settings import describe_table
from replay_core.spec.signature import Signature
from replay_core.storage.items.layout import Layout

if TYPE_CHECKING:
    from replay_core.checkpoint.steps import StepsCopy

COUNTERS = ("num_inserted", "num_sampled", "num_unique_sampled", "num_removed", "num_deleted_episodes")


@dataclass
class Snapshot:
    """All that a checkpoint is written from."""

    manifest: dict[str, Any]
    body: list[np.ndarray]  # the bytes of each table's slots and streams
    blobs: np.ndarray  # the store's, of which the marked ones stay as they are
    births: np.ndarray  # by blob id
    clock: int  # the store's, by which those are told
    marks: np.ndarray  # by blob id: whether an item uses it


@dataclass
class _Moment:
    """What is read under the engine's lock, beside the slots. The first three have an entry for each table."""

    states: list[dict[str, Any]]
    signatures: list[Signature | None]
    versions: list[VersionsCopy | None]
    blobs: np.ndarray
    births: np.ndarray
    clock: int
    blob_ids: int
    next_key: int
    writers_enrolled: int
    layouts: dict[int, Layout]
    receipts: list[tuple[int, tuple[int, Written]]]


@contextlib.contextmanager
def snapshot_of(engine: Engine) -> Iterator[Snapshot]:
    """Under the engine's lock this only copies the slots. While the store is pinned, no blob changes or is freed."""
    tables = list(engine.tables.values())
    store = engine.store
    reader = object()

    def freeze(kinds: list[type], copies: "list[ItemsCopy | StepsCopy]") -> _Moment | None:
        """None if a table has had its first steps since its copy was prepared."""
        if any(kind is not type(table.contents) for table, kind in zip(tables, kinds)):
            return None
        store.pin_for_save(reader)
        for copy in copies:
            copy.take()
        return _Moment(
            states=[_state_of(table) for table in tables],
            signatures=[table.signature for table in tables],
            versions=[copy_versions(table, engine.run_id) for table in tables],
            blobs=store.blobs,
            births=store.births,
            clock=store.state.clock,
            blob_ids=store.state.high,
            next_key=engine.next_key,
            writers_enrolled=engine.writers_enrolled,
            layouts=dict(sorted(engine.layouts.all.items())),
            receipts=list(engine.receipts.items()),
        )

    try:
        moment = None
        while moment is None:
            kinds = [type(table.contents) for table in tables]
            copies = [_prepare_copy(table) for table in tables]
            with engine.lock:
                moment = freeze(kinds, copies)
        marks = np.zeros(moment.blob_ids, np.bool_)
        body = []
        for copy, state, versions in zip(copies, moment.states, moment.versions):
            entry, parts = copy.finish(moment.layouts, moment.blobs, marks)
            state.update(entry)
            body += parts
            if versions is not None:
                state["read_ahead"] = versions.entry
                body.append(versions.by_slot.view(np.uint8))
        yield Snapshot(_manifest(tables, moment), body, moment.blobs, moment.births, moment.clock, marks)
    finally:
        store.unpin(reader)
        engine.tidier.run()


def _prepare_copy(table: LiveTable) -> "ItemsCopy | StepsCopy":
    if table.contents.kind is None:
        return ItemsCopy(table)
    from replay_core.checkpoint.steps import StepsCopy  # only programs with steps compile its kernels

    return StepsCopy(table)


def _manifest(tables: list[LiveTable], moment: _Moment) -> dict[str, Any]:
    return {
        "time": time.time(),
        "next_key": moment.next_key,
        "writers_enrolled": moment.writers_enrolled,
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
        **{name: getattr(state, name) for name in ("random", "num_expired", *COUNTERS)},
        "size": table.slots.stored,
        "slots": state.high - 1,
        "tallies": [(writer, tally.count) for writer, tally in table.tallies.items()],
        "limiter_inserts": counts.inserts,
        "limiter_samples": counts.samples - state.leased,
    }
