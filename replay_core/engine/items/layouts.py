"""The layouts of an engine's items. The engine holds its lock around every call here."""

from collections.abc import Sequence

import numpy as np

from replay_core.engine.table import LiveTable
from replay_core.engine.taking.handovers import Handovers
from replay_core.errors import InvalidInputError
from replay_core.jit import record_address
from replay_core.limits import MAX_LAYOUTS
from replay_core.storage.items.layout import Layout

_FEWEST_TO_REVIEW = 256
_SLOTS_A_LAYOUT = 1024  # a review reads the slots, so it waits for a new layout for each so many


class Layouts:
    """The layouts in use, by number. Those that no item has any more are forgotten, and their numbers used again."""

    def __init__(self, plans: np.ndarray, tables: Sequence[LiveTable], handovers: Handovers) -> None:
        """It keeps the address of each layout's plan in `plans`, where the tables' kernels find it."""
        self.all: dict[int, Layout] = {}
        self._plans = plans
        self._tables = tables
        self._handovers = handovers
        self._ids: dict[str, int] = {}
        self._free: list[int] = []  # the unused numbers below the highest, descending
        self._review_at = _FEWEST_TO_REVIEW

    def number(self, layout: Layout) -> int:
        if layout.text not in self._ids:
            if len(self.all) == MAX_LAYOUTS:
                raise InvalidInputError(
                    f"one service holds items of at most {MAX_LAYOUTS} different shapes at a time. "
                    "Lengths that a signature declares with None count as one shape"
                )
            number = self._free.pop() if self._free else len(self.all)
            self._plans[number] = record_address(layout.plan)
            self.all[number] = layout
            self._ids[layout.text] = number
        return self._ids[layout.text]

    def accept(self, table: LiveTable, layouts: Sequence[Layout]) -> np.ndarray:
        """Prepare a table for items of these layouts, which it has checked. Returns their numbers."""
        if self.are_due_for_review(len(layouts)):
            self.review()
        numbers = [self.number(layout) for layout in layouts]
        for number in numbers:
            table.accept_layout(number, self.all[number])
        return np.array(numbers, np.int32)

    def are_due_for_review(self, coming: int) -> bool:
        return len(self.all) + coming > self._review_at

    def review(self) -> None:
        """Forget the layouts that no item has, in a table or in a draw that may be undone."""
        kept: set[int] = set()
        slots = 0
        for table in self._tables:
            used = set(table.contents.layouts)
            if len(used) > 1:
                items = table.slots.items[1 : table.state.high]
                used = set(np.flatnonzero(np.bincount(items["layout"][items["key"] != 0])).tolist())
                for taken in self._handovers.taken_from(table):
                    used.update(taken.records["layout"][taken.records["head"] != 0].tolist())
                table.keep_layouts(used)
                slots += len(items)
            kept |= used
        self.all = {number: self.all[number] for number in sorted(kept)}
        self._ids = {layout.text: number for number, layout in self.all.items()}
        self._free = [number for number in range(max(kept, default=0), -1, -1) if number not in kept]
        self._review_at = min(2 * len(kept) + _FEWEST_TO_REVIEW + slots // _SLOTS_A_LAYOUT, MAX_LAYOUTS)
