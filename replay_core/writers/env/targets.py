"""A writer's tables, each with its outbox."""

import abc

import numpy as np

from replay_core.client.inserter import PendingItems
from replay_core.gate import call_back
from replay_core.jit import keeping_gil
from replay_core.protocol.calls import NO_ENDS, NO_PRIORITIES
from replay_core.spec.keys import as_priorities
from replay_core.spec.kinds import Episodes, Implied, ItemKind, Sequences, Steps, Transitions, default_view_of
from replay_core.spec.signature import Signature
from replay_core.storage.batches.reading import ColumnBlock, finish, read
from replay_core.storage.items.cutters import CutPlan
from replay_core.storage.items.cutting import Cutter
from replay_core.storage.items.layout import Layout
from replay_core.storage.items.packed import ItemView
from replay_core.storage.pool.blobs import Blob
from replay_core.storage.pool.pages import lazy_zeros
from replay_core.storage.pool.store import BlobStore
from replay_core.storage.steps.returns import overflow_error
from replay_core.storage.steps.rows import DEFAULT_HORIZON, MOST_HORIZON, EpisodeEnd, StepStamp
from replay_core.storage.steps.spots import locate_stamped
from replay_core.storage.steps.stamped import StampedRows
from replay_core.storage.steps.step_columns import NO_STEPS, LocatedSteps
from replay_core.storage.steps.views import ViewPlan
from replay_core.writers.env.outboxes import WHOLE_EPISODE, ItemOutbox, Outbox, StepOutbox, drop_items, drop_steps
from replay_core.writers.env.schema import RowPlan

_OUTBOX_BYTES = 2**23
# Of a batch for a priority function.
_BATCH_BYTES = 2**25
_EPISODES_AT_ONCE = 16
_drop_steps = keeping_gil(drop_steps)
_locate_stamped = keeping_gil(locate_stamped)


class Target(abc.ABC):
    """One table of an env writer, with its outbox and its priority function. A subclass first sets the attributes.

    Attributes:
        signature: Of an item, as a priority function gets it.
        item_bytes: What an item takes in the outbox.
        items_an_entry: The most that one entry completes.
    """

    outbox: Outbox
    layouts: tuple[Layout]
    signature: Signature
    item_bytes: int
    items_an_entry: int
    ends = NO_ENDS  # the array of a `StepOutbox`

    def __init__(self, table: str, kind: ItemKind, store: BlobStore, most: int) -> None:
        """The outbox has room for `limit` items, which is at `most` so many, and for those of one more entry."""
        self.table = table
        self.kind = kind
        self.priority = kind.priority
        self.limit = max(min(most, _OUTBOX_BYTES // self.item_bytes), 1)
        self.homes = self.outbox.homes = np.empty(self.limit + self.items_an_entry, np.int32)
        self._store = store
        self._priorities = self.outbox.priorities = np.empty(len(self.homes) if self.priority else 0)
        self._batch_size = _EPISODES_AT_ONCE
        if not self.signature.ragged:
            self._batch_size = max(_BATCH_BYTES // max(self.signature.nbytes, 1), 1)

    @abc.abstractmethod
    def pending(self) -> PendingItems:
        """The items in the outbox."""

    @abc.abstractmethod
    def confirm(self, count: int) -> None:
        """Take the first `count` items out, since they are in their table."""

    @abc.abstractmethod
    def _read(self, start: int, stop: int) -> list[ColumnBlock]:
        """Some of the items in the outbox, as the priority function gets them."""

    def priorities(self) -> np.ndarray:
        """The outbox's priorities. Items share their steps but batches don't, so they are read a few at a time."""
        if self.priority is None:
            return NO_PRIORITIES
        outbox = self.outbox
        while (start := outbox.weighed) < outbox.count:
            stop = min(start + self._batch_size, outbox.count)
            (block,) = self._read(start, stop)
            if not block.is_plain:
                block = finish(block)
            given = call_back(self.priority, block.signature.nest(block.arrays))
            if type(given) is not np.ndarray or given.dtype.kind != "f" or given.shape != (stop - start,):
                given = as_priorities(given, stop - start)  # in any case, the table checks the values
            self._priorities[start:stop] = given
            outbox.weighed = stop
        return self._priorities[: outbox.count]


class ItemTarget(Target):
    """A table whose items are cut when they are written."""

    outbox: ItemOutbox

    def __init__(self, table: str, kind: ItemKind, store: BlobStore, most: int, num_envs: int, plan: CutPlan) -> None:
        self.layouts = (plan.layout,)
        self.signature = plan.layout.signature
        self.outbox = outbox = ItemOutbox(cutter=_own_copy(plan.cutter), length=1, stride=1)
        self.items_an_entry = 4
        if isinstance(kind, Transitions):
            outbox.length = kind.n_step
            self.items_an_entry += kind.n_step  # an episode's end completes so many at once
        elif isinstance(kind, Sequences):
            outbox.length = kind.length
            outbox.stride = kind.stride or kind.length
            outbox.burn_in = kind.burn_in
            outbox.pad = kind.pad
            outbox.across_episodes = kind.across_episodes
        elif isinstance(kind, Episodes):
            outbox.length = WHOLE_EPISODE
        self.item_bytes = 4 * (1 + plan.cutter.fixed_refs + (outbox.length + outbox.burn_in) * plan.cutter.step_refs)
        super().__init__(table, kind, store, most)
        self._heads = outbox.heads = np.empty(len(self.homes), np.int32)
        self.starts = outbox.starts = np.zeros(num_envs, np.int64)
        self.covered = outbox.covered = np.zeros(num_envs, np.int64)

    def pending(self) -> ItemView:
        if self.outbox.cutter.has_overflowed:
            raise overflow_error()
        return ItemView(self._store.blobs, self._heads[: self.outbox.count], self.layouts)

    def confirm(self, count: int) -> None:
        drop_items(self._store.state, self.outbox, count)

    def _read(self, start: int, stop: int) -> list[ColumnBlock]:
        return read(ItemView(self._store.blobs, self._heads[start:stop], self.layouts))


def _own_copy(cutter: Cutter) -> Cutter:
    """A copy for one writer. Writers share their plans, and a cutter is written to as it works."""
    copy: Cutter = Cutter.from_buffer_copy(cutter)  # type: ignore[attr-defined]
    copy.tracks = cutter.tracks.owner
    copy.steps = np.empty(len(cutter.steps), np.int64)
    return copy


def _horizon_of(kind: Steps) -> int:
    if isinstance(kind.horizon, Implied) and kind.default_view is None:  # another's write may yet set one
        return DEFAULT_HORIZON
    return kind.horizon if isinstance(kind.horizon, int) else MOST_HORIZON


class StepTarget(Target):
    """A table of `Steps`. Its priority function gets one-step transitions."""

    outbox: StepOutbox
    items_an_entry = 1

    def __init__(self, table: str, kind: ItemKind, store: BlobStore, most: int, num_envs: int, plan: RowPlan) -> None:
        assert isinstance(kind, Steps)
        rows = plan.rows
        self.layouts = (rows.layout,)
        self.signature = plan.signature
        self.item_bytes = rows.row_bytes
        self._view = kind.priority and ViewPlan(rows, plan.signature, Transitions())
        self._gamma = default_view_of(kind).gamma
        self.outbox = outbox = StepOutbox(
            row_bytes=rows.row_bytes,
            obs_start=rows.obs_start,
            refs_start=rows.layout.refs_start,
            horizon=_horizon_of(kind),
            obs_fields=plan.obs_fields,
            step_fields=plan.step_fields,
            tracks=plan.tracks,
            rows_high=1,
        )
        super().__init__(table, kind, store, most)
        capacity = num_envs + 2 * len(self.homes) + 2
        self.pool = outbox.pool = lazy_zeros(capacity * rows.row_bytes, np.uint8)
        self.last_rows = outbox.last_rows = np.zeros(num_envs, np.int32)
        self.ends = outbox.ends = np.empty(len(self.homes), EpisodeEnd.dtype)
        self._rows = outbox.rows = lazy_zeros(capacity, Blob.dtype)
        self._stamps = outbox.stamps = np.empty(len(self.homes), StepStamp.dtype)
        outbox.free_rows = np.empty(capacity, np.int32)

    def pending(self) -> StampedRows:
        return StampedRows(self._stamps[: self.outbox.count], self._rows, self._store.blobs, self.layouts)

    def confirm(self, count: int) -> None:
        _drop_steps(self._store.state, self.outbox, count)

    def _read(self, start: int, stop: int) -> list[ColumnBlock]:
        assert self._view is not None
        lines = np.empty((stop - start) * self._view.record.width, np.int64)
        _locate_stamped(self._view.record, self._rows, self._stamps, start, self._gamma, lines)
        return LocatedSteps(self._view, lines, self._store.blobs, NO_STEPS).read()
