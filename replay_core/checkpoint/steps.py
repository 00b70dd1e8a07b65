"""The slots and streams of a table of `Steps`, saved and restored. docs/reference/formats.md has the format."""

import numpy as np

from replay_core.checkpoint import step_kernels as kernels
from replay_core.checkpoint.files import CheckedReader, DamagedError
from replay_core.checkpoint.segments import check_status
from replay_core.checkpoint.step_kernels import SavedChunk, SavedStream
from replay_core.checkpoint.tables import Entry, FinishCopy, SavedTable, check_random
from replay_core.engine.index import mutation
from replay_core.engine.index.state import DRAWABLE, FREE, LEASED, SPARE_SLOTS, KeyRun, StepItem
from replay_core.engine.steps.contents import StepContents
from replay_core.engine.table import LiveTable
from replay_core.limits import MAX_TABLE_ITEMS, MIN_KEY, check_int
from replay_core.storage.items.layout import Layout, parse_layout
from replay_core.storage.pool.blobs import Blob
from replay_core.storage.pool.pages import lazy_zeros
from replay_core.storage.steps.rows import RowFormat


class SavedSteps(SavedTable):
    """A saved table of steps. Reading checks its keys and the bounds of its ring of slots, and `attach` the rest."""

    slot_dtype = StepItem.dtype
    _unused_keys: tuple[int, int] | None = None  # the first of those that it had reserved, and their number

    @staticmethod
    def _copy_slots(table: LiveTable, slots: np.ndarray, entry: Entry) -> FinishCopy:
        state = table.state
        steps = table.contents
        assert isinstance(steps, StepContents)
        slots.view(np.uint8)[:] = steps.slots.items[1 : state.high].view(np.uint8)
        streams = np.zeros(steps.state.stream_high - 1, SavedStream.dtype)
        chunks = np.empty(kernels.copy_streams(steps.state, streams), SavedChunk.dtype)
        kernels.copy_chunks(steps.state, chunks)
        all_runs = steps.slots.key_runs  # it is replaced, never changed
        serials = state.oldest_serial, state.next_serial
        has_leases = state.leased > 0
        entry["steps"] = {
            "row": steps.rows.layout.text,
            "capacity": len(steps.slots.items),
            "oldest_slot": state.oldest_slot,
            "streams": len(streams),
            "chunks": len(chunks),
            "random": steps.state.random,
        }
        if (unused := state.serial_limit - state.next_serial) > 0:
            entry["steps"]["unused_keys"] = [steps.slots.key_of(state.next_serial), unused]

        def finish(layouts: dict[int, Layout], blobs: np.ndarray, marks: np.ndarray) -> list[np.ndarray]:
            if has_leases:
                slots["stage"][slots["stage"] == LEASED] = DRAWABLE
            marks[chunks["blob"]] = True
            if steps.rows.layout.tracks:
                kernels.mark_rows(steps.state, streams, chunks, blobs, marks)
            runs = _runs_within(all_runs, *serials)
            entry["steps"]["key_runs"] = len(runs)
            return [slots, runs, streams, chunks]

        return finish

    def _read_slots(self, entry: Entry, reader: CheckedReader, next_key: int, layouts: list[Layout]) -> None:
        steps = entry["steps"]
        high = self._high
        self._rows = RowFormat(parse_layout(steps["row"]))
        self.layouts = [self._rows.layout]
        self._goal_random = check_random(steps["random"])
        capacity = check_int("capacity", steps["capacity"], max(high, SPARE_SLOTS), self.config.max_size + SPARE_SLOTS)
        self._oldest_slot = check_int("oldest_slot", steps["oldest_slot"], 1, capacity - 1)
        reader.expect((high - 1) * StepItem.dtype.itemsize)
        self._items = lazy_zeros(capacity, StepItem.dtype)
        reader.read(high - 1, StepItem.dtype, self._items[1:].view(np.uint8))
        has_wrapped = high == capacity
        count = np.count_nonzero(self._items["stage"][:high])
        if count != self.size or not (has_wrapped or self._oldest_slot + count == high):
            raise ValueError("a table's steps do not lie in a ring")
        self._key_runs, self._streams, self._chunks = (
            reader.read(check_int(name, steps[name], 0, MAX_TABLE_ITEMS), record.dtype)
            for name, record in (("key_runs", KeyRun), ("streams", SavedStream), ("chunks", SavedChunk))
        )
        if "unused_keys" in steps:
            first, unused = steps["unused_keys"]
            first = check_int("the first unused key", first, MIN_KEY, next_key)
            self._unused_keys = first, check_int("the unused keys", unused, 1, next_key - first)
        check_key_runs(self._key_runs, self.size, self._unused_keys[0] if self._unused_keys else next_key)

    def _largest_priority(self) -> float:
        items = self._items[: self._high]
        return items["priority"].max(where=items["stage"] != FREE, initial=0.0)

    def _attach_slots(self, table: LiveTable) -> None:
        steps = table.begin_steps(self._rows)
        state = table.state
        state.high = self._high
        state.oldest_slot = self._oldest_slot
        state.next_serial = self.size
        steps.slots.set_key_runs(self._key_runs, self.size)
        if self._unused_keys:
            steps.slots.add_keys(*self._unused_keys)
        steps.state.random = self._goal_random
        steps.reserve_streams(len(self._streams))
        what = f"the steps of table {table.name!r}"
        check_status(kernels.fill_streams(steps.state, self._streams, self._chunks), what)
        check_status(kernels.link_steps(steps.state, self._items, np.zeros(len(self._streams) + 1, np.int64)), what)
        if self._rows.layout.tracks:
            steps.slots.reserve_uses(table.store)
            if not kernels.hold_refs(steps.state, self._rows.layout.plan, Blob()):
                raise DamagedError(f"a step of table {table.name!r} does not follow its layout")
        steps.slots.adopt(self._items)

    def _remove_excess(self, table: LiveTable) -> None:
        if (table.store.blobs["uses"][self._chunks["blob"]] != 1).any():  # chunks are changed in place
            raise DamagedError(f"table {table.name!r} shares a chunk of its steps")
        state = table.state
        steps = table.contents
        assert isinstance(steps, StepContents)
        if state.max_times:
            times = self._items["times"][steps.slots.oldest_first()]
            mutation.delete(state, steps.slots.keys(all_stages=True)[times >= state.max_times])
        if self.size > state.max_size or state.nbytes > state.max_bytes:  # or the version would count a change
            steps.evict(is_emptied=False)
        if len(self._items) > state.max_size + SPARE_SLOTS:
            steps.slots.condense()


def _runs_within(runs: np.ndarray, start: int, end: int) -> np.ndarray:
    """The runs of the steps with these serials, which then count from 0."""
    bounds = np.append(runs["serial"], end).clip(start, end)
    clipped = np.empty_like(runs)
    clipped["serial"] = bounds[:-1] - start
    clipped["key"] = runs["key"] + bounds[:-1] - runs["serial"]
    return clipped[np.diff(bounds) > 0]


def check_key_runs(runs: np.ndarray, size: int, next_key: int) -> None:
    """Refuse runs that do not give each of `size` steps a key of its own, in ascending order."""
    serials = np.append(runs["serial"], size)
    keys = np.append(runs["key"], next_key)
    are_in_range = serials[0] == 0 and serials.min() == 0 and keys.min() >= MIN_KEY
    lengths = np.diff(serials)
    if not (are_in_range and (lengths > 0).all() and (lengths <= np.diff(keys)).all()):
        raise ValueError("a table of steps has malformed keys")
