"""Selectors choose an item: as a table's sampler the next to read, as its remover the next to evict."""

import math
from dataclasses import dataclass
from typing import Any

from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_TABLE_ITEMS, check_float, check_int
from replay_core.spec.options import explains_options


@dataclass(frozen=True)
class Selector:
    """Base class of the selectors. Compiled code makes their choices, so a table refuses any other subclass."""

    @property
    def is_weighted(self) -> bool:
        """Whether it draws at random, with the chance `priority ** weight_exponent`."""
        return False

    @property
    def weight_exponent(self) -> float:
        """The power of its priority to which an item's chance is proportional."""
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
        """Whether priorities bear on its choice."""
        return self.is_weighted or self.is_heap


@dataclass(frozen=True)
class Uniform(Selector):
    """Every item is equally likely."""


@explains_options(
    alpha="write exponent=, as in rc.Prioritized(exponent=0.6)",
    priority_exponent="write exponent=, as in rc.Prioritized(exponent=0.6)",
    beta="give beta= to sample or to the loader, which compute the weights",
    eps="add it to the priorities that you give",
)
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


@explains_options()
@dataclass(frozen=True, kw_only=True)
class Recent(Selector):
    """A sampler that favours new items. An item's age is the number of newer ones that can be drawn.

    Args:
        newest: Draw uniformly from so many of the newest items, or from all if the table has fewer.
        half_life: Instead, let an item's chance halve with each so many items of age.
    """

    newest: int | None = None
    half_life: float | None = None

    def __post_init__(self) -> None:
        if (self.newest is None) == (self.half_life is None):
            raise InvalidInputError("Recent takes one of newest= and half_life=, as in rc.Recent(newest=10_000)")
        if self.newest is None:
            object.__setattr__(self, "half_life", check_float("half_life", self.half_life, 1))
        else:
            object.__setattr__(self, "newest", min(check_int("newest", self.newest), MAX_TABLE_ITEMS))

    def scaled(self, share: float) -> "Recent":
        """The selector for a shard that has this share of the items."""
        if self.half_life is not None:
            return Recent(half_life=max(self.half_life * share, 1.0))
        assert self.newest is not None
        return Recent(newest=max(round(self.newest * share), 1))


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


SELECTORS: tuple[type[Selector], ...] = (Uniform, Prioritized, Recent, Fifo, Lifo, MinHeap, MaxHeap)


def check_selector(role: str, selector: Any) -> Selector:
    if type(selector) in SELECTORS:
        return selector
    if not isinstance(selector, Selector):
        raise InvalidInputError(f"{role} must be a selector such as Uniform(), got {selector!r}")
    names = ", ".join(cls.__name__ for cls in SELECTORS)
    raise InvalidInputError(
        f"{role} must be one of {names}, got {selector!r}: compiled code makes the choice, and would ignore a "
        "subclass. For an order of your own, give it as priorities to MinHeap or Prioritized, or choose with keys(at=)"
    )


def check_sampler(sampler: Any) -> Selector | None:
    """Check the `sampler=` of a draw, which may be None."""
    return None if sampler is None else check_selector("sampler", sampler)


def priority_limit(*selectors: Selector) -> float:
    """The bound below which priorities must stay, so that the sum of their weights cannot overflow."""
    steepest = max(selector.weight_exponent for selector in selectors)
    if steepest <= 0.967:  # the largest float, raised to this, is still small enough
        return math.inf
    return 1e298 ** (1 / steepest)
