"""The contents of a table of `Steps`. The engine holds its lock around every call here."""

import weakref
from collections.abc import Callable, Sequence

import numpy as np

from replay_core.engine.bound.joining import InsertJoined, Joining
from replay_core.engine.contents import RELEASED_AT_ONCE, Contents, Rewrite, sizes_vary_in
from replay_core.engine.field_writes import NO_MEMORY_FOR_FIELDS, FieldWrite, as_stored, model_of, values_for_steps
from replay_core.engine.index import mutation
from replay_core.engine.index.arrays import StepSlots
from replay_core.engine.index.mutation import REFUSED
from replay_core.engine.index.state import TableState
from replay_core.engine.steps import appending, locating, streams, write_back
from replay_core.engine.steps.appending import NO_PRIORITY
from replay_core.engine.steps.reader import StepReader
from replay_core.engine.steps.single_steps import bind_single_steps
from replay_core.engine.steps.streams import MOST_CHUNK_BITS, MOST_CHUNK_BYTES, StepsState, Stream
from replay_core.engine.steps.write_back import ShortRows
from replay_core.errors import InvalidInputError, OutOfMemoryError, SignatureError
from replay_core.jit import keeping_gil, record_address
from replay_core.protocol.calls import NO_PRIORITIES, Update, Write, Written
from replay_core.spec.kinds import Steps, Transitions, check_same_returns, default_view_of
from replay_core.spec.signature import Field, Signature
from replay_core.spec.tree import describe
from replay_core.spec.views import parse_view
from replay_core.storage.items.layout import Layout
from replay_core.storage.pool.pages import grown, lazy_zeros
from replay_core.storage.pool.store import BlobStore
from replay_core.storage.steps.rows import RowFormat
from replay_core.storage.steps.stamped import StampedRows
from replay_core.storage.steps.step_columns import BRIEF_BYTES
from replay_core.storage.steps.views import ViewPlan

_BUCKETS = 2**16
_MOST_READERS = 32
_NO_MASK = np.empty(0, bool)
_LEAST_KEYS_RESERVED = 2**12
_SPARE_CHUNKS = 4  # enough for any one step
_MOST_BYTES_RESERVED = 2**23  # a kernel that needs more stops short, and is called again
_has_room = keeping_gil(appending.has_room_for_steps)
_insert_briefly = keeping_gil(appending.insert_steps)
_keys_briefly = keeping_gil(locating.keys_at)
_write_briefly = keeping_gil(write_back.write_fields)


class StepContents(Contents):
    """Streams of rows, from which a view cuts each item as it is read."""

    kind: Steps
    state: StepsState
    slots: StepSlots
    overhead = 32
    shares_data = True
    travels_as_columns = True

    def __init__(
        self, rows: RowFormat, signature: Signature, table: TableState, slots: StepSlots, store: BlobStore
    ) -> None:
        """`signature` is the table's."""
        self.rows = rows
        self.kind = rows.kind
        self.layouts = {}
        self.sizes_vary = sizes_vary_in(rows.layout)
        self._readers: dict[str, StepReader] = {}  # of the views that were last asked for
        self._transitions = ViewPlan(rows, signature, Transitions())  # all share it, so that a schedule costs little
        self._signature = signature
        self.obs_fields = tuple(name for name, field in rows.fields.items() if field.is_obs)
        self.slots = slots
        self._table = table
        self._store = store
        self.state = StepsState(
            table=table,
            store=store.state,
            stream_high=1,
            buckets=lazy_zeros(_BUCKETS, np.int32),
            row_bytes=rows.row_bytes,
            obs_start=rows.obs_start,
            refs_start=rows.layout.refs_start,
            obs_refs_start=rows.obs_refs_start,
            default_horizon=default_view_of(rows.kind).n_step,
            random=~table.random,
            new_priority=NO_PRIORITY,
        )
        self.chunk_bytes = max(min(rows.row_bytes << MOST_CHUNK_BITS, MOST_CHUNK_BYTES), rows.row_bytes)  # at most
        self.short_rows = ShortRows(self.state)
        self._switch_streams(np.zeros(16, Stream.dtype))
        weakref.finalize(self, streams.free_all_rings, self.state).atexit = False

    def _switch_streams(self, array: np.ndarray) -> None:
        self.state.streams = array
        self.streams = array

    def check_kind(self, layouts: Sequence[Layout]) -> None:
        for layout in layouts:
            if not layout.stream:
                raise InvalidInputError(
                    "it holds rc.Steps, as its first write has fixed. Write rc.Steps, and choose what a draw gives "
                    "with view="
                )
            check_same_returns(self.kind, layout.stream.default_view)

    def takes_rows(self, rows: RowFormat) -> bool:
        is_new = self.state.stream_high == 1  # after a clear, the first writer chooses anew how steps are stored
        if is_new and self.kind.default_view == rows.kind.default_view:
            return False
        if conflict := self.rows.conflict(rows):
            raise InvalidInputError(conflict)
        return True

    def insert(self, items: StampedRows, write: Write, layout_ids: np.ndarray, blob_ids: np.ndarray) -> Written:
        stamps = items.stamps
        count = len(stamps)
        envs = min(count, max(int(stamps[0]["envs"]), 1)) if count > 1 else 1
        priorities = write.priorities
        largest = -1.0
        if write.are_defaults and len(priorities):  # a step that waits gets the one of the moment that it is revealed
            largest = priorities[0]
            priorities = NO_PRIORITIES
        self.reserve_steps(count, envs)
        insert = _insert_briefly if count * self.rows.row_bytes <= BRIEF_BYTES else appending.insert_steps
        return Written(*insert(self.state, stamps, items.rows, blob_ids, priorities, largest))

    def bind_insert(self, layout: Layout) -> tuple[Joining, InsertJoined] | None:
        if self.kind.default_view is None or self.rows.layout.tracks:
            return None
        return bind_single_steps(self.state, self.rows, self.chunk_bytes, layout.signature)

    def reserve_steps(self, count: int, envs: int) -> None:
        """Make room for steps of so many envs. It suffices for at least the first."""
        chunks = _SPARE_CHUNKS + envs + 2 * count * self.rows.row_bytes // self.chunk_bytes
        chunk_bytes = min(chunks * self.chunk_bytes, max(_MOST_BYTES_RESERVED, _SPARE_CHUNKS * self.chunk_bytes))
        blobs = _SPARE_CHUNKS + 2 * count
        if _has_room(self.state, count, envs, blobs, chunk_bytes):
            return
        self.slots.reserve(count)
        self._reserve_keys(count)
        self.reserve_streams(envs)
        self._store.reserve(blobs, chunk_bytes)
        if self.rows.layout.tracks:
            self.slots.reserve_uses(self._store)

    def reserve_streams(self, count: int) -> None:
        high = self.state.stream_high
        if high + count > len(self.streams):
            self._switch_streams(grown(self.streams[:high], 2 * (high + count)))

    def _reserve_keys(self, count: int) -> None:
        """Reserve as many keys as the table has steps, so that it has few runs even beside other tables."""
        table = self._table
        if table.next_serial + count <= table.serial_limit:
            return
        reserved = max(count, self.slots.stored, _LEAST_KEYS_RESERVED)
        first_key = table.keys.next
        if table.serial_limit and self.slots.key_of(table.serial_limit) == first_key:  # the last run can go on
            first_key = self.slots.key_of(table.next_serial)
        table.keys.next = max(table.keys.next, first_key + reserved)
        self.slots.add_keys(first_key, reserved)

    def _reserve_copies(self, chunks: int) -> None:
        """Make room to change chunks that a reader has pinned."""
        if self._store.state.is_pinned:
            self._store.reserve(chunks + 1, (chunks + 1) * self.chunk_bytes)

    def end_episodes(self, ends: np.ndarray) -> None:
        self._reserve_copies(len(ends))
        if appending.end_episodes(self.state, ends) < len(ends):
            raise OutOfMemoryError("no memory to end an episode")

    def reader(self, view: str) -> StepReader:
        reader = self._readers.get(view)
        if reader is None:
            default = default_view_of(self.kind)
            shown = parse_view(view) if view else default
            plan = self._transitions if isinstance(shown, Transitions) else ViewPlan(self.rows, self._signature, shown)
            if len(self._readers) >= _MOST_READERS:
                del self._readers[next(iter(self._readers))]
            short_rows = self.short_rows if self.rows.mutable else None
            reader = self._readers[view] = StepReader(shown, plan, default.gamma, self.state, self._store, short_rows)
        return reader

    def plan_rewrite(self, update: Update) -> Callable[[], int]:
        view = self.reader(update.view)
        keys = update.keys
        writes = []
        for field in update.fields:
            stored = self.rows.mutable.get(field.name)
            if stored is None:
                raise InvalidInputError(
                    f"{describe(field.name)} cannot be written: rc.Steps(mutable=...) names {list(self.rows.mutable)}"
                )
            write, shape = view.plan_write(stored)
            mask = _NO_MASK
            if field.mask is not None and len(shape) > len(stored.spec.shape):
                if field.mask.shape != (len(keys), shape[0]):
                    raise SignatureError(f"the mask has shape {field.mask.shape}, expected {(len(keys), shape[0])}")
                mask = np.ascontiguousarray(field.mask).reshape(-1)
            elif self.short_rows.has_any(keys):
                self.short_rows.check_unmasked(view.state, keys, int(np.asarray(write.offsets).max()))
            if None in shape:
                lengths = self._measure_places(view, write, keys) // stored.place.size
                if len(mask):
                    lengths[~mask] = -1
                lengths = lengths.reshape(len(keys), *shape[: shape.index(None)])  # type: ignore[arg-type]
                shown = Field(shape, stored.spec.dtype)
                values, write.starts = values_for_steps(field, shown, keys, lengths)
            else:
                values = as_stored(field, len(keys), shape, stored.spec.dtype)
            writes.append((write, values, mask))

        def rewrite() -> int:
            live = 0
            for write, values, mask in writes:
                live = self._write_field(view, write, keys, values, mask)
            return live

        return rewrite

    def _measure_places(self, view: StepReader, write: FieldWrite, keys: np.ndarray) -> np.ndarray:
        """The bytes of a varying field at each of the keys' places; -1 for padding and dead keys."""
        sizes = np.full(len(keys) * len(write.offsets), -1, np.int64)
        write_back.measure_places(self.state, view.state, write, keys, sizes)
        return sizes

    def _write_field(
        self, view: StepReader, write: FieldWrite, keys: np.ndarray, values: np.ndarray, mask: np.ndarray
    ) -> int:
        """Write one field, and make room as that needs it. Returns how many keys were live."""
        chunks = 1
        while True:
            if places := len(write.starts):
                copies = min(places, self._store.state.live) if self._store.state.is_pinned else 0
                self._store.reserve(places + copies, len(values) + copies * self.chunk_bytes)
                self.slots.reserve_uses(self._store)
            live, had_room = write_back.write_field(self.state, view.state, write, keys, values, mask)
            if had_room:
                break
            if places:
                raise OutOfMemoryError(NO_MEMORY_FOR_FIELDS)
            chunks *= 16
            self._reserve_copies(min(chunks, _MOST_BYTES_RESERVED // self.chunk_bytes + 1))
        if len(write.offsets) > 1:
            self.short_rows.note_written(keys)
        return live

    def bind_rewrite(self, view: str, count: int, names: Sequence[str]) -> Rewrite | None:
        ready = self.reader(view)
        stored = [self.rows.mutable[name] for name in names if name in self.rows.mutable]
        if len(stored) < len(names) or any(None in field.spec.shape for field in stored):
            return None
        writes, shapes = zip(*map(ready.plan_write, stored))
        for write, shape, field in zip(writes, shapes, stored):
            write.model = id(model_of(shape, field.spec.dtype))
        addresses = np.array([record_address(write) for write in writes], np.int64)  # the view keeps the records

        def rewrite(keys: np.ndarray, values: tuple[object, ...]) -> int:
            if self.short_rows.has_any(keys):
                return REFUSED
            return _write_briefly(self.state, ready.state, addresses, _NO_MASK, keys, values)

        return rewrite

    def keys_at(self, places: np.ndarray) -> np.ndarray | None:
        keys = np.empty(len(places), np.int64)
        return keys if _keys_briefly(self._table, places, keys) else None

    def delete(self, keys: np.ndarray) -> int:
        table = self._table
        deleted = mutation.delete(table, keys)
        if not table.size + table.leased + table.waiting:
            self.evict(is_emptied=True)
        return deleted

    def emptied(self) -> "StepContents":
        new = StepContents(self.rows, self._signature, self._table, self.slots, self._store)
        self._cleared = TableState(store=self._store.state, uses=self.slots.uses)
        self.slots.empty()
        return new

    def release_some(self) -> bool:
        return streams.release_rows(self.state, self._cleared, RELEASED_AT_ONCE)

    def evict(self, *, is_emptied: bool) -> None:
        """Bring the table within its bounds, or empty it."""
        appending.evict_steps(self.state, is_emptied)
