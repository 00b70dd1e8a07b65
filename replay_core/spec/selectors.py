"""Selectors choose an item: as a table's sampler the next to read, as its remover the next to evict."""

import math
from dataclasses import dataclass

from replay_core.limits import check_float


@dataclass(frozen=True)
class Selector:
    """Base class of the six selectors. Compiled code makes their choices, so a table refuses any other subclass."""

    @property
    def is_weighted(self) -> bool:
        """Whether it draws at random, with the chance `priority ** weight_exponent`."""
        return False

    @property
    def weight_exponent(self) -> float:
        return 0.0

    @property
    def is_ordered(self) -> bool:
        """Whether it takes the first item of an order, and leaves nothing to chance."""
        return False

    @property
    def is_heap(self) -> bool:
        """Whether that order is by priority, and not by age."""
        return False

    @property
    def is_reversed(self) -> bool:
        """Whether that order starts at the newest item, or at the highest priority."""
        return False

    @property
    def uses_priorities(self) -> bool:
        return self.is_weighted or self.is_heap


@dataclass(frozen=True)
class Uniform(Selector):
    """Every item is equally likely."""


@dataclass(frozen=True)
class Prioritized(Selector):
    """An item's chance is proportional to `priority ** exponent`. Priority 0 is chosen only when all are 0."""

    exponent: float = 0.6
    is_weighted = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "exponent", check_float("exponent", self.exponent))

    @property
    def weight_exponent(self) -> float:
        return self.exponent


@dataclass(frozen=True)
class Fifo(Selector):
    """The oldest item."""

    is_ordered = True


@dataclass(frozen=True)
class Lifo(Selector):
    """The newest item."""

    is_ordered = True
    is_reversed = True


@dataclass(frozen=True)
class MinHeap(Selector):
    """The item of lowest priority; among equals, the oldest."""

    is_ordered = True
    is_heap = True


@dataclass(frozen=True)
class MaxHeap(Selector):
    """The item of highest priority; among equals, the oldest."""

    is_ordered = True
    is_heap = True
    is_reversed = True


SELECTORS: tuple[type[Selector], ...] = (Uniform, Prioritized, Fifo, Lifo, MinHeap, MaxHeap)


def priority_limit(*selectors: Selector) -> float:
    """Priorities stay below this, so that the sum of their weights cannot overflow."""
    steepest = max(selector.weight_exponent for selector in selectors)
    if steepest <= 0.967:  # the largest float, raised to this, is still small enough
        return math.inf
    return 1e298 ** (1 / steepest)
