"""An env writer's log of entries, copied into blocks that its thread takes over."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from replay_core.client.inserter import Rider
from replay_core.client.state import ClientState
from replay_core.errors import ClosedError, InvalidInputError
from replay_core.gate import gated
from replay_core.protocol.calls import Admission
from replay_core.spec import arrays
from replay_core.spec.compression import Codecs
from replay_core.spec.kinds import ItemKind, Steps, Transitions
from replay_core.spec.signature import Field
from replay_core.storage.pool.buffers import allocate
from replay_core.waiting import Deadline
from replay_core.writers.env.builder import Builder
from replay_core.writers.env.entries import END, ENVS, FIRST_FIELD, KINDS, Entries, EntryBlock
from replay_core.writers.env.parts import StepParts
from replay_core.writers.env.plain import PlainSteps
from replay_core.writers.env.planning import StepPlanner
from replay_core.writers.env.schema import Schema
from replay_core.writers.env.targets import StepTarget
from replay_core.writers.jobs import Job
from replay_core.writers.sender import Sender
from replay_core.writers.worker import FLUSH_SECONDS

if TYPE_CHECKING:
    from replay_core.writers.env.direct import DirectWrites

_BLOCK_BYTES = 2**22
_BLOCK_ENTRIES = 2**13
_TEXT_BLOCK_ENTRIES = 64  # text is weighed only when its block is handed over
_LEAST_MAX_BYTES = 2**28  # in a table with less, a step's blobs must be measured
_MOST_ENVS_CUT_DIRECTLY = 64  # a step of more hides the cost of the log, whose thread works beside the caller


class StepLog:
    """Holds an env writer's entries until they are sent.

    It does not refer to its writer, so a dropped writer can be collected.
    """

    def __init__(
        self,
        client: ClientState,
        items: Mapping[str, ItemKind],
        num_envs: int,
        *,
        priority: Callable[[Any], Any] | None,
        compress: bool | Sequence[str] | Codecs | None,
        max_buffer_bytes: int,
        timeout: float | None,
        flush_interval: float = FLUSH_SECONDS,
        admission: Admission = Admission.ASK,
    ) -> None:
        if priority is not None and not callable(priority):
            raise InvalidInputError(f"priority must be a function of a batch of items, got {priority!r}")
        self.planner = StepPlanner(client, items, compress, timeout)
        self._client = client
        self._num_envs = num_envs
        self._priority = priority
        self._fields: list[Field] = []  # of a block's columns
        self._block: EntryBlock | None = None
        self.builder: Builder | None = None
        self._entry_bytes = 0
        # Up to the last hand-over.
        self._entries = 0
        self._steps = 0
        self.block_entries = 1
        self._finished = False  # `close` has ended the episodes, even if its flush then timed out
        self.sender = Sender(
            client, self._collect, max_buffer_bytes=max_buffer_bytes, timeout=timeout, admission=admission,
            flush_interval=flush_interval, finish=self._finish, tally=self._tally, send_here=self._send_here,
        )  # fmt: skip
        self.sender.start()

    def plan(self, parts: StepParts) -> StepParts:
        """Fix the log's fields, and return the parts with the dtypes that the tables already have.

        It may be called again until the first entry is appended.
        """
        parts, schema = self.planner.plan(parts)
        with self.sender.lock:
            self._set_fields(schema)
        return parts

    def _set_fields(self, schema: Schema) -> None:
        self.sender.delivery.is_plain = False
        self.sender.delivery.append_step = None
        self._block = None
        self.builder = Builder(self.sender.worker, self.planner.kinds, schema, self._num_envs, self._priority)
        self._fields = [Field((), np.int32), Field((), np.int8), *(source.staged for source in schema.sources)]
        self._entry_bytes = sum(_cell_bytes(field) for field in self._fields)
        most = _TEXT_BLOCK_ENTRIES if schema.has_texts else _BLOCK_ENTRIES
        block_bytes = min(_BLOCK_BYTES, self.sender.max_buffer_bytes // 4)
        self.block_entries = max(min(block_bytes // self._entry_bytes, most), 1)

    def check_running(self) -> None:
        if self._finished:
            raise ClosedError("the writer is being closed")

    def append(self, runs: Sequence[Entries]) -> None:
        """Copy entries into the log. Blocks while the buffer is full."""
        self.sender.stage(self._append, runs)

    def _append(self, runs: Sequence[Entries]) -> None:
        self.check_running()
        if self.builder is not None:
            self.builder.state.is_caught_up = False
        added = 0
        for envs, _, _ in runs:
            added += len(envs)
        if not added:
            return
        block = self._block
        if block is None or block.staged.count + added > block.capacity:
            block = self._start_block(added)
        columns = block.columns
        count = block.staged.count
        for envs, kinds, values in runs:
            rows = slice(count, count + len(envs))
            columns[ENVS][rows] = envs
            columns[KINDS][rows] = kinds
            for index, value in enumerate(values, FIRST_FIELD):
                columns[index][rows] = value
            count = rows.stop
        block.staged.count = count

    def append_job(self, job: Job, nbytes: int) -> None:
        """Have the thread run a job after the entries so far. Blocks while the buffer is full."""

        def submit() -> None:
            self._collect()
            self.sender.worker.submit(job, nbytes)

        self.sender.stage(submit)

    def plain_steps(self, parts: StepParts, batch_shape: tuple[int, ...], **options: bool) -> PlainSteps:
        """Call after `plan`."""
        return PlainSteps(parts, [_new_column(field, 0) for field in self._fields], batch_shape, **options)

    def append_plain(self, plain: PlainSteps, values: tuple[Any, ...], are_columns: bool, waiting: np.ndarray) -> int:
        """Call through the sender's `stage`. `plain.read_step` describes the arguments and the result."""
        if self._finished:
            raise ClosedError("the writer is being closed")
        assert self.builder is not None
        self.builder.state.is_caught_up = False
        block = self._block
        if block is None or block.staged.count + self._num_envs > block.capacity:
            block = self._start_block(self._num_envs)
        return plain.stage(values, are_columns, waiting, block)

    def direct_writes(self, plain: PlainSteps) -> "DirectWrites | None":
        """None unless the one table is in this process and in memory, and no Python code makes the steps' blobs."""
        builder = self.builder
        engine = self._client.backend.engine
        assert builder is not None
        target, *others = builder.targets
        if engine is None or engine.store.disk or others or not builder.can_work_here:
            return None
        # Their kernels are compiled only for programs that come here.
        from replay_core.writers.env.direct import MOST_BYTES

        config = engine.tables[target.table].config
        if plain.nbytes > MOST_BYTES or self._num_envs * target.items_an_entry > builder.state.outbox_limit:
            return None
        delivery = self.sender.delivery
        if isinstance(target, StepTarget):
            from replay_core.writers.env.direct_steps import DirectSteps

            if builder.state.width and (config.max_bytes or math.inf) < _LEAST_MAX_BYTES:
                return None
            steps = DirectSteps(engine, plain, builder.state, target, self.sender.worker)
            delivery.is_plain = not target.priority
            delivery.append_step = steps.append_weighed if target.priority else None
            return steps
        if target.priority or config.max_bytes or self._num_envs > _MOST_ENVS_CUT_DIRECTLY:
            return None
        if config.limiter.keeps_balance:  # it admits a flush whole, and would hold the same items one by one
            return None
        from replay_core.writers.env.direct_items import DirectItems

        delivery.is_plain = True
        return DirectItems(engine, plain, builder.state, target, self.sender.worker)

    @gated
    def catch_up(self) -> bool:
        """Deliver what is pending, if that is quick. Returns whether nothing is left."""
        sender = self.sender
        if sender.worker.jobs or not self._client.backlog.is_quick_to_deliver():
            return False
        sender.check(sender.timeout)
        if self._client.backlog.entries:
            self._client.backlog.deliver(self._client.begin("the writer's step", sender.timeout))
        with sender.lock:
            return not self._client.backlog.entries and self._note_caught_up()

    def _note_caught_up(self) -> bool:
        builder = self.builder
        worker = self.sender.worker
        assert builder is not None
        is_staged = self._block is not None and self._block.staged.count
        is_over = self._finished or worker.closed or worker.error
        builder.state.is_caught_up = not (is_over or is_staged or worker.jobs or builder.has_unsent())
        return builder.state.is_caught_up

    @gated
    def _start_block(self, entries: int) -> EntryBlock:
        """Hand the present block over, and make one with room for at least so many entries."""
        self._collect(keep_block=False)
        self._block = EntryBlock([_new_column(field, max(self.block_entries, entries)) for field in self._fields])
        return self._block

    def _totals(self) -> tuple[int, int]:
        """The entries that were ever appended, and the steps among them."""
        if self.builder is None:
            return 0, 0
        state = self.builder.state
        entries, steps = (0, 0) if self._block is None else self._block.count_unbuilt()
        # A reader builds entries only when all that were handed over are built.
        return entries + max(self._entries, state.entries_taken), steps + max(self._steps, state.steps_taken)

    def _tally(self) -> str:
        """Each step is one transition. Other kinds are not cut yet: an entry completes one item, or two windows."""
        if self.builder is None:
            return "0"
        entries, steps = self._totals()
        entries -= self.builder.state.entries_taken
        if not self._finished:
            entries += self._num_envs  # the ends that a close adds
        total = 0
        is_exact = True
        for table, kind in self.planner.kinds.items():
            if isinstance(kind, (Steps, Transitions)):
                total += steps - self.builder.confirmed(table)
            else:
                total += 2 * entries if getattr(kind, "across_episodes", False) else entries
                total += self.builder.unconfirmed(table)
                is_exact = False
        return str(total) if is_exact else f"up to {total}"

    def _send_here(self, deadline: Deadline, rider: Rider | None) -> bool:
        """Build and send on the calling thread, which has the worker's turn. Returns whether nothing is left."""
        builder = self.builder
        if builder is None or not builder.can_work_here:
            return False
        with self.sender.lock:
            if self._block is None or self._finished or self.sender.worker.jobs or not builder.build_here(self._block):
                return False
        return builder.send_here(deadline, rider)

    def _collect(self, keep_block: bool = True) -> None:
        builder = self.builder
        block = self._block
        if builder is None:
            return
        if block is None or not block.staged.count:
            if not self.sender.worker.jobs and builder.has_unsent():  # a reader has left them
                self.sender.worker.submit(builder.send, 0)
            return
        columns = block.unbuilt()
        count = len(columns[ENVS])
        next_block = None
        if keep_block and 2 * count < block.capacity:  # or a few steps would hold a whole block
            columns = [column.copy() for column in columns]
            next_block = block
        nbytes = count * self._entry_bytes
        for column in columns:
            if column.dtype.hasobject:
                nbytes += sum(map(len, filter(None, column.flat)))
        job = functools.partial(builder.take, EntryBlock(columns, count))
        self._entries, self._steps = self._totals()
        self.sender.worker.submit(job, nbytes)
        if next_block is not None:
            next_block.staged.first = 0
            next_block.staged.count = 0
        self._block = next_block

    def _finish(self) -> None:
        if not self._finished:
            entries, _ = self._totals()
            ends: list[Entries] = [(np.arange(self._num_envs), END, ())] if entries else []
            self._append(ends)
            self._finished = True


def _cell_bytes(field: Field) -> int:
    shape: Any = field.shape
    return math.prod(shape) * (8 if arrays.is_text(field.dtype) else field.dtype.itemsize)


def _new_column(field: Field, count: int) -> np.ndarray:
    shape: Any = (count, *field.shape)
    if arrays.is_text(field.dtype):
        return np.empty(shape, object)
    return np.ndarray(shape, field.dtype, allocate(count * _cell_bytes(field)))
