"""What a table admits now, by its limiter and by what it holds. The engine holds its lock around every call here."""

from replay_core.engine.choosers import Choosers
from replay_core.engine.index.state import TableState
from replay_core.protocol.calls import Admission, Need
from replay_core.spec.limiters import UNLIMITED, Counts
from replay_core.spec.table import Table


class AdmissionControl:
    """Tells how many rows a table can give or take now, and why a call must wait."""

    def __init__(self, config: Table, state: TableState, waiters: dict[Need, list[float]], choosers: Choosers) -> None:
        self._limiter = config.limiter
        self.may_block_inserts = config.limiter.may_block_inserts
        self._state = state
        self._waiters = waiters
        self._choosers = choosers
        self._uncounted_inserts = 0  # these two are what the limiter does not weigh
        self._uncounted_samples = 0
        self._let_in_until = 0  # a count of inserts, up to which the ratio is waived
        self.full_at_bytes: int | None = None  # a queue of this many bytes could not take its next item
        self._free_from = UNLIMITED  # from this size on, any batch is admitted
        if not config.max_times_sampled:
            self._free_from = config.limiter.unlimited_from()

    def counts(self) -> Counts:
        """The table as its limiter sees it."""
        state = self._state
        inserts = state.num_inserted - self._uncounted_inserts
        samples = state.num_sampled - state.num_returned - self._uncounted_samples
        return Counts(state.size + state.leased, inserts, samples)

    def set_counts(self, inserts: int, samples: int) -> None:
        state = self._state
        self._uncounted_inserts = state.num_inserted - inserts
        self._uncounted_samples = state.num_sampled - state.num_returned - samples

    def note_bulk(self, loaded: int, inserts_before: int) -> None:
        """Let loaded items count toward a ratio only as far as its minimum size."""
        counted = min(loaded, max(self._limiter.least_size() - inserts_before, 0))
        self._uncounted_inserts = self._state.num_inserted - inserts_before - counted

    def draws_left(self) -> int:
        """The rows that the items can give before `max_times_sampled` has used them all up."""
        state = self._state
        if not state.max_times:
            return UNLIMITED
        return state.size * state.max_times - state.draws_used

    def drawable(self, admitted: bool = False) -> int:
        """A batch that was `admitted` over all shards may put an inexact ratio in debt."""
        state = self._state
        if state.size >= self._free_from:
            return UNLIMITED
        if not state.size:  # whatever a user's limiter says
            return 0
        limiter = self._limiter
        if admitted and limiter.admits_whole_calls:
            if state.size + state.leased < limiter.least_size():
                return 0
            return self.draws_left()
        return min(limiter.drawable(self.counts()), self.draws_left())

    def _rows_left(self, need: Need) -> int:
        """The rows that the table could give for this need, whatever the limiter says."""
        return min(self.draws_left(), self._choosers.get(need.view, need.sampler).rows_left(need.rows))

    def is_full_of_bytes(self) -> bool:
        return self.full_at_bytes is not None and self._state.nbytes >= self.full_at_bytes

    def room(self, admission: Admission = Admission.ASK, by_bytes: bool = True) -> int:
        """An insert does not ask `by_bytes`: its items may be smaller than the one that last found the queue full."""
        limiter = self._limiter
        if not limiter.keeps_balance:
            if by_bytes and self.is_full_of_bytes():
                return 0
            return limiter.room(self.counts())
        if admission == Admission.BULK or (admission == Admission.CONTINUE and limiter.admits_whole_calls):
            return UNLIMITED
        if room := limiter.room(self.counts()):
            return room
        # A sampler that waits for unused items or whole views can't pay off the balance, so both would wait for ever.
        short = (need.rows - self._rows_left(need) for need in self._waiters if need.sampling)
        return max([0, self._let_in_until - self._state.num_inserted, *short])

    def note_asked(self, need: Need) -> None:
        """A loop on `can_sample` never waits. So each time that only whole views lack, as many steps may come in."""
        if need.sampling and self.drawable() >= need.rows:
            lacking = need.rows - self._rows_left(need)
            self._let_in_until = max(self._let_in_until, self._state.num_inserted + lacking)

    def admits(self, need: Need) -> bool:
        if need.sampling:
            return self.drawable() >= need.rows and self._rows_left(need) >= need.rows
        return self.room() > 0

    def explain(self, need: Need) -> str:
        """Why a sample or an insert must wait."""
        reason = self._explain(need)
        if self._state.leased:
            reason += f"; {self._state.leased} items are leased"
        if need.sampling and self._state.waiting:
            reason += f"; {self._state.waiting} steps wait for their horizon"
            if self._state.waiting >= self._state.max_size:
                reason += ", and fill max_size"
        return reason

    def _explain(self, need: Need) -> str:
        counts = self.counts()
        sampling = need.sampling
        rows = need.rows
        if sampling and self.drawable() >= rows:
            left = self._rows_left(need)
            return (
                f"the table holds {counts.size} steps, but with whole=True those that the sampler can choose give "
                f"{left or 'none'} of the {rows} rows: the others' views would be padded or cut short"
            )
        if sampling and self.draws_left() < rows and counts.size >= self._limiter.least_size() - 1:
            return f"the table holds {counts.size} items, which can give {self.draws_left()} of the {rows} rows"
        if not sampling and self.is_full_of_bytes():
            return f"the queue holds {self._state.nbytes} bytes and max_bytes allows {self._state.max_bytes}"
        return self._limiter.explain(counts, sampling)
