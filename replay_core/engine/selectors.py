"""Selectors choose an item: as a table's sampler the next to read, as its remover the next to evict."""

from dataclasses import dataclass

from replay_core.limits import check_float


@dataclass(frozen=True)
class Selector:
    """Base class of the six selectors."""


@dataclass(frozen=True)
class Uniform(Selector):
    """Every item is equally likely."""


@dataclass(frozen=True)
class Prioritized(Selector):
    """An item's chance is proportional to `priority ** exponent`. Priority 0 is chosen only when all are 0."""

    exponent: float = 0.6

    def __post_init__(self) -> None:
        object.__setattr__(self, "exponent", check_float("exponent", self.exponent))


@dataclass(frozen=True)
class Fifo(Selector):
    """The oldest item."""


@dataclass(frozen=True)
class Lifo(Selector):
    """The newest item."""


@dataclass(frozen=True)
class MinHeap(Selector):
    """The item of lowest priority; among equals, the oldest."""


@dataclass(frozen=True)
class MaxHeap(Selector):
    """The item of highest priority; among equals, the oldest."""


# In the order of the kernels' kind numbers.
SELECTORS: tuple[type[Selector], ...] = (Uniform, Prioritized, Fifo, Lifo, MinHeap, MaxHeap)
