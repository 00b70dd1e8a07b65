"""What a table holds: items or steps. The engine holds its lock around every call here.

`items/contents.py` and `steps/contents.py` have the two kinds. A table starts with empty contents of items, and its
first write fixes the kind for good. A `clear` gives it new contents of that kind.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from replay_core.engine.bound.joining import InsertJoined, Joining
from replay_core.engine.index.arrays import Slots
from replay_core.engine.items.reader import ItemReader
from replay_core.protocol.calls import Update, Write, Written
from replay_core.spec.kinds import Steps
from replay_core.spec.views import Extent, extent_of, parse_view
from replay_core.storage.items.layout import TEXT, Layout
from replay_core.storage.steps.rows import RowFormat

if TYPE_CHECKING:
    from replay_core.engine.steps.reader import StepReader

# Given keys and each field's values, it writes those and counts the live keys. It may return REFUSED, with no change.
Rewrite = Callable[[np.ndarray, tuple[object, ...]], int]

RELEASED_AT_ONCE = 2**16  # blobs


class Contents(abc.ABC):
    """The data of one table, and all that depends on whether that is items or steps.

    A `view` is the text of one, and empty for the table's default.

    Attributes:
        kind: How steps are stored; None for items.
        state: The `StepsState` that kernels take; None for items.
        obs_fields: The names of a step's fields that belong to its observation.
        layouts: Those of its items, by the engine's number. Steps have none.
        sizes_vary: Whether some field is a text or has a varying axis.
        overhead: The bytes of an item's slot, records and indexes.
        travels_as_columns: Whether a server sends a batch as the columns that a bound kernel fills.
    """

    kind: Steps | None = None
    state: Any = None
    obs_fields: tuple[str, ...] = ()
    travels_as_columns = False
    slots: Slots
    layouts: dict[int, Layout]
    sizes_vary: bool
    overhead: int

    @property
    @abc.abstractmethod
    def shares_data(self) -> bool:
        """Whether an item may use bytes of others, so that a few items say little about the size of many."""

    @abc.abstractmethod
    def check_kind(self, layouts: Sequence[Layout]) -> None:
        """Refuse a write of the other kind."""

    def takes_rows(self, rows: RowFormat) -> bool:
        """Whether a writer's steps can go into these contents. If not, the table is empty, and needs new ones."""
        return False

    @abc.abstractmethod
    def insert(self, items: Any, write: Write, layout_ids: np.ndarray, blob_ids: np.ndarray) -> Written:
        """Insert the first of a write's items, which have been checked: an `ItemView` or `StampedRows`.

        `blob_ids` has the store's id for each of their references. A full queue, or a lack of memory, stops it short.
        """

    @abc.abstractmethod
    def bind_insert(self, layout: Layout) -> tuple[Joining, InsertJoined] | None:
        """How to join and insert columns of this layout, which has no shared blobs. None if that cannot be bound."""

    def end_episodes(self, ends: np.ndarray) -> None:  # noqa: B027
        """End the running episodes of these streams."""

    @abc.abstractmethod
    def reader(self, view: str) -> "ItemReader | StepReader":
        """What reads the table in this view. It refuses a view that it cannot give."""

    def bound_reader(self, view: str) -> "ItemReader | StepReader | None":
        """The `reader`, if one kernel can read this view into arrays of fixed shapes."""
        return self.reader(view)

    def extent(self, view: str) -> Extent:
        """The rows that a view needs around a step. A table that was never written may yet hold steps."""
        return _extent_in(view, self.obs_fields)

    def keep_layouts(self, layout_ids: set[int]) -> None:  # noqa: B027
        """Forget the other `layouts`, which no item has any more."""

    @abc.abstractmethod
    def plan_rewrite(self, update: Update) -> Callable[[], int]:
        """Check all the values of an `update`, and return what writes them. That counts the live keys."""

    @abc.abstractmethod
    def bind_rewrite(self, view: str, count: int, names: Sequence[str]) -> Rewrite | None:
        """What writes these fields of `count` items in one kernel, if the values are arrays just as they are stored."""

    def keys_at(self, places: np.ndarray) -> np.ndarray | None:
        """The live keys at these places in order of arrival, if arithmetic finds them all."""
        return None

    @abc.abstractmethod
    def delete(self, keys: np.ndarray) -> int:
        """Remove these items, and return how many were live."""

    @abc.abstractmethod
    def emptied(self) -> "Contents":
        """Empty the slots, and return the contents to go on with. These keep the blobs, for `release_some`."""

    @abc.abstractmethod
    def release_some(self) -> bool:
        """Release some blobs of contents that were `emptied`. Returns whether more are left."""


@functools.lru_cache(maxsize=64)
def _extent_in(view: str, obs_fields: tuple[str, ...]) -> Extent:
    return extent_of(parse_view(view), obs_fields)


def sizes_vary_in(layout: Layout) -> bool:
    return layout.signature.ragged or any(place.codec == TEXT for place in layout.places)
