"""Large draws and fetches, which choose their rows in pieces and copy their data without the engine's lock."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay_core.engine import pieces
from replay_core.engine.pieces import MOST_ROWS_AT_ONCE, PIECE_ROWS
from replay_core.engine.table import LiveTable
from replay_core.engine.tables import Tables
from replay_core.protocol.calls import Candidates, SampleResult
from replay_core.storage.batches.delivery import Found
from replay_core.storage.items.packed import NO_INT32, ItemView
from replay_core.storage.steps.step_columns import LocatedSteps

Deliver = Callable[[Found], Any]  # copies items out of the store: `read` or `pack`
_PIECE_SPOTS = 2**20  # the stored rows that a piece of steps shows or sums


class LargeRead:
    """One table's part of a draw or a fetch. It pins the store, so that its items can be copied without the lock.

    Make it with the lock held, since that chooses the first piece. Then `choose_rest`, `deliver`, and `release` it.
    """

    def __init__(
        self, table: LiveTable, rows: int, view: str, choose: Callable[[slice], Any], in_one_piece: bool = False
    ) -> None:
        """`choose` runs under the lock. It gives the result for some of the rows, whose data is yet to be delivered.

        After the first piece, it gives None if the table has nothing left.
        """
        self.rows = rows
        self._store = table.store
        self._choose = choose
        most_rows = PIECE_ROWS if rows > MOST_ROWS_AT_ONCE else MOST_ROWS_AT_ONCE
        self._piece_rows = min(max(_PIECE_SPOTS // table.contents.reader(view).spots(), 1), most_rows)
        if in_one_piece:
            self._piece_rows = max(rows, 1)
        self.result: SampleResult = choose(slice(0, self._piece_rows))  # it becomes that of the whole
        self._pieces = [self.result]
        self._store.pin(self)

    def choose_rest(self, lock: threading.RLock) -> bool:
        """Choose the other pieces, and let other calls in between. Returns False if the table had nothing left."""
        for start in range(self._piece_rows, self.rows, self._piece_rows):
            if isinstance(data := self._pieces[-1].data, LocatedSteps):
                if self._store.disk is not None:
                    self._store.disk.request_steps(data)
                data.finish_returns()  # a long return takes much memory until it is summed
            pieces.let_others_in()
            with lock:
                piece = self._choose(slice(start, start + self._piece_rows))
                if piece is None:
                    return False
                self._store.pin(self)
            self._pieces.append(piece)
        return True

    def deliver(self, deliver: Deliver) -> None:
        """Copy the data into the `result`."""
        result = self.result
        if len(self._pieces) > 1:
            self._join_pieces()
        disk = self._store.disk
        result.data = deliver(result.data) if disk is None else disk.read(result.data, deliver)

    def _join_pieces(self) -> None:
        parts = self._pieces
        result = self.result
        if any(piece.places is not None for piece in parts):
            places = [np.arange(piece.info.shape[1]) if piece.places is None else piece.places for piece in parts]
            places = [each + number * self._piece_rows for number, each in enumerate(places)]
            result.places = np.concatenate(places).astype(np.int32)
        # Candidates that were drawn after the first piece's stamp are as good: changed items are replaced either way.
        aheads = [piece.ahead for piece in parts if piece.ahead is not None]
        result.ahead = None
        if len(aheads) == len(parts):
            result.ahead = Candidates(np.concatenate([each.keys for each in aheads]), aheads[0].stamp)
        result.floor = min((piece.floor for piece in parts if piece.floor), default=0.0)
        result.info = np.concatenate([piece.info for piece in parts], axis=1)
        join = LocatedSteps.join if isinstance(result.data, LocatedSteps) else _join_views
        result.data = join([piece.data for piece in parts])


def release(reads: Sequence[LargeRead], tables: Tables) -> None:
    """Unpin the store, and free the blobs that have waited for that. Call it without the lock."""
    while True:
        with tables.lock:
            for read in reads:
                tables.store.unpin(read)
            if not tables.store.free_deferred():
                break
        pieces.let_others_in()
    tables.keep_pace()


def _join_views(views: Sequence[ItemView]) -> ItemView:
    """Join the pieces. The last one's `blobs` has the records of all, since the store has been pinned throughout."""
    heads = np.concatenate([view.heads for view in views])
    layouts = {layout.text: layout for view in views if len(view) for layout in view.layouts}
    if len(layouts) <= 1:
        return ItemView(views[-1].blobs, heads, list(layouts.values()) or views[0].layouts, NO_INT32, views)
    numbers = {text: number for number, text in enumerate(layouts)}
    layout_of = []
    for view in filter(len, views):
        own = np.array([numbers[layout.text] for layout in view.layouts], np.int32)
        layout_of.append(own[view.layout_of] if len(view.layout_of) else own[:1].repeat(len(view)))
    return ItemView(views[-1].blobs, heads, list(layouts.values()), np.concatenate(layout_of), views)
