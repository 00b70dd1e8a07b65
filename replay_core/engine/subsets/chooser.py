"""A subset's arrays, and its draws as the engine makes them. The engine holds its lock around every call here."""

import math

import numpy as np

from replay_core.engine.index.arrays import Slots
from replay_core.engine.index.sampling import BRIEF_ROWS, SLOT
from replay_core.engine.index.state import LogEntry, SelectorState, TableState
from replay_core.engine.index.sum_tree import new_sum_tree
from replay_core.engine.steps.streams import StepsState
from replay_core.engine.subsets import choosing, members
from replay_core.engine.subsets.choosing import OUTDATED
from replay_core.engine.subsets.members import Subset
from replay_core.engine.subsets.ranked_bits import new_bits
from replay_core.errors import InvalidInputError, OutOfMemoryError
from replay_core.jit import keeping_gil
from replay_core.protocol.calls import NO_KEYS
from replay_core.protocol.sample_info import PROBABILITY
from replay_core.spec.keys import check_places
from replay_core.spec.limiters import UNLIMITED
from replay_core.spec.selectors import Recent, Selector
from replay_core.spec.views import ANY_STEP, Extent
from replay_core.storage.pool.pages import lazy_zeros

_SPARE_PLACES = 2**12
_MOST_PLACES = 2**31 - 1
_SHORTEST_LOG = 2**12
_ITEMS_AN_ENTRY = 8  # a subset that falls further behind is made anew about as quickly
_measure = keeping_gil(choosing.measure)
_prepare = keeping_gil(choosing.prepare)
_draw_briefly = keeping_gil(choosing.draw)
_keys_briefly = keeping_gil(choosing.keys_at)


class SubsetChooser:
    """Chooses among the items whose `extent` is whole, with the calls of an `OwnChooser`.

    With an `exponent`, it keeps their weights too.
    """

    def __init__(
        self, state: TableState, slots: Slots, steps: StepsState | None, extent: Extent, exponent: float | None
    ) -> None:
        self._state = state
        stored = slots.stored
        most_places = min(2 * stored + _SPARE_PLACES, _MOST_PLACES)
        self._exponent = exponent
        self._needs_whole = extent != ANY_STEP
        weights = SelectorState()
        if exponent is not None:
            weights = SelectorState(is_weighted=True, tree=new_sum_tree(len(slots.items), exponent))
        drawable = new_bits(most_places)
        subset = Subset(table=state, drawable=drawable, members=drawable, sampler=weights, most_places=most_places)
        if self._needs_whole:
            assert steps is not None
            subset.steps = steps
            subset.needs_whole = True
            subset.before, subset.after, subset.across_episodes, subset.may_end_early, subset.shows_last = extent
            subset.members = new_bits(most_places)
            words = most_places // 64 + 2
            subset.word_weights = lazy_zeros(words, np.float64)
            subset.scales = lazy_zeros(words, np.float64)
            subset.sums = lazy_zeros(words, np.float64)
            subset.falls = np.empty(65)
        if not state.holds_steps:
            by_place = lazy_zeros(most_places + 1, np.int32)
            by_place[1 : stored + 1] = np.argsort(slots.keys(all_stages=True), kind="stable")[state.high - stored :]
            subset.slots = by_place
            subset.places = lazy_zeros(len(slots.items), np.int32)
            subset.next_place = stored + 1
        _lengthen_log(state, stored)
        if not members.fill(subset):
            raise OutOfMemoryError("no memory to find the steps whose view is whole")
        self._subset = subset

    def prepare(self, sampler: Selector) -> bool:
        """Make the next calls those of this sampler. Returns False if the subset is outdated."""
        self._is_independent = not sampler.is_ordered and type(sampler) is not Recent
        if type(sampler) is Recent:
            count = _prepare(self._subset, sampler.newest or 0, sampler.half_life or 0.0, False, False)
        else:
            count = _prepare(self._subset, 0, 0.0, sampler.is_ordered, sampler.is_reversed)
        self.population = min(count, 1) if sampler.is_ordered else count
        return count != OUTDATED

    def rows_left(self, enough: int) -> int:
        if self._needs_whole and self._state.max_times:
            return choosing.rows_left(self._subset, enough)
        return UNLIMITED if self.population else 0

    @property
    def may_keep(self) -> bool:
        """A step's chance by age changes with each arrival, so no candidate would stay as it was."""
        return self._is_independent and not self._state.max_times

    def measure(self, with_least: bool) -> tuple[float, float]:
        self._check_weights()
        return _measure(self._subset, with_least)

    def _check_weights(self) -> None:
        """A table bounds its priorities only for its own exponent."""
        if self._exponent and self._subset.mass == math.inf:
            raise InvalidInputError(f"the priorities overflow at exponent={self._exponent}: scale them down")

    def draw(self, held: np.ndarray, version: int, info: np.ndarray, found: np.ndarray) -> int:
        if not found.shape[1]:  # a shard that is asked only for candidates may have no member
            return 0
        self._check_weights()
        draw = _draw_briefly if found.shape[1] <= BRIEF_ROWS else choosing.draw
        return draw(self._subset, held.copy() if len(held) else NO_KEYS, version, info, found)

    def take(
        self, held: np.ndarray, version: int, info: np.ndarray, found: np.ndarray, lease: int, taken: np.ndarray
    ) -> int:
        choosing.take(self._subset, lease, info, found, taken)
        return found.shape[1]

    def draw_ahead(self, keys: np.ndarray) -> bool:
        if self.population:
            choosing.guess(self._subset, keys, np.empty(len(keys), np.int32))
        return self.population > 0

    def correct_chances(self, info: np.ndarray, found: np.ndarray, count: int) -> None:
        """Give looked-up items their chances by age, since `sampling.look_up` takes `Recent` for uniform."""
        choosing.find_chances(self._subset, found[SLOT, :count], info[PROBABILITY].view(np.float64))

    def keys(self, at: np.ndarray | None) -> np.ndarray:
        """The members' keys, oldest first: all, or those `at` some places."""
        ranks = np.arange(self.population) if at is None else check_places(at, self.population)
        keys = np.empty(len(ranks), np.int64)
        if len(ranks):
            keys_at = _keys_briefly if len(ranks) <= BRIEF_ROWS else choosing.keys_at
            keys_at(self._subset, ranks.astype(np.int32), keys)
        return keys


def _lengthen_log(state: TableState, stored: int) -> None:
    length = max(1 << (stored // _ITEMS_AN_ENTRY).bit_length(), _SHORTEST_LOG)
    if len(state.log) < length:
        log = lazy_zeros(length, LogEntry.dtype)
        state.logged += length + 1  # first, so that no subset takes the new log for the old one
        state.log = log
