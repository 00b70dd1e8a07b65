"""Putting one saved table into a live one, whose settings may be others."""

import math
from typing import Any

import numpy as np

from replay_core.checkpoint import kernels
from replay_core.checkpoint.files import Damaged, Reader
from replay_core.checkpoint.kernels import SavedSlot
from replay_core.checkpoint.snapshot import COUNTERS
from replay_core.engine import mutation
from replay_core.engine.index.state import SPARE_SLOTS, Item
from replay_core.engine.layouts import Layouts
from replay_core.engine.table import LiveTable
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.limits import MAX_TABLE_ITEMS, MIN_KEY, check_int
from replay_core.spec.settings import describe_rule, make_table
from replay_core.spec.signature import Signature
from replay_core.storage.plans import count_well_formed

_CHUNK = 2**16  # items; this bounds the extra memory


class SavedTable:
    """A table's entry in a manifest, and its slots, checked as far as they can be without the blobs."""

    def __init__(self, entry: dict[str, Any], reader: Reader, layouts: Layouts, next_key: int) -> None:
        self.config = make_table(entry["settings"])
        self._layouts = layouts
        self._counts = {
            name: check_int(name, entry[name], 0, 2**62) for name in (*COUNTERS, "limiter_inserts", "limiter_samples")
        }
        self._num_expired = check_int("num_expired", entry.get("num_expired", 0), 0, 2**62)
        self._holds_items = entry.get("holds_items") is True
        self._random = check_int("random", entry["random"], -(2**63), 2**63 - 1)
        self._high = check_int("slots", entry["slots"], 0, MAX_TABLE_ITEMS + 1) + 1
        self._free_slot = check_int("free_slot", entry["free_slot"], 0, self._high - 1)
        self._items = self._read_slots(reader)
        self._steps = None
        if "steps" in entry:
            from replay_core.checkpoint.steps import SavedSteps  # only programs with steps compile its kernels

            self._steps = SavedSteps(entry["steps"], reader, self._high - 1)
        used = np.zeros(len(layouts.all if self._steps is None else self._steps.streams), np.bool_)
        if not kernels.are_slots_sound(self._items[: self._high], self._free_slot, used):
            raise Damaged(f"{reader.name} has malformed slots in table {self.config.name!r}")
        self._layout_ids: list[int] = np.flatnonzero(used).tolist() if self._steps is None else []
        self.size = check_int("size", entry["size"], 0, self._high - 1)
        self._order = self._oldest_first(next_key)
        if self._steps is not None and not self._steps.are_sound(self._items, self._order):
            raise Damaged(f"{reader.name} has malformed steps in table {self.config.name!r}")

    def _read_slots(self, reader: Reader) -> np.ndarray:
        reader.expect((self._high - 1) * SavedSlot.dtype.itemsize)
        roomy = min(max(2 * self._high, 1024), self.config.max_size + SPARE_SLOTS)
        items = np.zeros(max(roomy, self._high + 1), Item.dtype)
        for first in range(1, self._high, _CHUNK):
            slots = reader.read(min(_CHUNK, self._high - first), SavedSlot.dtype)
            kernels.fill_slots(items[first:], slots)
        return items

    def _oldest_first(self, next_key: int) -> np.ndarray:
        keys = self._items["key"][: self._high]
        order = np.argsort(keys, kind="stable")[self._high - self.size :].astype(np.int32)
        ordered = keys[order]
        in_range = not self.size or (ordered[0] >= MIN_KEY and ordered[-1] < next_key)
        if np.count_nonzero(keys) != self.size or not in_range or (ordered[1:] == ordered[:-1]).any():
            raise Damaged(f"table {self.config.name!r} has malformed keys")
        return order

    def conflicts(self, table: LiveTable) -> list[str]:
        """Why the items cannot go into this table, which takes over the saved signature if it has none."""
        found = []
        config = table.config
        if table.signature is None and not config.flexible and self.config.signature is not None:
            table.signature = Signature.of_spec(self.config.signature)
        try:
            table.check_layouts([self._layouts.all[index] for index in self._layout_ids])
            if self._steps is not None:
                table.check_layouts([self._steps.nodes.transition])
        except SignatureError as error:
            found.append(f"the saved items do not fit the signature: {error}")
        except InvalidInputError as error:
            found.append(str(error))
        # A queue that took a batch back may have been saved with more than its own max_size.
        was_as_small = self.config.limiter.keeps_all_items and self.config.max_size <= config.max_size
        if table.state.keeps_all and self.size > config.max_size and not was_as_small:
            found.append(f"the queue was saved with {self.size} items, but max_size is {config.max_size}")
        if self.size and table.priority_limit < np.inf:
            items = self._items[: self._high]
            if (largest := items["priority"].max(where=items["key"] != 0, initial=0.0)) >= table.priority_limit:
                found.append(f"a saved priority of {largest:.3g} is too large for the selectors' exponent")
        return found

    def attach(self, table: LiveTable) -> None:
        """Move the items in, once the store has the blobs."""
        state = table.state
        state.high = self._high
        state.free_slot = self._free_slot
        if self._steps is None:
            self._attach_items(table)
        else:
            self._steps.attach(table, self._items, self._order, self._layouts)
        for name in COUNTERS:
            setattr(state, name, self._counts[name])
        state.num_expired = self._num_expired
        if table.config.seed in (None, self.config.seed):
            state.random = self._random

    def _attach_items(self, table: LiveTable) -> None:
        state = table.state
        table.holds_items = self._holds_items
        table.slots.adopt(self._items, self._order)
        for index in self._layout_ids:
            table.accept_layout(index, self._layouts.all[index])
        if any(layout.tracks for layout in table.layouts.values()):
            table.slots.reserve_uses()
        for start in range(0, self.size, _CHUNK):
            slots = self._order[start : start + _CHUNK]
            if not (self._are_well_formed(table, slots) and kernels.hold_blobs(state, slots)):
                raise Damaged(f"an item of table {table.name!r} does not follow its layout")

    def _are_well_formed(self, table: LiveTable, slots: np.ndarray) -> bool:
        store = table.store
        heads = self._items["head"][slots]
        layout_of = self._items["layout"][slots]
        if not kernels.are_blobs(store.state, heads):
            return False
        return count_well_formed(store.blobs, store.state.high - 1, heads, self._layouts.plans, layout_of) == len(heads)

    def is_past_max_bytes(self, table: LiveTable) -> bool:
        """Whether the attached items are too many bytes for a queue, which may evict none."""
        was_as_small = self.config.limiter.keeps_all_items and (
            (self.config.max_bytes or math.inf) <= table.state.max_bytes
        )
        return table.state.keeps_all and table.state.nbytes > table.state.max_bytes and not was_as_small

    def apply_settings(self, table: LiveTable) -> None:
        """Remove the items that the table's settings do not allow, and set its limiter going."""
        state = table.state
        limiter = table.config.limiter
        if state.max_times:
            items = self._items[: self._high]
            mutation.delete(state, items["key"][items["times"] >= state.max_times])
        kernels.evict(state)
        if self._steps is not None and table.steps is not None:
            self._steps.fit(table.steps)
        if state.high > max(state.max_size, state.size) + SPARE_SLOTS:
            table.condense()
        if describe_rule(limiter) == describe_rule(self.config.limiter):
            table.admission.set_counts(self._counts["limiter_inserts"], self._counts["limiter_samples"])
        else:  # with the saved counts, it could start days in debt
            table.admission.set_counts(inserts=min(state.size, limiter.least_size()), samples=0)
