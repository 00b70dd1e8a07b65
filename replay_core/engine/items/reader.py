"""Reading a table whose items each have a head blob. The engine holds its lock around every call here."""

from collections.abc import Callable

import numpy as np

from replay_core.engine.index.sampling import HEAD, LAYOUT, draw, weigh_drawn
from replay_core.engine.index.state import TableState
from replay_core.jit import Array, Bytes, Float32, Int32, Matrix, ReadOnly, kernel
from replay_core.storage.batches.arrangement import ColumnPlace
from replay_core.storage.batches.gather import gather
from replay_core.storage.batches.reading import arrangement_of
from replay_core.storage.items.layout import Layout
from replay_core.storage.items.packed import ItemView
from replay_core.storage.pool.store import BlobStore


@kernel
def _draw_items(
    table: TableState,
    is_drawn: bool,
    beta: float,
    group: int,
    by_table: bool,
    found: Matrix[Array[Int32]],
    info: Matrix[Array[int]],
    weights: Array[Float32],
    buffer: Bytes,
    columns: ReadOnly[ColumnPlace],
    first_row: int,
) -> bool:
    """Draw by the table's own sampler, unless the rows are in `found` since it `is_drawn`, and weigh them.

    It fills in a batch's arrays from `first_row` on.
    """
    nothing = info[0].part(0, 0)
    if not is_drawn:
        draw(table, nothing, 0, info, found)
    weigh_drawn(table, info, beta, group, by_table, weights)
    gather(table.store.blobs, found[HEAD], table.plans[found[LAYOUT][0]], buffer, columns, nothing, first_row)
    return True


class ItemReader:
    """Reads a table's items, which have no views. `StepReader` has the same calls, for one view of a table of steps.

    Attributes:
        layouts: Those of its items, by the engine's number.
        item_bytes: Of the largest item, without its texts and varying axes.
        shows_all: Whether it also shows steps that wait, or were deleted.
        has_goals: Whether a hindsight goal is chosen as a row is read.
        summed_bytes: The bytes that take as long to copy as a row's return takes to sum.
        gives_refs: Whether a bound kernel leaves references in some columns, which `decode_columns` replaces.
        arrange: Gives the `Arrangement` that a bound kernel fills, for a layout and a number of rows.
        note_read: If there is one, it must be given the keys that a bound kernel has read.
    """

    shows_all = False
    has_goals = False
    summed_bytes = 0
    gives_refs = False
    arrange = staticmethod(arrangement_of)
    note_read: Callable[[np.ndarray], None] | None = None

    def __init__(self, table: TableState, store: BlobStore, layouts: dict[int, Layout]) -> None:
        self.state = table
        self.layouts = layouts
        self.item_bytes = max([1, *(layout.signature.nbytes for layout in layouts.values())])
        self._store = store

    @property
    def layout(self) -> Layout:
        """The one layout of a table whose draws are bound."""
        (layout,) = self.layouts.values()
        return layout

    def row_bytes(self) -> int:
        """About the bytes of a batch's row, but for texts and varying axes."""
        if len(self.layouts) <= 1:
            return self.item_bytes
        table = self.state
        return min(self.item_bytes, table.nbytes // max(table.size + table.leased, 1))

    def spots(self) -> int:
        """The addresses that are listed for a row before it is copied."""
        return 1

    def list_changed(self, version: int, found: np.ndarray, listed: int) -> int:
        """After a draw that has `listed` the rows to read, add kept ones whose view has changed. Returns the total."""
        return listed

    def locate(self, keys: np.ndarray, found: np.ndarray, count: int) -> ItemView:
        """The data of the first `count` items in `found`, which have these `keys`."""
        blobs = self._store.blobs
        heads = found[HEAD, :count]
        if len(self.layouts) == 1:
            return ItemView(blobs, heads, tuple(self.layouts.values()))
        if count and (found[LAYOUT, :count] == found[LAYOUT, 0]).all():
            return ItemView(blobs, heads, (self.layouts[found[LAYOUT, 0]],))
        used, layout_of = np.unique(found[LAYOUT, :count], return_inverse=True)
        return ItemView(blobs, heads, [self.layouts[index] for index in used.tolist()], layout_of.astype(np.int32))

    def bind(self, count: int) -> Callable[..., bool]:
        """The kernel of a bound draw, for `count` rows at a time. Its first argument is `state`."""
        return _draw_items
