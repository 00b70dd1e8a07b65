"""An env writer's log of entries, copied into blocks that its thread takes over."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from replay_core.client.inserter import Rider
from replay_core.client.state import ClientState
from replay_core.errors import ClosedError, ReentrantCallError, ReplayError, UnavailableError
from replay_core.gate import gated, run_locked
from replay_core.protocol.calls import Admission, Update
from replay_core.spec.kinds import ItemKind, Steps, Transitions
from replay_core.waiting import Deadline
from replay_core.writers.env.boundaries import EnvStates
from replay_core.writers.env.builder import ItemBuilder
from replay_core.writers.env.entries import END, KINDS, STEP, Entries, EntryBlock, cell_bytes, new_column
from replay_core.writers.env.parts import StepParts
from replay_core.writers.env.plain import LEFT_IN_OUTBOX, NOT_PLAIN, TAKEN, TO_PREPARE, TO_STAGE, PlainSteps
from replay_core.writers.env.schema import Schema
from replay_core.writers.env.targets import StepTarget
from replay_core.writers.sender import Sender

if TYPE_CHECKING:
    from replay_core.engine.tables import Tables
    from replay_core.writers.env.direct import DirectWrites

_BLOCK_BYTES = 2**22
_BLOCK_ENTRIES = 2**13
_TEXT_BLOCK_ENTRIES = 64  # text is weighed only when its block is handed over
_MOST_DIRECT_BYTES = 2**21  # of a step; a larger one would hold the locks for too long
_LEAST_MAX_BYTES = 2**28  # in a table with less, a step's blobs must be measured
_MOST_ENVS_CUT_DIRECTLY = 64  # a step of more hides the cost of the log, whose thread works beside the caller


class StepLog(Sender):
    """Holds an env writer's entries until they are sent: by its thread, or by a call of its client that needs them.

    `plan` sets `builder`, and comes before the first entry. `plan_plain` sets `plain` and `direct`.
    """

    builder: ItemBuilder
    plain: PlainSteps

    def __init__(
        self,
        client: ClientState,
        writer: object,
        admission: Admission,
        max_buffer_bytes: int,
        flush_interval: float,
        timeout: float | None,
    ) -> None:
        self.direct: DirectWrites | None = None
        self.block_entries = 1
        self._is_planned = False
        self._num_envs = 0
        self._may_send_here = False
        self._block: EntryBlock | None = None
        self._entry_bytes = 0
        # Up to the last hand-over.
        self._entries = 0
        self._steps = 0
        self._finished = False  # `close` has ended the episodes, even if its flush then timed out
        super().__init__(client, writer, admission, max_buffer_bytes, flush_interval, timeout)

    def plan(self, kinds: Mapping[str, ItemKind], schema: Schema, num_envs: int) -> None:
        """Fix the log's fields. It may be called again until the first entry is appended."""
        with self.lock:
            self.direct = None
            self._block = None
            self.builder = ItemBuilder(self.worker, kinds, schema, num_envs)
            self._num_envs = num_envs
            self._is_planned = True
            # Only the thread reports keys, spreads items over shards, and codes frames, which takes long.
            self._may_send_here = not (self.worker.on_keys or self.client.backend.is_sharded or schema.has_coders)
            self.is_count_exact = all(isinstance(kind, (Steps, Transitions)) for kind in kinds.values())
            self._entry_bytes = sum(map(cell_bytes, schema.staged))
            most = _TEXT_BLOCK_ENTRIES if schema.has_texts else _BLOCK_ENTRIES
            block_bytes = min(_BLOCK_BYTES, self.max_buffer_bytes // 4)
            self.block_entries = max(min(block_bytes // self._entry_bytes, most), 1)

    def plan_plain(self, parts: StepParts, envs: EnvStates) -> None:
        """Prepare for plain steps, and write them directly where the table allows it."""
        builder = self.builder
        self.plain = PlainSteps(parts, builder.schema.staged, envs)
        tables = self.embedded_tables()
        if tables is None:
            return
        (target,) = builder.targets
        config = tables[target.table].config
        if self.plain.nbytes > _MOST_DIRECT_BYTES or self._num_envs * target.items_an_entry > target.limit:
            return
        # These kernels are compiled only for programs that come here.
        if isinstance(target, StepTarget):
            if builder.state.width and (config.max_bytes or math.inf) < _LEAST_MAX_BYTES:
                return
            from replay_core.writers.env.direct_steps import write_step
        else:
            if target.priority or config.max_bytes or self._num_envs > _MOST_ENVS_CUT_DIRECTLY:
                return
            if config.limiter.keeps_balance:  # that admits a flush whole, and would hold the same items one by one
                return
            from replay_core.writers.env.direct_items import write_step
        from replay_core.writers.env.direct import DirectWrites

        self.direct = DirectWrites(tables, self.plain, builder, write_step)

    def embedded_tables(self) -> "Tables | None":
        """The service's tables, if a kernel can write straight into them.

        That needs one table, in this process and in memory, and steps whose blobs no Python code makes.
        """
        engine = self.client.backend.engine
        if engine is None or engine.store.disk or len(self.builder.targets) > 1 or self.builder.schema.has_coders:
            return None
        return engine.tables

    def check_running(self) -> None:
        if self._finished:
            raise ClosedError("the writer is being closed")

    def append(self, runs: Sequence[Entries]) -> None:
        """Copy entries into the log. Blocks while the buffer is full."""
        self.stage(self._append, runs)

    def _append(self, runs: Sequence[Entries]) -> None:
        self.check_running()
        added = 0
        for envs, _, _ in runs:
            added += len(envs)
        if not added:
            return
        block = self._block_with_room(added)
        count = block.staged.count
        for envs, kinds, values in runs:
            rows = slice(count, count + len(envs))
            for column, value in zip(block.columns, (envs, kinds, *values)):
                column[rows] = value
            count = rows.stop
        block.staged.count = count

    def append_job(self, job: Callable[[], None], nbytes: int) -> None:
        """Have the thread run a job after the entries so far. Blocks while the buffer is full."""

        def submit() -> None:
            self.check_running()
            self.collect()
            self.worker.submit(job, nbytes)

        self.stage(submit)

    def append_plain(self, values: tuple[Any, ...], direct: "DirectWrites | None") -> int:
        """Write a step directly if that is possible now, or else stage it. `read_step` describes values and result."""
        if direct is not None:
            self.client.check_usable()
            status = TO_STAGE
            if not self._backlog.entries:
                status = run_locked(direct.lock, direct.write, values)
            if status == TO_STAGE and self.catch_up():
                status = run_locked(direct.lock, direct.write, values)
            if status == TO_PREPARE:
                direct.prepare()
                status = run_locked(direct.lock, direct.write, values)
            if status == LEFT_IN_OUTBOX:
                run_locked(self.lock, self._stage, lambda: None)  # which gives the rest a place in the client's queue
                return TAKEN
            if status <= NOT_PLAIN:
                return status
        return self.stage(self._stage_plain, values)

    def _stage_plain(self, values: tuple[Any, ...]) -> int:
        return self.plain.stage(values, self._block_with_room(self._num_envs))

    def _block_with_room(self, entries: int) -> EntryBlock:
        """The block for entries that are about to be staged. A full one is handed over first."""
        if self._finished:
            self.check_running()
        self.builder.state.is_caught_up = False
        block = self._block
        if block is None or block.staged.count + entries > block.capacity:
            return self._start_block(max(self.block_entries, entries))
        return block

    @gated
    def _start_block(self, capacity: int) -> EntryBlock:
        self.collect(keep_block=False)
        self._block = EntryBlock([new_column(field, capacity) for field in self.builder.schema.staged])
        return self._block

    def collect(self, keep_block: bool = True) -> None:
        block = self._block
        if block is None or not block.staged.count:
            if self._is_planned and not self.worker.jobs and self.builder.has_unsent():  # a reader has left them
                self.worker.submit(self.builder.send)
            return
        columns = [column[block.staged.first : block.staged.count] for column in block.columns]
        count = len(columns[KINDS])
        keep_block = keep_block and 2 * count < block.capacity  # or a few steps would hold a whole block
        if keep_block:
            columns = [column.copy() for column in columns]
        nbytes = count * self._entry_bytes
        for column in columns:
            if column.dtype.hasobject:
                nbytes += sum(map(len, filter(None, column.flat)))
        job = functools.partial(self.builder.take, EntryBlock(columns, count))
        self._entries, self._steps = self._totals()
        self.worker.submit(job, nbytes)
        block.staged.first = 0
        block.staged.count = 0
        self._block = block if keep_block else None

    def finish(self) -> None:
        if self._is_planned and not self._finished:
            self._append([(np.arange(self._num_envs), END, ())])
        self._finished = True

    def _totals(self) -> tuple[int, int]:
        """The entries that were ever appended, and the steps among them."""
        state = self.builder.state
        # A reader builds entries only when all that were handed over are built.
        entries = max(self._entries, state.entries_taken)
        steps = max(self._steps, state.steps_taken)
        if (block := self._block) is None:
            return entries, steps
        kinds = block.columns[KINDS][block.staged.first : block.staged.count]
        return entries + len(kinds), steps + int(np.count_nonzero(kinds == STEP))

    def count_unconfirmed(self) -> int:
        """Count one item for each step or, of kinds that are yet to be cut, one or two windows for each entry."""
        with self.lock:
            if not self._is_planned:
                return 0
            entries, steps = self._totals()
            entries -= self.builder.state.entries_taken
            if not self._finished:
                entries += self._num_envs  # the ends that a close adds
            total = -int(np.count_nonzero(self.worker.keys))
            for target in self.builder.targets:
                kind = target.kind
                if isinstance(kind, (Steps, Transitions)):
                    total += steps - target.outbox.confirmed
                else:
                    total += target.outbox.count + (2 * entries if getattr(kind, "across_episodes", False) else entries)
            return total

    @gated
    def catch_up(self) -> bool:
        """Deliver what is pending, if that is quick, so that a step may be written directly. Returns whether it may."""
        backlog = self._backlog
        if self.worker.jobs or not backlog.is_quick_to_deliver():
            return False
        self.check(self.timeout)
        if backlog.entries:
            backlog.deliver(self.client.begin("the writer's step", self.timeout))
        with self.lock:
            if backlog.entries:
                return False
            is_staged = self._block is not None and self._block.staged.count
            is_behind = is_staged or self._finished or self.worker.is_busy() or self.builder.has_unsent()
            self.builder.state.is_caught_up = not is_behind
            return not is_behind

    # A reader that does the thread's work saves the switches between them.

    @property
    def is_quick(self) -> bool:
        return self.direct is not None and not self.direct.has_priority and not self.worker.jobs

    def deliver_at_once(self, place: int) -> bool:
        """Append a direct step that lacks only its priorities. It may run outside the gate."""
        direct = self.direct
        if direct is None or not direct.has_priority:
            return False
        return run_locked(self.lock, self._holds_only, place) and direct.append_weighed()

    def _holds_only(self, place: int) -> bool:
        return place == self.worker.place and not self.worker.is_busy()

    def offer(self, place: int, deadline: Deadline, first: Sequence[Update] = (), rider: Rider | None = None) -> bool:
        """Build and send on the calling thread, in the worker's turn. `collect` picks up what that leaves."""
        worker = self.worker
        if not self._may_send_here or worker.is_busy():
            return False

        def send() -> bool:
            with self.lock:
                if self._block is None or self._finished or not self._holds_only(place):
                    return False
                if not self.builder.build_here(self._block):
                    return False
            worker.inserter.send_first(first)
            return self.builder.send_here(deadline, rider)

        if worker.turn.is_mine():
            raise ReentrantCallError()
        try:
            return bool(worker.turn.try_run(send))
        except (UnavailableError, ClosedError, ReentrantCallError):  # the caller would meet these too
            raise
        except (ReplayError, MemoryError):  # the thread waits these out, or keeps them for the writer
            return False
