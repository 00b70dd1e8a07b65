"""Staging a trajectory writer's items, and turning them into blobs on the sender's thread."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from replay_core.client.state import ClientState
from replay_core.gate import gated
from replay_core.protocol.calls import NO_PRIORITIES, Admission
from replay_core.spec import arrays
from replay_core.storage.codecs.coded_stacks import CodedStacks
from replay_core.storage.codecs.stacks import StackWriter
from replay_core.storage.items.packed import NO_INT32, ItemView
from replay_core.storage.pool.store import BlobStore
from replay_core.writers.sender import Sender
from replay_core.writers.trajectory.history import Cell, CellKind
from replay_core.writers.trajectory.items import ItemPlan, measure
from replay_core.writers.trajectory.steps import KeptSteps

Item = tuple[ItemPlan, list[Cell], float | None]  # the last is the priority

_BATCH_ITEMS = 1024
_BATCH_BYTES = 2**21
# What the Python objects of a waiting item cost, roughly.
_CELL_BYTES = 8
_ITEM_BYTES = 256


class TrajectorySender(Sender):
    """Holds a trajectory writer's items until its thread has stored their cells and sent them.

    A cell gets its blobs when the first item that uses it is packed, and keeps them until it is retired. Such cells
    travel with the items staged before them, so no item outlives its blobs and no cell is stored twice.
    """

    def __init__(
        self,
        client: ClientState,
        writer: object,
        steps: KeptSteps,
        admission: Admission,
        max_buffer_bytes: int,
        flush_interval: float,
        timeout: float | None,
    ) -> None:
        self._steps = steps
        self._items: list[Item] = []
        self._submitted = 0  # items in all
        self._item_bytes = 0
        self._overhead = 0
        self._coders: dict[object, tuple[CellKind, StackWriter | CodedStacks]] = {}  # by column
        super().__init__(client, writer, admission, max_buffer_bytes, flush_interval, timeout)
        self._batch_bytes = min(_BATCH_BYTES, self.max_buffer_bytes // 4)

    def add(self, item: Item) -> None:
        """Stage an item. Call it through `stage`. One `append` makes the item count, so it needs no gate."""
        plan, cells, _ = item
        for cell in cells:
            cell.used = True
        self._item_bytes += plan.nbytes or measure(cells)
        self._overhead += _ITEM_BYTES + _CELL_BYTES * len(cells)
        plan.target.accept(plan)
        self._items.append(item)
        if len(self._items) >= _BATCH_ITEMS or self._steps.appended + self._overhead >= self._batch_bytes:
            self.collect()

    def count_unconfirmed(self) -> int:
        with self.lock:
            confirmed = self.worker.confirmed + int(np.count_nonzero(self.worker.keys))
            return self._submitted + len(self._items) - confirmed

    @gated
    def collect(self) -> None:
        steps = self._steps
        if not self._items and not steps.retired:
            return
        # Items share steps, and steps may be left unused: each sum is too large in one of those cases.
        nbytes = self._overhead + min(steps.appended, self._item_bytes)
        self.worker.submit(functools.partial(self._send, self._items, steps.retired), nbytes)
        if self._items:
            steps.appended = 0
        steps.retired = {}
        self._submitted += len(self._items)
        self._items = []
        self._item_bytes = 0
        self._overhead = 0

    def _send(self, items: list[Item], retired: dict[Cell, None]) -> None:
        used = {cell: None for item in items for cell in item[1]}
        # What is released before the insert is dropped in the same request, which spares a flush a second one.
        self._release([cell for cell in retired if cell not in used])
        self._store([cell for cell in used if cell.refs is None])
        for run in _runs(items):
            self._put(run)
        self._release([cell for cell in retired if cell in used])

    def _release(self, cells: list[Cell]) -> None:
        if refs := b"".join([cell.refs for cell in cells if cell.refs]):
            self.worker.store.release(np.frombuffer(refs, np.int32))

    def _store(self, cells: list[Cell]) -> None:
        plain: list[Cell] = []
        images: dict[tuple[object, CellKind], list[Cell]] = {}
        for cell in cells:
            if cell.kind[2] is not None and 0 not in cell.kind[0]:
                images.setdefault((cell.column, cell.kind), []).append(cell)
            elif type(cell.data) is not bytes:
                lengths, text = arrays.encode_text(cell.data)
                cell.refs = self.worker.store.add(text, lengths).tobytes()
            elif not cell.data:
                cell.refs = b""
            elif len(cell.kind[0]) > 1 and cell.kind.count_frames():
                images.setdefault((cell.column, cell.kind), []).append(cell)
            else:
                plain.append(cell)
        ids = self._add_blobs([cell.data for cell in plain]).tobytes()
        for start, cell in zip(range(0, len(ids), 4), plain):
            cell.refs = ids[start : start + 4]
        for (column, kind), frames in images.items():
            for cell, refs in zip(frames, self._store_frames(column, kind, frames)):
                cell.refs = refs.tobytes()

    def _store_frames(self, column: object, kind: CellKind, cells: list[Cell]) -> np.ndarray:
        """Compress images, each against the earlier ones of its column. Returns a line of references for each."""
        last_kind, coder = self._coders.get(column, (None, None))
        if coder is None or kind != last_kind:
            if coder is not None:
                coder.forget()
            coder = _new_coder(self.worker.store, kind)
            self._coders[column] = kind, coder
        if isinstance(coder, CodedStacks):
            stacks = [np.frombuffer(each.data, kind.dtype) if type(each.data) is bytes else each.data for each in cells]
            return coder.add([0] * len(cells), stacks)
        return coder.add(np.frombuffer(b"".join([cell.data for cell in cells]), np.uint8), len(cells))

    def _add_blobs(self, blobs: list[bytes]) -> np.ndarray:
        if not blobs:
            return NO_INT32
        lengths = np.fromiter(map(len, blobs), np.int64, len(blobs))
        return self.worker.store.add(np.frombuffer(b"".join(blobs), np.uint8), lengths)

    def _put(self, items: list[Item]) -> None:
        plans, selections, priorities = zip(*items)
        join: Any = b"".join
        heads = self._add_blobs([plan.counts + join([c.refs for c in cells]) for plan, cells in zip(plans, selections)])
        layouts = {layout: index for index, layout in enumerate(dict.fromkeys(plan.layout for plan in plans))}
        layout_of = np.array([layouts[plan.layout] for plan in plans], np.int32) if len(layouts) > 1 else NO_INT32
        view = ItemView(self.worker.store.blobs, heads, list(layouts), layout_of)
        values = NO_PRIORITIES if priorities[0] is None else np.array(priorities, np.float64)
        self.worker.put(plans[0].target.name, view, values)
        self.worker.store.release(heads)


def _new_coder(store: BlobStore, kind: CellKind) -> StackWriter | CodedStacks:
    if kind.codec is None:
        depth = kind.count_frames()
        return StackWriter(store, 1, depth, math.prod(kind.shape) // depth, is_coded=True)
    frame = kind.coded_frame()
    return CodedStacks(store, kind.codec, frame, math.prod(kind.shape[: len(kind.shape) - len(frame.shape)]))


def _runs(items: list[Item]) -> Iterator[list[Item]]:
    """Split items into inserts, keeping each table's order.

    Tables that can block also keep their order among each other: one may be waiting for a reader of another.
    """
    free: dict[str, list[Item]] = {}
    ordered: list[Item] = []
    for item in items:
        target = item[0].target
        (ordered if target.may_block else free.setdefault(target.name, [])).append(item)
    for group in (*free.values(), ordered):
        for _, run in itertools.groupby(group, lambda item: (item[0].target, item[2] is None)):
            yield list(run)
