"""Saving and restoring what all tables have. `items.py` and `steps.py` add what depends on a table's kind."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from replay_core.checkpoint.files import CheckedReader
from replay_core.engine.table import LiveTable
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.limits import MAX_TABLE_ITEMS, check_int
from replay_core.spec.settings import describe_rule, describe_table, make_table
from replay_core.spec.signature import Signature
from replay_core.spec.table import Table
from replay_core.storage.items.layout import Layout

Entry = dict[str, Any]  # a table's, in the manifest
# The rest of a copy, which needs no lock. Given the engine's layouts by number, the store's blobs and a mark for each,
# it marks those that the table uses, and returns the table's part of the body.
FinishCopy = Callable[[dict[int, Layout], np.ndarray, np.ndarray], list[np.ndarray]]
_COUNTERS = ("num_inserted", "num_sampled", "num_unique_sampled", "num_removed", "num_deleted_episodes", "num_expired")
_MOST_RUNS = 64  # a loader's state may be of an earlier run, if it has drawn nothing since


def check_random(state: Any) -> int:
    return check_int("random", state, -(2**63), 2**63 - 1)


class SavedTable(abc.ABC):
    """A table's entry in a manifest and its part of the body, on their way into a live table with settings of its own.

    Attributes:
        config: The saved settings.
        layouts: Those of its items.
    """

    slot_dtype: ClassVar[np.dtype]
    layouts: list[Layout]

    @classmethod
    def copy(cls, table: LiveTable, room: np.ndarray, run_id: int) -> tuple[Entry, FinishCopy]:
        """Copy a table, with the lock held and the store pinned. The entry is whole once the copy is finished.

        Leased items are saved as if they had not been drawn.
        """
        state = table.state
        counts = table.admission.counts()
        signature = table.signature
        entry: Entry = {
            **{name: getattr(state, name) for name in ("random", *_COUNTERS)},
            "size": table.slots.stored,
            "slots": state.high - 1,
            "tallies": [(writer, tally.count) for writer, tally in table.tallies.items()],
            "limiter_inserts": counts.inserts,
            "limiter_samples": counts.samples - state.leased,
        }
        finish_slots = cls._copy_slots(table, room[: entry["slots"]], entry)
        # Which candidates a draw keeps decides its batch, and only a seeded table promises the same batches.
        versions = []
        if table.config.seed is not None and state.notes_versions and not state.max_times:
            runs = [*table.earlier_runs.items(), (run_id, state.version)][-_MOST_RUNS:]
            entry["read_ahead"] = {"version": state.version, "runs": runs}
            versions.append(table.slots.versions[1 : state.high].copy())

        def finish(layouts: dict[int, Layout], blobs: np.ndarray, marks: np.ndarray) -> list[np.ndarray]:
            entry["settings"] = describe_table(table.config, signature)
            return [part.view(np.uint8) for part in finish_slots(layouts, blobs, marks) + versions]

        return entry, finish

    @staticmethod
    @abc.abstractmethod
    def _copy_slots(table: LiveTable, slots: np.ndarray, entry: Entry) -> FinishCopy:
        """Fill `slots`, and add to the entry."""

    def __init__(self, entry: Entry, reader: CheckedReader, next_key: int, layouts: list[Layout]) -> None:
        """Read it, and check all that can be checked without the blobs. `layouts` are the manifest's."""
        self.config = make_table(entry["settings"])
        entry.setdefault("num_expired", 0)
        self._counts = {
            name: check_int(name, entry[name], 0, 2**62) for name in (*_COUNTERS, "limiter_inserts", "limiter_samples")
        }
        self._random = check_random(entry["random"])
        self._tallies = _counts_by_name("a writer's tally", entry.get("tallies", ()), 2**62)
        slots = check_int("slots", entry["slots"], 0, MAX_TABLE_ITEMS + 1)
        self.size = check_int("size", entry["size"], 0, slots)
        self._high = slots + 1
        self._read_slots(entry, reader, next_key, layouts)
        self._versions = None  # by slot, when its item last changed, so that a resumed loader's candidates still count
        if "read_ahead" in entry:
            self._version = check_int("version", entry["read_ahead"]["version"], 0, 2**62)
            self._runs = _counts_by_name("a run's version", entry["read_ahead"]["runs"], self._version)
            self._versions = reader.read(slots, np.int32)

    @abc.abstractmethod
    def _read_slots(self, entry: Entry, reader: CheckedReader, next_key: int, layouts: list[Layout]) -> None: ...

    @abc.abstractmethod
    def _largest_priority(self) -> float: ...

    @abc.abstractmethod
    def _attach_slots(self, table: LiveTable) -> None: ...

    @abc.abstractmethod
    def _remove_excess(self, table: LiveTable) -> None:
        """Remove the items that the table's settings do not allow."""

    def conflicts(self, table: LiveTable) -> list[str]:
        """Why the items cannot go into this table, which takes over the saved signature if it has none."""
        found = []
        config = table.config
        if table.signature is None and not config.flexible and self.config.signature is not None:
            table.signature = Signature.of_spec(self.config.signature)
        try:
            table.check_layouts(self.layouts)
        except SignatureError as error:
            found.append(f"the saved items do not fit the signature: {error}")
        except InvalidInputError as error:
            found.append(str(error))
        if self._overfills(table, self.size, self.config.max_size, config.max_size):
            found.append(f"the queue was saved with {self.size} items, but max_size is {config.max_size}")
        limit = table.priority_limit
        if limit < math.inf and (largest := self._largest_priority()) >= limit:
            found.append(f"a saved priority of {largest:.3g} is too large for the selectors' exponent")
        return found

    def _overfills(self, table: LiveTable, amount: int, saved_bound: float, bound: int) -> bool:
        """Whether the table is a queue, which may evict nothing, and `amount` is beyond its `bound`.

        A queue that took a batch back may have been saved beyond its own bound. That is no conflict.
        """
        was_as_small = self.config.limiter.keeps_all_items and saved_bound <= bound
        return table.state.keeps_all and amount > bound and not was_as_small

    def attach(self, table: LiveTable) -> list[str]:
        """Move the items in, once the store has the blobs. Returns the conflicts that show only then."""
        state = table.state
        self._attach_slots(table)
        # Under other settings, no earlier candidate had the right chances.
        if self._versions is not None and _settings_of_draws(table.config) == _settings_of_draws(self.config):
            table.slots.versions[1 : len(self._versions) + 1] = self._versions
            state.version = self._version
            state.notes_versions = True
            table.earlier_runs = self._runs
        for name in _COUNTERS:
            setattr(state, name, self._counts[name])
        for writer, count in self._tallies.items():
            table.tally_of(writer).count = count
        if table.config.seed in (None, self.config.seed):
            state.random = self._random
        if self._overfills(table, state.nbytes, self.config.max_bytes or math.inf, state.max_bytes):
            return [f"the queue was saved with {state.nbytes} bytes, which is more than max_bytes"]
        return []

    def apply_settings(self, table: LiveTable) -> int:
        """Once only tables have the use of blobs, keep what the settings allow. Returns how many items that is."""
        state = table.state
        limiter = table.config.limiter
        self._remove_excess(table)
        if describe_rule(limiter) == describe_rule(self.config.limiter):
            table.admission.set_counts(self._counts["limiter_inserts"], self._counts["limiter_samples"])
        else:  # with the saved counts, it could start days in debt
            table.admission.set_counts(inserts=min(state.size, limiter.least_size()), samples=0)
        removed = state.num_removed - self._counts["num_removed"]
        return min(table.slots.stored, self.size - removed)  # a step that is used up stays stored


def _counts_by_name(what: str, pairs: Any, most: int) -> dict[int, int]:
    return {
        check_int(f"the name of {what}", name, 0, 2**64 - 1): check_int(what, count, 0, most) for name, count in pairs
    }


def _settings_of_draws(config: Table) -> tuple[Any, ...]:
    return describe_rule(config.sampler), config.seed, config.max_size, config.max_bytes, config.max_times_sampled
