"""A live table. The engine holds its lock around every call here."""

import collections
import functools
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from replay_core.engine.admission import AdmissionControl
from replay_core.engine.choosers import Choosers
from replay_core.engine.contents import Contents
from replay_core.engine.index import mutation
from replay_core.engine.index.arrays import LinkedSlots, Slots, StepSlots
from replay_core.engine.index.sampling import BRIEF_ROWS, FOUND_LINES, look_up
from replay_core.engine.index.state import KeyCount, TableState
from replay_core.engine.items.contents import ItemContents
from replay_core.engine.taking.leases import Leases
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.jit import Record, keeping_gil
from replay_core.limits import MAX_BATCH_ROWS
from replay_core.protocol.calls import Need, TableStatus
from replay_core.protocol.sample_info import INFO_LINES
from replay_core.spec.kinds import Steps
from replay_core.spec.limiters import UNLIMITED
from replay_core.spec.selectors import Fifo, priority_limit
from replay_core.spec.signature import Signature
from replay_core.spec.table import Table, TableInfo
from replay_core.spec.views import ANY_STEP
from replay_core.storage.items.layout import Layout
from replay_core.storage.pool.blobs import LARGEST_SMALL_BLOB
from replay_core.storage.pool.store import BlobStore
from replay_core.storage.steps.rows import RowFormat

if TYPE_CHECKING:
    from replay_core.engine.steps.contents import StepContents


_MOST_TALLIES = 2**14
_update_briefly = keeping_gil(mutation.update)


class Tally(Record):
    """How many items, and ends of episodes, a table has had from one writer. A writer's state is checked against it."""

    count: int


@functools.cache
def import_steps() -> "type[StepContents]":
    """Only programs with steps wait for their kernels to compile. Call it first without the engine's lock."""
    from replay_core.engine.steps.contents import StepContents

    return StepContents


def _largest_batch(config: Table) -> int:
    largest = min(MAX_BATCH_ROWS, config.limiter.largest_batch())
    if not config.max_times_sampled:
        return largest
    return min(largest, config.limiter.most_items(config.max_size) * config.max_times_sampled)


class LiveTable:
    """A table's contents, with its limiter, choosers, leases and counts."""

    def __init__(self, config: Table, store: BlobStore, plans: np.ndarray, keys: KeyCount) -> None:
        """`plans` are those of all layouts in the engine, by id."""
        self.config = config
        self.name = config.name
        self.store = store
        self.priority_limit = priority_limit(config.sampler, config.remover)
        self.largest_batch = _largest_batch(config)
        self.state = TableState(
            high=1,
            store=store.state,
            plans=plans,
            keys=keys,
            random=int(np.random.SeedSequence(config.seed).generate_state(1, np.uint64).view(np.int64)[0]),
            max_size=config.max_size,
            max_bytes=config.max_bytes or UNLIMITED,
            max_times=config.max_times_sampled or 0,
            keeps_all=config.limiter.keeps_all_items,
        )
        self.slots: Slots = LinkedSlots(config, self.state)
        self.slots.reserve(1)
        self.contents: Contents = ItemContents(self.state, self.slots, store)
        # When each waiting call began, by what it needs. A thousand actors often have one need.
        self.waiters: dict[Need, list[float]] = {}
        self.seconds_waited = {True: 0.0, False: 0.0}  # by samples and by inserts
        self.choosers = Choosers(self.state, config.sampler, self.contents)
        self.admission = AdmissionControl(config, self.state, self.waiters, self.choosers)
        self.leases = Leases(self.state)
        self._slots_found = np.empty(256, np.int32)  # for the kernel that updates priorities

        self.signature: Signature | None = None
        if config.signature is not None:
            self.signature = Signature.of_spec(config.signature)
        self.routes: dict[str | None, np.ndarray] = {}  # by the text of each layout that it has accepted: its number
        self.plan_version = 0  # it changes whenever the calls that were bound to the table become outdated
        self.clears = 0
        self.next_memory_check: float = 1  # the size at which `memory.py` looks at the table again
        self.earlier_runs: dict[int, int] = {}  # by run id, the last version that this table was restored with
        self.tallies: collections.OrderedDict[int, Tally] = collections.OrderedDict()  # by writer, the latest last

    @property
    def size(self) -> int:
        """Leased items included. `state.size` counts only those that can be drawn."""
        return self.state.size + self.state.leased

    def tally_of(self, writer: int) -> Tally:
        """The tally of a writer that is writing. Those that have been silent longest are forgotten."""
        if writer not in self.tallies:
            self.tallies[writer] = Tally()
        self.tallies.move_to_end(writer)
        if len(self.tallies) > _MOST_TALLIES:
            self.tallies.popitem(last=False)
        return self.tallies[writer]

    def naming(self, error: InvalidInputError) -> InvalidInputError:
        return type(error)(f"table {self.name!r}: {error}")

    def check_layouts(self, layouts: Sequence[Layout]) -> None:
        """Refuse items that this table cannot hold."""
        if len(layouts) > 1 and any(layout.stream for layout in layouts):
            raise InvalidInputError("malformed items: steps must all have one layout")
        self.contents.check_kind(layouts)
        if layouts and layouts[0].stream:
            self._check_settings_suit(layouts[0].stream)
        if not self.config.flexible:
            signatures = [self._signature_of(layout) for layout in layouts]
            for signature in signatures:
                if conflict := (self.signature or signatures[0]).conflict(signature):
                    raise SignatureError(conflict)

    def _signature_of(self, layout: Layout) -> Signature:
        if not layout.stream:
            return layout.signature
        transition = RowFormat(layout).transition
        return transition.nested_as(self.signature) if self.signature else transition

    def _check_settings_suit(self, kind: Steps) -> None:
        config = self.config
        horizon = kind.horizon
        if config.limiter.keeps_all_items:
            cause = "a queue never evicts, and a step must outlast its own draw for the views of others"
        elif not isinstance(config.remover, Fifo):
            cause = f"steps leave oldest first, so the remover must be Fifo(), not {config.remover}"
        elif isinstance(horizon, int) and horizon > config.max_size:
            cause = f"horizon={horizon} would never arrive, since max_size is {config.max_size}"
        elif config.flexible:
            cause = "all its steps must have the same fields, so it cannot be flexible"
        else:
            return
        raise InvalidInputError(f"it cannot hold rc.Steps: {cause}")

    def accept_rows(self, rows: RowFormat) -> None:
        """Prepare for a writer's steps, which `check_layouts` has passed."""
        if not self.contents.takes_rows(rows):
            self.begin_steps(rows)

    def begin_steps(self, rows: RowFormat) -> "StepContents":
        """Give an empty table contents of steps. The caller has run `import_steps`."""
        slots = self.slots if isinstance(self.slots, StepSlots) else StepSlots(self.config, self.state)
        signature = self.signature or rows.transition
        steps = import_steps()(rows, signature, self.state, slots, self.store)
        slots.empty()
        self.signature = signature
        self._start_anew(steps)
        if rows.layout.tracks:
            self.store.expect_mixed_blobs()
        return steps

    def _start_anew(self, contents: Contents) -> None:
        self.contents = contents
        self.slots = contents.slots
        self.routes = {}
        self.plan_version += 1
        self.choosers.start_anew(contents)

    def accept_layout(self, layout_id: int, layout: Layout) -> None:
        """Prepare for items that `check_layouts` has passed."""
        assert isinstance(self.contents, ItemContents)
        if layout.tracks or layout.inline > LARGEST_SMALL_BLOB or self.config.flexible:
            self.store.expect_mixed_blobs()
        if self.signature is None and not self.config.flexible:
            self.signature = layout.signature
        if layout_id not in self.contents.layouts:
            self.plan_version += 1
        self.contents.accept_layout(layout_id, layout)

    def keep_layouts(self, layout_ids: set[int]) -> None:
        """Forget the other layouts, which no item has any more."""
        if len(layout_ids) < len(self.contents.layouts):
            self.routes = {}
            self.plan_version += 1
            self.contents.keep_layouts(layout_ids)

    def clear(self) -> Contents:
        """Empty the table. Returns what it held, whose blobs are yet to be released."""
        cleared = self.contents
        self._start_anew(cleared.emptied())
        self.clears += 1
        self.state.num_unique_sampled = 0
        self.state.num_deleted_episodes = 0
        self.admission.set_counts(inserts=0, samples=0)
        return cleared

    def set_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> int:
        """Set priorities. Returns how many keys were live, or REFUSED if a key or a priority is not valid."""
        update = _update_briefly if len(keys) <= BRIEF_ROWS else mutation.update
        return update(self.state, keys, priorities, self.priority_limit, self._slots_found)

    def look_up(self, keys: np.ndarray, all_steps: bool = False) -> tuple[np.ndarray, np.ndarray, int]:
        """The `info` and `found` lines of the live items among `keys`, and how many those are."""
        info = np.empty((INFO_LINES, len(keys)), np.int64)
        found = np.empty((FOUND_LINES, len(keys)), np.int32)
        return info, found, look_up(self.state, keys, all_steps, info, found)

    def keys(self, view: str, at: np.ndarray | None) -> np.ndarray | None:
        """The keys that arithmetic or a subset gives. None if the caller is to sort those of all slots instead."""
        try:
            shows_all = self.contents.reader(view).shows_all
            extent = self.contents.extent(view)
            if extent is ANY_STEP and (at is None or self.state.leased or shows_all):
                return None
            if at is not None and not view and (keys := self.contents.keys_at(at)) is not None:
                return keys
            return self.choosers.subset(extent).keys(at)
        except InvalidInputError as error:
            raise self.naming(error) from None

    def status(self, need: Need, is_brief: bool = False) -> TableStatus:
        """What the table would admit now. If it `is_brief`, that has just enough to divide a batch among shards."""
        state = self.state
        admission = self.admission
        chooser = self.choosers.get(need.view, need.sampler)
        mass, least = chooser.measure(not is_brief)
        population = state.size if chooser is self.choosers.own else chooser.population
        drawable = min(admission.drawable(), chooser.rows_left(2 * need.rows))
        if is_brief:
            return TableStatus(state.size, mass, 0.0, drawable, 0, population=population)
        reason = "" if admission.admits(need) else admission.explain(need)
        largest = mutation.largest_priority(state)
        return TableStatus(
            state.size, mass, least, drawable, admission.room(), reason, largest, state.leased, population
        )

    def info(self, service_memory: int) -> TableInfo:
        config = self.config
        state = self.state
        counts = self.admission.counts()
        return TableInfo(
            name=self.name,
            size=self.size,
            leased=state.leased,
            steps=self.contents.kind,
            transitions=next((layout.returns for layout in self.contents.layouts.values() if layout.returns), None),
            pending_steps=state.waiting,
            num_expired=state.num_expired,
            max_size=config.max_size,
            bytes=state.nbytes,
            max_bytes=config.max_bytes,
            num_inserted=state.num_inserted,
            num_sampled=state.num_sampled,
            num_unique_sampled=state.num_unique_sampled,
            num_removed=state.num_removed,
            num_episodes=state.num_episodes,
            num_deleted_episodes=state.num_deleted_episodes,
            limiter_inserts=counts.inserts,
            limiter_samples=counts.samples,
            signature=self.signature and self.signature.spec(),
            waiting=tuple(self._describe_waits()),
            sampler=config.sampler,
            remover=config.remover,
            limiter=config.limiter,
            max_times_sampled=config.max_times_sampled,
            flexible=config.flexible,
            metadata=config.metadata,
            service_rows=self.store.state.live,
            service_bytes=self.store.state.nbytes,
            service_memory=service_memory,
        )

    def _describe_waits(self) -> Iterator[str]:
        for need, starts in self.waiters.items():
            if not self.admission.admits(need):
                call = f"{'sample' if need.sampling else 'insert'}({need.rows})"
                for start in starts:
                    yield f"{call} has waited {time.monotonic() - start:.0f} s: {self.admission.explain(need)}"
