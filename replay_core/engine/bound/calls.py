"""Which calls are bound, and when."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay_core.engine.bound.draw import BoundDraw
from replay_core.engine.bound.insert import BoundInsert
from replay_core.engine.bound.joining import MOST_BYTES
from replay_core.engine.drawing import Drawer
from replay_core.engine.index.mutation import REFUSED
from replay_core.engine.table import LiveTable
from replay_core.engine.tables import Tables
from replay_core.protocol.calls import DrawShape
from replay_core.spec.batch import SampleInfo
from replay_core.storage.batches.reading import ColumnBlock
from replay_core.storage.items.layout import Layout

_MOST_KEPT = 96

# The table, the view, the number of keys, and for an `update` the names of its fields.
KeyCallShape = tuple[str, str, int, tuple[str, ...]]


class BoundCalls:
    """An engine's bound calls: its inserts by table, and the others by their shapes.

    A shape is bound the second time that it is noted, so a view that changes at every batch never is.

    Attributes:
        get: Gives the `BoundDraw` of a shape, or None.
    """

    def __init__(self, tables: Tables, drawer: Drawer) -> None:
        self.lock = tables.lock
        self._tables = tables
        self._drawer = drawer
        self._bound: dict[DrawShape | KeyCallShape, Any] = {}  # None if it has been made once, or cannot be bound
        self.get = self._bound.get
        self.inserts: dict[str, BoundInsert] = {}
        self._plan_versions: dict[DrawShape | KeyCallShape, dict[str, int]] = {}  # of its tables, when it was bound

    def note(self, shape: DrawShape) -> None:
        """Note that such a draw has been made the general way."""
        self._note(shape, [name for name, _ in shape[0]], self._bind_draw)

    def note_by_key(self, shape: KeyCallShape) -> None:
        """Note that such a `get` or `update` has been made the general way."""
        self._note(shape, shape[:1], self._bind_key_call)

    def _note(self, shape: DrawShape | KeyCallShape, names: Sequence[str], bind: Callable[[Any], Any]) -> None:
        with self.lock:
            if shape not in self._bound:
                if len(self._bound) >= _MOST_KEPT:
                    self._bound.clear()
                    self._plan_versions.clear()
                self._bound[shape] = None
                return
            versions = {name: self._tables.live(name).plan_version for name in names}
            if self._plan_versions.get(shape) != versions:
                self._bound[shape] = bind(shape)
                self._plan_versions[shape] = versions

    def note_insert(self, name: str, layout: Layout) -> None:
        """Note that items of the table's own signature have been inserted the general way, with this layout.

        They are bound if they are small, of fixed size and in memory, and the table counts no bytes.
        """
        table = self._tables[name]
        if (bound := self.inserts.get(name)) is not None and bound.plan_version == table.plan_version:
            bound.start_round()
            return
        if layout.tracks or not 0 < layout.inline <= MOST_BYTES // 4 or table.config.max_bytes or table.store.disk:
            return
        with self.lock:
            if not self._tables.closed and (planned := table.contents.bind_insert(layout)) is not None:
                self.inserts[name] = BoundInsert(self._tables, table, layout, *planned)

    def forget(self, name: str) -> None:
        """Unbind a cleared table's calls, which would keep its old contents. Call it with the lock held."""
        self.inserts.pop(name, None)
        for shape, versions in self._plan_versions.items():
            if name in versions:
                self._bound[shape] = None

    def _is_small(self, table: LiveTable, view: str, rows: int) -> bool:
        reader = table.contents.reader(view)
        return rows > 0 and not self._drawer.is_large(rows, reader.row_bytes() + reader.summed_bytes)

    def _bind_draw(self, shape: DrawShape) -> BoundDraw | None:
        """Bind a draw if it is small, and all its rows have one layout. A mix must use no items up."""
        parts, minibatches, view, _ = shape
        forms = set()
        for name, rows in parts:
            table = self._tables[name]
            reader = table.contents.bound_reader(view)
            if reader is None or not self._is_small(table, view, minibatches * rows):
                return None
            if table.state.max_times and len(parts) > 1:
                return None
            forms.add((reader.layout.text, reader.gives_refs))
        return BoundDraw(self._tables, self._drawer, shape) if len(forms) == 1 else None

    def _bind_key_call(self, shape: KeyCallShape) -> Any:
        name, view, count, fields = shape
        table = self._tables[name]
        if table.state.max_times or not self._is_small(table, view, count):
            return None
        if fields:
            rewrite = table.contents.bind_rewrite(view, count, fields)
            return rewrite and (table, table.plan_version, rewrite)
        if table.contents.sizes_vary or table.choosers.is_by_age:
            return None
        return self._bind_draw((((name, count),), 1, view, False))

    # Call these three with `lock` held.

    def read(self, shape: KeyCallShape, keys: np.ndarray) -> tuple[SampleInfo, ColumnBlock] | None:
        """Make a bound `get`, if there is one of that shape."""
        bound = self.get(shape)
        return bound and bound.read(keys)

    def write(self, shape: KeyCallShape, keys: np.ndarray, values: tuple[object, ...]) -> int | None:
        """Make a bound `update`, if there is one of that shape. Returns how many keys were live."""
        bound = self.get(shape) if values else None  # without fields, the shape is that of a `get`
        if bound is None:
            return None
        table, plan_version, rewrite = bound
        live = rewrite(keys, values) if table.plan_version == plan_version else REFUSED
        return None if live == REFUSED else live

    def keys_at(self, name: str, places: np.ndarray) -> np.ndarray | None:
        """The keys at these places, under the table's default view."""
        table = self._tables.get(name)
        if table is None or table.state.max_times or self._tables.closed:
            return None
        return table.contents.keys_at(places)
