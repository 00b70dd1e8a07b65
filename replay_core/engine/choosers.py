"""Who chooses a draw's items: the table's own index, or a subset. The engine holds its lock around every call here."""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from replay_core.engine.contents import Contents
from replay_core.engine.index import sampling
from replay_core.engine.index.sampling import BRIEF_ROWS
from replay_core.engine.index.state import TableState
from replay_core.engine.taking import kernels as taking
from replay_core.errors import InvalidInputError
from replay_core.jit import keeping_gil
from replay_core.spec.limiters import UNLIMITED
from replay_core.spec.selectors import Recent, Selector, Uniform
from replay_core.spec.views import ANY_STEP, Extent

if TYPE_CHECKING:
    from replay_core.engine.subsets.chooser import SubsetChooser

Chooser: TypeAlias = "OwnChooser | SubsetChooser"
_MOST_SUBSETS = 8
UNIFORM = Uniform()
_measure_briefly = keeping_gil(sampling.measure)
_take_briefly = keeping_gil(taking.take)


class OwnChooser:
    """The table's own sampler, over all its items. `sampling.py` describes the arguments.

    Attributes:
        population: The items that a draw can give; 0 stands for the table's size.
    """

    def __init__(self, state: TableState, sampler: Selector) -> None:
        self._state = state
        self.population = int(sampler.is_ordered)

    def rows_left(self, enough: int) -> int:
        """The rows that it can give, if it leaves some items out. It may stop counting at `enough`."""
        return UNLIMITED

    @property
    def may_keep(self) -> bool:
        """Whether it takes candidates. The views of kept steps are checked, and only independent draws list those."""
        return not (self._state.holds_steps and (self._state.max_times or self.population))

    def measure(self, with_least: bool) -> tuple[float, float]:
        return _measure_briefly(self._state, with_least)

    def draw(self, held: np.ndarray, version: int, info: np.ndarray, found: np.ndarray) -> int:
        return sampling.draw(self._state, held, version, info, found)

    def take(
        self, held: np.ndarray, version: int, info: np.ndarray, found: np.ndarray, lease: int, taken: np.ndarray
    ) -> int:
        take = _take_briefly if len(taken) <= BRIEF_ROWS else taking.take
        return take(self._state, held, version, lease, info, found, taken)

    def draw_ahead(self, keys: np.ndarray) -> bool:
        return sampling.draw_ahead(self._state, keys, np.empty(len(keys), np.int32))


class Choosers:
    """Finds who chooses a draw's items.

    Keeps the subsets that were last made. Making one takes a pass over the table.
    """

    def __init__(self, state: TableState, sampler: Selector, contents: Contents) -> None:
        self._state = state
        self._sampler = sampler
        self.own = OwnChooser(state, sampler)
        self.is_by_age = type(sampler) is Recent  # so the table's own index never serves
        self.start_anew(contents)

    def start_anew(self, contents: Contents) -> None:
        """Drop the subsets of a table that has been emptied."""
        self._subsets: dict[tuple[Extent, float | None], SubsetChooser] = {}
        self._contents = contents

    def get(self, view: str, sampler: Selector | None) -> Chooser:
        """Who chooses for this view and sampler. It is ready for one draw, or until the table changes."""
        extent = self._contents.extent(view) if view else ANY_STEP
        if sampler is None:
            sampler = self._sampler
        is_own = sampler is self._sampler or sampler == self._sampler
        if extent is not ANY_STEP or type(sampler) is Recent or not is_own:
            if sampler.is_heap:
                raise InvalidInputError(f"{sampler} serves only as a table's own sampler, and not with whole=True")
            return self.subset(extent, sampler)
        if not sampler.is_ordered and self._contents.slots.is_sparse() and not self.own.measure(False)[0]:
            return self.subset(ANY_STEP, UNIFORM)
        return self.own

    def subset(self, extent: Extent, sampler: Selector = UNIFORM) -> "SubsetChooser":
        """The items whose `extent` is whole, ready for that sampler."""
        contents = self._contents
        if contents.state is None:  # there are no steps yet whose views could be whole
            extent = ANY_STEP
        name = extent, sampler.weight_exponent if sampler.is_weighted else None
        subset = self._subsets.get(name)
        if subset is None or not subset.prepare(sampler):
            self._subsets.pop(name, None)
            if len(self._subsets) >= _MOST_SUBSETS:
                del self._subsets[next(iter(self._subsets))]
            # Only programs that need a subset wait for its kernels to compile.
            from replay_core.engine.subsets.chooser import SubsetChooser

            subset = SubsetChooser(self._state, contents.slots, contents.state, *name)
            subset.prepare(sampler)
            self._subsets[name] = subset
        return subset
