"""An embedded writer's plain step, from the caller's arrays into its table in one kernel.

It is built and inserted as any other step is. It only skips the log, and the writer's thread. `direct_steps.py` and
`direct_items.py` have the kernels of the two kinds of table, so that a program compiles only the one that it needs.
"""

import abc
import contextlib

import numpy as np

from replay_core.client.embedded_inserter import EmbeddedInserter
from replay_core.engine.engine import Engine
from replay_core.engine.table import Tally
from replay_core.gate import gated
from replay_core.jit import Array, Objects, ReadOnly, Record, inlined, keeping_gil, kernel
from replay_core.storage.pool.blobs import LARGEST_SMALL_BLOB, has_room_for
from replay_core.storage.sending.mirror import MirrorState
from replay_core.writers.env.plain import (
    LEFT_IN_OUTBOX,
    TAKEN,
    TO_PREPARE,
    TO_STAGE,
    PlainState,
    PlainSteps,
    note_ends,
    read_reset,
    read_step,
)
from replay_core.writers.env.step_items import BuilderState, fullest_outbox, take_entries
from replay_core.writers.env.targets import Target
from replay_core.writers.worker import Worker

MOST_BYTES = 2**21  # of a step; a larger one would hold the locks for too long
_SPARE_BLOBS = 256
_STEPS_A_ROUND = 1024


class DirectState(Record):
    """A `DirectWrites` as its kernels see it."""

    plain: PlainState
    builder: BuilderState
    mirror: MirrorState
    tally: Tally  # `prepare` sets it
    priority_limit: float
    round_end: int  # the count of the builder's steps at which to `prepare` again


@inlined
def _has_room_for_blobs(direct: DirectState, envs: int) -> bool:
    store = direct.builder.store
    blobs = envs * direct.builder.blobs_an_entry
    if blobs == 0:
        return True
    return has_room_for(store, blobs, blobs * LARGEST_SMALL_BLOB) and len(direct.mirror.copies) >= len(store.blobs)


@inlined
def begin_step(direct: DirectState, has_room: bool, values: Objects, are_columns: bool, waiting: ReadOnly[bool]) -> int:
    """`read_step`, unless something must be done first. `has_room` says whether the table is ready."""
    builder = direct.builder
    if not builder.is_caught_up or fullest_outbox(builder):
        return TO_STAGE
    if builder.steps_taken >= direct.round_end or not has_room or not _has_room_for_blobs(direct, len(waiting)):
        return TO_PREPARE
    return read_step(direct.plain, values, are_columns, waiting)


@inlined
def end_step(direct: DirectState, waiting: Array[bool]) -> int:
    """What has become of a step that was taken."""
    builder = direct.builder
    note_ends(direct.plain, waiting)
    builder.is_caught_up &= not builder.is_out_of_memory
    return LEFT_IN_OUTBOX if fullest_outbox(builder) or builder.is_out_of_memory else TAKEN


@kernel
def _write_reset(direct: DirectState, obs: Objects, chosen: ReadOnly[bool], waiting: Array[bool]) -> bool:
    """Give the `chosen` envs their first observations. Returns False if it has left that to the log."""
    builder = direct.builder
    if not builder.is_caught_up or fullest_outbox(builder) or not _has_room_for_blobs(direct, len(waiting)):
        return False
    if not read_reset(direct.plain, obs, chosen, waiting):
        return False
    for env in range(len(waiting)):
        if chosen[env]:
            take_entries(builder, direct.plain.block, env, env + 1)
            waiting[env] = False
    builder.is_caught_up &= not builder.is_out_of_memory
    return not builder.is_out_of_memory


_write_reset_with_gil = keeping_gil(_write_reset)


class DirectWrites(abc.ABC):
    """Writes the plain steps and the resets of one embedded writer during their calls.

    Its kernels keep the GIL, so no other thread can give the builder work meanwhile.
    """

    def __init__(
        self, engine: Engine, plain: PlainSteps, builder: BuilderState, target: Target, worker: Worker
    ) -> None:
        assert isinstance(worker.inserter, EmbeddedInserter) and worker.inserter.mirror is not None
        self._engine = engine
        self._tables = engine.tables
        self._table = engine.tables[target.table]
        self._target = target
        self._layout = target.layouts[0].text
        self._worker = worker
        self._mirror = worker.inserter.mirror
        self._state = DirectState(
            plain=plain.state,
            builder=builder,
            mirror=self._mirror.state,
            tally=Tally(),
            priority_limit=self._table.priority_limit,
        )
        self._steps_a_round = max(min(_STEPS_A_ROUND, MOST_BYTES * plain.state.block.capacity // plain.nbytes // 8), 1)
        self._draws = (-1, -1)  # the table's count of sampled rows at the last two steps
        self.all_envs = np.ones(plain.state.block.capacity, bool)
        self.lock = engine.lock
        self.has_priority = target.priority is not None

    @abc.abstractmethod
    def write(self, values: tuple[object, ...], are_columns: bool, waiting: np.ndarray) -> int:
        """With the engine's lock held. `plain.read_step` describes the arguments and the result."""

    @abc.abstractmethod
    def _reserve(self, envs: int) -> None:
        """With the engine's lock held. Make room in the table for a round of steps."""

    def reset(self, obs: tuple[object, ...], chosen: np.ndarray, waiting: np.ndarray) -> bool:
        """With the engine's lock held. A first observation stays in the writer, so the table has no say."""
        return not self._tables.closed and _write_reset_with_gil(self._state, obs, chosen, waiting)

    def takes_turns(self) -> bool:
        """Whether each of the last two steps was followed by a draw. Call it once for each step.

        A priority function is then called for each step anyway. Otherwise it is better given many steps at once.
        """
        before, last = self._draws
        self._draws = last, self._table.state.num_sampled
        return before != last != self._draws[1]

    @gated
    def prepare(self, envs: int) -> None:
        """Do what the engine does after any write, and make room for a round of steps."""
        self._engine.memory.check(self._table)
        self._engine.tidier.keep_pace()
        with contextlib.suppress(MemoryError):  # a step that lacks room goes through the log, which says so
            if blobs := 2 * envs * self._state.builder.blobs_an_entry:
                blobs += _SPARE_BLOBS
                self._worker.turn.try_run(lambda: self._worker.store.reserve(blobs, blobs * LARGEST_SMALL_BLOB))
            with self.lock:
                self._state.tally = self._table.tally_of(self._worker.inserter.writer)
                if self._state.builder.width:
                    self._mirror.reserve()
                self._reserve(envs)
            self._state.round_end = self._state.builder.steps_taken + self._steps_a_round
