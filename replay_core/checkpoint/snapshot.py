"""Writing one moment of a service's tables and variables, while the service goes on."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.checkpoint.kinds import saved_class
from replay_core.checkpoint.segments import SegmentIndex
from replay_core.checkpoint.tables import SavedTable
from replay_core.engine.table import LiveTable
from replay_core.engine.tables import Tables
from replay_core.engine.variables import Variables
from replay_core.storage.pool.blobs import NO_BLOB


def save_moment(
    tables: Tables, variables: Variables, segment_index: SegmentIndex, segment_path: Path, proceed: Callable[[], object]
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Write the blobs that no segment has yet. Returns the manifest and the body of the checkpoint.

    Under the tables' lock this only copies the slots. While the store is pinned, no blob changes or is freed.
    """
    store = tables.store
    reader = object()
    try:
        with _lock_when_prepared(tables) as prepared:
            store.pin_for_save(reader)
            copies = [saved.copy(table, room, tables.run_id) for table, saved, room in prepared]
            manifest: dict[str, Any] = {
                "time": time.time(),
                "next_key": tables.key_count.next,
                "writers_enrolled": tables.writers_enrolled,
                "row_ids": store.state.high,
                "tables": [entry for entry, _ in copies],
            }
            layouts = dict(sorted(tables.layouts.all.items()))
            receipts = list(tables.receipts.items())
            blobs = store.blobs
            births = store.births
            clock = store.state.clock
        marks = np.zeros(manifest["row_ids"], np.bool_)  # by blob id: whether an item uses it
        body = [part for _, finish in copies for part in finish(layouts, blobs, marks)]
        marks[NO_BLOB] = False
        segment_index.save(blobs, births, clock, marks, segment_path, proceed)
    finally:
        store.unpin(reader)
        tables.tidy()
    manifest["layouts"] = [layout.text for layout in layouts.values()]
    manifest["receipts"] = [(session, serial, *written) for session, (serial, written) in receipts]
    manifest["segments"] = [segment._asdict() for segment in segment_index.segments]
    body.append(segment_index.homes)
    for name, (version, stamp, packed) in variables.newest.copy().items():
        assert packed is not None
        entry = {"name": name, "version": version, "stamp": stamp, "layout": packed.layouts[0].text}
        manifest.setdefault("variables", []).append({**entry, "blobs": len(packed.lengths), "size": len(packed.data)})
        body += [packed.lengths.view(np.uint8), packed.data]
    return manifest, body


@contextlib.contextmanager
def _lock_when_prepared(tables: Tables) -> Iterator[list[tuple[LiveTable, type[SavedTable], np.ndarray]]]:
    """Take the lock, and give each table with its class and room for a copy of its slots.

    Getting those may compile kernels and fault pages in, for which no call must wait. So it is done before the lock is
    taken, and done again if a table has meanwhile had its first steps, or outgrown its room.
    """
    while True:
        hold_steps = _which_hold_steps(tables)
        classes = list(map(saved_class, hold_steps))
        prepared = [(table, saved, _prepare_room(table, saved)) for table, saved in zip(tables.values(), classes)]
        with tables.lock:
            has_room = all(table.state.high - 1 <= len(room) for table, _, room in prepared)
            if has_room and _which_hold_steps(tables) == hold_steps:
                yield prepared
                return


def _which_hold_steps(tables: Tables) -> list[bool]:
    return [table.contents.kind is not None for table in tables.values()]


def _prepare_room(table: LiveTable, saved: type[SavedTable]) -> np.ndarray:
    """An array for as many slots as the table has room for. Only the pages for those in use are faulted in."""
    room = np.empty(len(table.slots.items), saved.slot_dtype)
    room[: table.state.high].view(np.uint8)[:] = 0
    return room
