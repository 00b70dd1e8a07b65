"""The steps of one table. The engine holds its lock around every call here."""

import functools
import weakref
from collections.abc import Callable

import numpy as np

from replay_core.engine.index.arrays import Condensing, Slots
from replay_core.engine.index.state import RETIRED, TableState
from replay_core.engine.sampling import HEAD, SLOT
from replay_core.engine.steps import streams, view_kernels
from replay_core.engine.steps.intake import has_room_for_steps, insert_steps
from replay_core.engine.steps.nodes import NodeFormat
from replay_core.engine.steps.short_rows import ShortRows
from replay_core.engine.steps.streams import POSITION_MASK, StepsState, Stream
from replay_core.engine.steps.view_kernels import FieldWrite
from replay_core.engine.steps.views import ReadyView, Views
from replay_core.errors import InvalidInputError, OutOfMemoryError
from replay_core.storage.buffers import allocate
from replay_core.storage.cutters import STORED_PREFIX, check_returns
from replay_core.storage.layout import Layout
from replay_core.storage.packed import ItemView
from replay_core.storage.pages import grown, lazy_zeros
from replay_core.storage.reading import check_batch_bytes
from replay_core.storage.service_store import ServiceStore
from replay_core.sync import complete

_BUCKETS = 2**16
_MOST_NODES_LISTED = 2**15
_NODES_A_STEP = 3  # its own, its episode's first, and a copy of the last episode's last


class StepStore:
    def __init__(self, nodes: NodeFormat, layout_id: int, table: TableState, slots: Slots, store: ServiceStore) -> None:
        """`layout_id` is the engine's for the nodes."""
        self.nodes = nodes
        self.views = Views(nodes)
        self._slots = slots
        self._store = store
        self.state = StepsState(
            table=table,
            stream_high=1,
            buckets=lazy_zeros(_BUCKETS, np.int32),
            node_layout=layout_id,
            version_offset=nodes.version_offset,
            random=~table.random,
        )
        self._short_rows = ShortRows(self.state)
        self.has_room = functools.partial(has_room_for_steps, self.state)
        self._switch_streams(np.zeros(16, Stream.dtype))
        self._switch_later(np.zeros(0, np.int32))
        weakref.finalize(self, streams.free_buffers, self.state).atexit = False

    @property
    def is_new(self) -> bool:
        """Whether it has never held a step."""
        return self.state.stream_high == 1

    def emptied(self) -> "StepStore":
        """A new store for the same kind of steps."""
        return StepStore(self.nodes, self.state.node_layout, self.state.table, self._slots, self._store)

    def _switch_streams(self, array: np.ndarray) -> None:
        self.state.streams = array
        self.streams = array

    def _switch_later(self, array: np.ndarray) -> None:
        self.state.later = array
        self._later = array

    def inserter_for(self, transition: Layout) -> Callable[..., int]:
        """`insert_steps` for a writer's steps. Their fields have been checked against the table's."""
        nodes = self.nodes if transition.text == self.nodes.transition.text else NodeFormat(transition)
        if conflict := self.nodes.conflict(nodes):
            raise InvalidInputError(conflict)
        return functools.partial(insert_steps, self.state, nodes.intake)

    def reserve(self, count: int) -> None:
        """Make room for `count` more steps, once the table has slots for them."""
        high = self.state.stream_high
        if high + count > len(self.streams):
            complete(self._switch_streams, grown(self.streams[:high], 2 * (high + count)))
        if len(self._later) < len(self._slots.items):
            used = self._later[: self.state.table.high]
            complete(self._switch_later, grown(used, len(self._slots.items)))

    def room_for(self, count: int) -> tuple[int, int]:
        """The blobs, and their bytes, that so many steps may add."""
        return _NODES_A_STEP * count, _NODES_A_STEP * count * self.nodes.intake.node_bytes

    def end_episodes(self, ends: np.ndarray) -> None:
        if self._store.state.frozen:
            self._store.reserve(*self.room_for(len(ends)))
        if not streams.end_episodes(self.state, ends):
            raise OutOfMemoryError("no memory to end an episode")

    def cut(self, view: ReadyView, found: np.ndarray, count: int, keys: np.ndarray) -> ItemView:
        """The first `count` steps in `found`, as the view shows them. `keys` are those of the whole batch."""
        store = self._store
        nbytes = count * view.state.head_bytes
        check_batch_bytes(nbytes)
        store.reserve_ids(count)
        scratch = allocate(nbytes)
        if view.shows_all and count:
            self._describe_stored(
                found[SLOT, :count], np.ndarray(count, STORED_PREFIX, scratch, 0, view.state.head_bytes)
            )
        cutter = view.state.cutter
        cutter.has_overflowed = False
        if self.nodes.mutable and not cutter.is_transition:
            self._short_rows.note_read(view.state, keys)
        disk = store.disk
        if disk is None:
            view_kernels.cut_found(self.state, view.state, found, count, scratch)
        else:
            started = disk.start_read()
            if disk.is_cold:
                disk.request_blobs(store.blobs, self.nodes_around(view, found, count))
            view_kernels.cut_found(self.state, view.state, found, count, scratch)
            disk.end_read(started)
        check_returns(cutter)
        return ItemView(store.blobs, found[HEAD, :count], view.layouts, owner=scratch)

    def nodes_around(self, view: ReadyView, found: np.ndarray, count: int) -> np.ndarray:
        """The ids of the nodes that `cut` would read, or of many of them."""
        ids = np.empty(_MOST_NODES_LISTED, np.int32)
        return ids[: view_kernels.list_nodes(self.state, view.state, found, count, ids)]

    def list_changed(self, view: str, version: int, found: np.ndarray, listed: int) -> int:
        return view_kernels.list_changed(self.state, self.views.get(view).state, version, found, listed)

    def check_unmasked(self, view: str, write: FieldWrite, keys: np.ndarray) -> None:
        self._short_rows.check_unmasked(self.views.get(view).state, keys, int(np.asarray(write.offsets).max()))

    def write_field(self, view: str, write: FieldWrite, keys: np.ndarray, *rows: np.ndarray) -> tuple[int, bool]:
        written = view_kernels.write_field(self.state, self.views.get(view).state, write, keys, *rows)
        if len(write.offsets) > 1:
            self._short_rows.note_written(keys)
        return written

    def _describe_stored(self, slots: np.ndarray, out: np.ndarray) -> None:
        items = self._slots.items[slots]
        own = self.streams[items["layout"]]
        out["stream"] = own["name"]
        out["position"] = own["oldest"] + ((items["head"] - own["oldest"]) & POSITION_MASK)
        out["deleted"] = items["older"] == RETIRED

    def condense(self, plan: Condensing) -> None:
        later = lazy_zeros(len(plan.items), np.int32)
        by_arrival = np.argsort(plan.items["key"][1 : plan.high], kind="stable").astype(np.int32) + 1

        def carry_out() -> None:
            plan.carry_out()
            self._switch_later(later)
            streams.link_steps(self.state, by_arrival)

        complete(carry_out)

    def release_nodes(self, remains: TableState, most_blobs: int) -> bool:
        return streams.release_nodes(self.state, remains, most_blobs)

    def clear(self) -> None:
        streams.evict_all(self.state)
