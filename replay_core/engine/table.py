"""A live table. The engine holds its lock around every call here."""

import ctypes
import time
from collections.abc import Sequence

import numpy as np

from replay_core.engine.calls import Admission, Standing
from replay_core.engine.config import Table, TableInfo
from replay_core.engine.indexes import Indexes
from replay_core.engine.leases import Leases
from replay_core.engine.limiters import UNLIMITED, Counts
from replay_core.engine.selectors import Selector
from replay_core.engine.waiters import Waiters
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.kernels import mutation, sampling
from replay_core.kernels.records import ITEM, TableState
from replay_core.limits import MAX_BATCH_BYTES, MAX_BATCH_ROWS
from replay_core.storage.layout import TEXT, Layout
from replay_core.storage.pages import grown
from replay_core.storage.store import RowStore
from replay_core.structure.signature import Signature
from replay_core.sync import complete


def priority_limit(*selectors: Selector) -> float:
    """Priorities stay below this, so that the sum of their weights cannot overflow."""
    steepest = max(selector.weight_exponent for selector in selectors)
    return 1e298 ** (1 / steepest) if steepest > 0.967 else np.inf


class LiveTable:
    def __init__(self, config: Table, store: RowStore) -> None:
        self.config, self.name, self.store = config, config.name, store
        self.signature = None if config.signature is None else Signature.of_spec(config.signature)
        self.layouts: dict[int, Layout] = {}  # by the engine's layout id
        self.priority_limit = priority_limit(config.sampler, config.remover)
        self.state = TableState(
            high=1,
            store=store.address,
            random=int(np.random.SeedSequence(config.seed).generate_state(1, np.uint64).view(np.int64)[0]),
            max_size=config.max_size,
            max_bytes=config.max_bytes or UNLIMITED,
            max_times=config.max_times_sampled or 0,
            keeps_all=config.limiter.keeps_all_items,
        )
        self.address = ctypes.addressof(self.state)
        self.uncounted_inserts = self.uncounted_samples = 0  # what the limiter does not weigh
        self.full_at_bytes: int | None = None  # a queue of this many bytes could not take its next item
        self.waiters = Waiters()
        self.leases = Leases(self.address)
        self.items = np.zeros(1, ITEM)
        self._uses = np.zeros(0, np.int32)
        self._largest_batch = min(MAX_BATCH_ROWS, config.limiter.largest_batch())
        if config.max_times_sampled:
            most = config.limiter.most_items(config.max_size)
            self._largest_batch = min(self._largest_batch, most * config.max_times_sampled)
        self._item_bytes, self._sizes_vary = 1, False
        self._free_from = UNLIMITED  # from this size on, any batch is admitted
        if not config.max_times_sampled:
            self._free_from = config.limiter.unlimited_from()
        self.reserve(1)

    @property
    def size(self) -> int:
        """Leased items included. `state.size` counts only those that can be drawn."""
        return self.state.size + self.state.leased

    def slots_in_order(self) -> np.ndarray:
        slots = np.empty(self.state.size, np.int32)
        mutation.list_slots(self.address, slots)
        return slots

    def reserve(self, count: int, past_max_size: bool = False) -> None:
        """Make room for `count` more items. Slot 0 is not an item, and one is inserted before another is evicted."""
        wanted = self.size + count + 2
        full = max(self.config.max_size + 2, wanted if past_max_size else 0)
        needed = min(wanted, full)
        if needed > len(self.items):
            # Slots cost nothing until they are filled, and growing means rebuilding the indexes.
            capacity = 512 if needed <= 512 else max(4 * needed, 2**23)
            items = grown(self.items[: self.state.high], full if 2 * capacity >= full else capacity)
            self.adopt(items, self.slots_in_order() if self.state.size else np.empty(0, np.int32))

    def adopt(self, items: np.ndarray, slots: np.ndarray) -> None:
        """Take `items` as the slots, and index the live ones, which `slots` lists oldest first."""
        indexes = Indexes(self.config.sampler, self.config.remover, len(items))
        complete(self._switch_slots, items, indexes, slots, self.state.indexes_number + 1)

    def _switch_slots(self, items: np.ndarray, indexes: Indexes, slots: np.ndarray, indexes_number: int) -> None:
        state = self.state
        self.items = items
        self._indexes = indexes
        state.items = items.ctypes.data
        state.buckets = indexes.buckets.ctypes.data
        state.bucket_bits = indexes.bucket_bits
        state.bounds = indexes.bound_levels.ctypes.data
        state.bounds_depth = len(indexes.bound_levels)
        state.sampler = indexes.sampler.address
        state.remover = indexes.remover.address
        mutation.relink(self.address, slots, indexes_number)

    def reserve_uses(self) -> None:
        """Make room to count this table's references to every row id."""
        if len(self._uses) < len(self.store.table):
            uses = grown(self._uses[: self.store.state.high], len(self.store.table))
            complete(self._switch_uses, uses)

    def _switch_uses(self, uses: np.ndarray) -> None:
        self.state.uses = uses.ctypes.data
        self._uses = uses

    def check_layouts(self, layouts: Sequence[Layout]) -> None:
        if not self.config.flexible:
            for layout in layouts:
                if conflict := (self.signature or layouts[0].signature).conflict(layout.signature):
                    raise SignatureError(conflict)

    def accept_layout(self, layout_id: int, layout: Layout) -> None:
        self._item_bytes = max(self._item_bytes, layout.signature.nbytes)
        self._sizes_vary |= any(place.codec == TEXT for place in layout.places) or layout.signature.ragged
        if self.signature is None and not self.config.flexible:
            self.signature = layout.signature
        self.layouts[layout_id] = layout  # last, since a layout that is listed is not checked again

    def counts(self) -> Counts:
        state = self.state
        samples = state.num_sampled - state.num_returned - self.uncounted_samples
        return Counts(state.size + state.leased, state.num_inserted - self.uncounted_inserts, samples)

    def _draws_left(self) -> int:
        state = self.state
        return state.size * state.max_times - state.draws_used if state.max_times else UNLIMITED

    def drawable(self, admitted: bool = False) -> int:
        if self.state.size >= self._free_from:
            return UNLIMITED
        if not self.state.size:  # whatever a user's limiter says
            return 0
        limiter = self.config.limiter
        if admitted and limiter.admits_whole_calls:
            return self._draws_left() if self.size >= limiter.least_size() else 0
        return min(limiter.drawable(self.counts()), self._draws_left())

    def _is_full_of_bytes(self) -> bool:
        return self.full_at_bytes is not None and self.state.nbytes >= self.full_at_bytes

    def room(self, admission: Admission = Admission.ASK, by_bytes: bool = True) -> int:
        """An insert does not ask `by_bytes`: its items may be smaller than the one that last found the queue full."""
        limiter = self.config.limiter
        if not limiter.keeps_balance:
            return 0 if by_bytes and self._is_full_of_bytes() else limiter.room(self.counts())
        if admission == Admission.BULK or (admission == Admission.CONTINUE and limiter.admits_whole_calls):
            return UNLIMITED
        # A sampler that waits for unused items can't pay off the balance, so holding inserts would block both.
        lacking = self.waiters.largest_sample() - self._draws_left()
        return limiter.room(self.counts()) or max(lacking, 0)

    def check_batch(self, rows: int) -> None:
        """Refuse a batch that no wait would ever get."""
        if not 0 <= rows <= self._largest_batch:
            raise InvalidInputError(
                f"a batch of {rows} can never be served: with max_size={self.config.max_size}, max_times_sampled="
                f"{self.config.max_times_sampled} and {self.config.limiter}, the most is {self._largest_batch}"
            )
        self.check_bytes(rows)

    def check_leasable(self) -> None:
        if self.state.max_times != 1:
            raise InvalidInputError(
                "a lease needs a table that gives each item once, such as Table.queue, "
                f"but max_times_sampled is {self.config.max_times_sampled}"
            )

    def check_blocked(self, rows: int) -> None:
        """Refuse a batch that must wait for items that the table has no room for."""
        config, state = self.config, self.state
        if state.keeps_all and not self.room() and not state.leased:
            full = f"max_bytes={config.max_bytes}" if self._is_full_of_bytes() else f"{config.limiter}"
            cause = f"{state.size} items fill {full}, and can give {self._draws_left()} rows"
        elif (most := self._most_by_bytes()) < config.limiter.least_size():
            cause = f"max_bytes={config.max_bytes} holds {most} items, and {config.limiter} needs more"
        elif state.max_times and most * state.max_times < rows:
            cause = f"max_bytes={config.max_bytes} holds {most} items, and max_times_sampled is {state.max_times}"
        else:
            return
        raise InvalidInputError(f"a batch of {rows} can never be served: {cause}")

    def _most_by_bytes(self) -> int:
        """How many items fit `max_bytes`, where that is known: they are all of one size and share no rows."""
        if self.config.max_bytes is None or self.signature is None or self.signature.ragged:
            return UNLIMITED
        if not self.layouts or any(layout.tracks for layout in self.layouts.values()):
            return UNLIMITED
        return self.config.max_bytes // self.signature.nbytes if self.signature.nbytes else UNLIMITED

    def check_bytes(self, rows: int) -> None:
        """Where items differ in size, only reading them tells what they take, so their mean stands in here."""
        too_many = self._sizes_vary and rows * self.state.nbytes > MAX_BATCH_BYTES * self.size
        if too_many or rows * self._item_bytes > MAX_BATCH_BYTES:
            raise InvalidInputError(f"a batch of {rows} would take more than the limit of {MAX_BATCH_BYTES} bytes")

    def admits(self, sampling: bool, rows: int) -> bool:
        return self.drawable() >= rows if sampling else self.room() > 0

    def explain(self, sampling: bool, rows: int) -> str:
        reason = self._explain(sampling, rows)
        return f"{reason}; {self.state.leased} items are leased" if self.state.leased else reason

    def _explain(self, sampling: bool, rows: int) -> str:
        counts = self.counts()
        if sampling and self._draws_left() < rows and counts.size >= self.config.limiter.least_size() - 1:
            return f"the table holds {counts.size} items, which can give {self._draws_left()} of the {rows} rows"
        if not sampling and self._is_full_of_bytes():
            return f"the queue holds {self.state.nbytes} bytes and max_bytes allows {self.config.max_bytes}"
        return self.config.limiter.explain(counts, sampling)

    def standing(self, sampling_: bool = True, rows: int = 0) -> Standing:
        sampling.measure(self.address, True)
        reason = "" if self.admits(sampling_, rows) else self.explain(sampling_, rows)
        state, largest = self.state, mutation.largest_priority(self.address)
        return Standing(
            state.size, state.mass, state.least, self.drawable(), self.room(), reason, largest, state.leased
        )

    def note_bulk(self, count: int, limiter_inserts_before: int) -> None:
        """Let `count` loaded items count toward a ratio only as far as its minimum size."""
        counted = min(count, max(self.config.limiter.least_size() - limiter_inserts_before, 0))
        self.uncounted_inserts = self.state.num_inserted - limiter_inserts_before - counted

    def clear(self) -> None:
        complete(self._clear)

    def _clear(self) -> None:
        mutation.delete_all(self.address)
        self.layouts, self._item_bytes = {}, 1
        self.state.num_unique_sampled = self.state.num_deleted_episodes = 0
        self.uncounted_inserts = self.state.num_inserted
        self.uncounted_samples = self.state.num_sampled - self.state.num_returned

    def info(self) -> TableInfo:
        config, state, counts, now = self.config, self.state, self.counts(), time.monotonic()
        return TableInfo(
            name=self.name,
            size=self.size,
            leased=state.leased,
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
            waiting=tuple(
                f"{'sample' if waiter.need.sampling else 'insert'}({waiter.need.rows}) has waited "
                f"{now - waiter.call_started:.0f} s: {self.explain(*waiter.need)}"
                for waiter in self.waiters
                if not self.admits(*waiter.need)
            ),
            sampler=config.sampler,
            remover=config.remover,
            limiter=config.limiter,
            max_times_sampled=config.max_times_sampled,
            flexible=config.flexible,
            metadata=config.metadata,
            service_rows=self.store.state.live,
            service_bytes=self.store.state.nbytes,
        )
