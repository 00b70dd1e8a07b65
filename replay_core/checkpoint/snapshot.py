"""Writing one moment of an engine, while the engine goes on."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.checkpoint.items import SavedItems
from replay_core.checkpoint.segments import SegmentIndex
from replay_core.checkpoint.tables import SavedTable
from replay_core.engine.engine import Engine
from replay_core.engine.table import LiveTable
from replay_core.storage.pool.blobs import NO_BLOB


def save_moment(
    engine: Engine, segment_index: SegmentIndex, segment_path: Path, proceed: Callable[[], object]
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Write the blobs that no segment has yet. Returns the manifest and the body of the checkpoint.

    Under the engine's lock this only copies the slots. While the store is pinned, no blob changes or is freed.
    """
    tables = list(engine.tables.values())
    rooms = list(map(_prepare_room, tables))
    store = engine.store
    reader = object()
    try:
        with engine.lock:
            store.pin_for_save(reader)
            copies = [_format_of(table).copy(table, room, engine.run_id) for table, room in zip(tables, rooms)]
            manifest: dict[str, Any] = {
                "time": time.time(),
                "next_key": engine.next_key,
                "writers_enrolled": engine.writers_enrolled,
                "row_ids": store.state.high,
                "tables": [entry for entry, _ in copies],
            }
            layouts = dict(sorted(engine.layouts.all.items()))
            receipts = list(engine.receipts.items())
            blobs = store.blobs
            births = store.births
            clock = store.state.clock
        marks = np.zeros(manifest["row_ids"], np.bool_)  # by blob id: whether an item uses it
        body = [part for _, finish in copies for part in finish(layouts, blobs, marks)]
        marks[NO_BLOB] = False
        segment_index.save(blobs, births, clock, marks, segment_path, proceed)
    finally:
        store.unpin(reader)
        engine.tables.tidy()
    manifest["layouts"] = [layout.text for layout in layouts.values()]
    manifest["receipts"] = [(session, serial, *written) for session, (serial, written) in receipts]
    manifest["segments"] = [segment._asdict() for segment in segment_index.segments]
    body.append(segment_index.homes)
    for name, (version, stamp, packed) in engine.variables.newest.copy().items():
        assert packed is not None
        entry = {"name": name, "version": version, "stamp": stamp, "layout": packed.layouts[0].text}
        manifest.setdefault("variables", []).append({**entry, "blobs": len(packed.lengths), "size": len(packed.data)})
        body += [packed.lengths.view(np.uint8), packed.data]
    return manifest, body


def _format_of(table: LiveTable) -> type[SavedTable]:
    if table.contents.kind is None:
        return SavedItems
    from replay_core.checkpoint.steps import SavedSteps  # only programs with steps compile its kernels

    return SavedSteps


def _prepare_room(table: LiveTable) -> np.ndarray:
    """For the copy of its slots. The pages are faulted in now, so that no call waits for that."""
    saved = _format_of(table)
    room = saved.room_for(table)
    room[: table.state.high * saved.slot_dtype.itemsize] = 0
    return room
