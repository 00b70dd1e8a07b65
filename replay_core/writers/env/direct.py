"""An embedded writer's plain step, from the caller's arrays into its table in one kernel.

It is built and inserted as any other step is. It only skips the log, and the writer's thread. `direct_steps.py` and
`direct_items.py` have the kernels of the two kinds of table, so that a program compiles only the one that it needs.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_core.client.embedded import EmbeddedInserter
from replay_core.engine.table import Tally
from replay_core.engine.tables import Tables
from replay_core.gate import gated, run_locked
from replay_core.jit import Objects, ReadOnly, Record, inlined, keeping_gil, kernel
from replay_core.spec.kinds import Steps
from replay_core.spec.limiters import UNLIMITED
from replay_core.storage.items.packed import NO_INT32
from replay_core.storage.pool.blobs import LARGEST_SMALL_BLOB, has_room_for
from replay_core.storage.sending.mirror import MirrorState
from replay_core.writers.env.builder import ItemBuilder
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

_SPARE_BLOBS = 256
# A round is what is written between two calls of `prepare`.
_STEPS_A_ROUND = 1024
_BYTES_A_ROUND = 2**18


class DirectState(Record):
    """A `DirectWrites` as its kernels see it."""

    plain: PlainState
    builder: BuilderState
    mirror: MirrorState
    tally: Tally  # `prepare` sets it
    priority_limit: float
    round_end: int  # the count of the builder's steps at which to `prepare` again


@inlined
def _has_room_for_blobs(direct: DirectState) -> bool:
    store = direct.builder.store
    blobs = len(direct.plain.waiting) * direct.builder.blobs_an_entry
    if blobs == 0:
        return True
    return has_room_for(store, blobs, blobs * LARGEST_SMALL_BLOB) and len(direct.mirror.copies) >= len(store.blobs)


@inlined
def begin_step(direct: DirectState, has_room: bool, values: Objects) -> int:
    """`read_step`, unless something must be done first. `has_room` says whether the table is ready."""
    builder = direct.builder
    if not builder.is_caught_up or fullest_outbox(builder):
        return TO_STAGE
    if builder.steps_taken >= direct.round_end or not has_room or not _has_room_for_blobs(direct):
        return TO_PREPARE
    return read_step(direct.plain, values)


@inlined
def end_step(direct: DirectState) -> int:
    """Finish a step that was taken, and return what has become of it."""
    builder = direct.builder
    note_ends(direct.plain)
    builder.is_caught_up &= not builder.is_out_of_memory
    return LEFT_IN_OUTBOX if fullest_outbox(builder) or builder.is_out_of_memory else TAKEN


@kernel
def _write_reset(direct: DirectState, obs: Objects, chosen: ReadOnly[bool]) -> bool:
    """Give the `chosen` envs their first observations. Returns False if it has left that to the log."""
    builder = direct.builder
    if not builder.is_caught_up or fullest_outbox(builder) or not _has_room_for_blobs(direct):
        return False
    if not read_reset(direct.plain, obs, chosen):
        return False
    for env in range(len(chosen)):
        if chosen[env]:
            take_entries(builder, direct.plain.block, env, env + 1)
            direct.plain.waiting[env] = False
    builder.is_caught_up &= not builder.is_out_of_memory
    return not builder.is_out_of_memory


_write_reset_with_gil = keeping_gil(_write_reset)


class DirectWrites:
    """Writes the plain steps and the resets of one embedded writer during their calls.

    Its kernels keep the GIL, so no other thread can give the builder work meanwhile.
    """

    def __init__(self, tables: Tables, plain: PlainSteps, builder: ItemBuilder, write_step: Callable[..., int]) -> None:
        """`write_step` is the kernel for the builder's one table. Only a table of steps may have priorities."""
        (target,) = builder.targets
        inserter = builder.worker.inserter
        assert isinstance(inserter, EmbeddedInserter) and inserter.mirror is not None
        self.lock = tables.lock
        self.has_priority = target.priority is not None
        self._tables = tables
        self._table = tables[target.table]
        self._target = target
        self._has_steps = isinstance(target.kind, Steps)
        self._write_step = write_step
        self._layout = target.layouts[0].text
        self._plain = plain
        self._worker = builder.worker
        self._mirror = inserter.mirror
        self._state = DirectState(
            plain=plain.state,
            builder=builder.state,
            mirror=self._mirror.state,
            tally=Tally(),
            priority_limit=self._table.priority_limit,
        )
        self._steps_a_round = max(min(_STEPS_A_ROUND, _BYTES_A_ROUND * plain.num_envs // plain.nbytes), 1)
        self._draws = (-1, -1)  # the table's count of sampled rows at the last two steps
        self._all_envs = np.ones(plain.num_envs, bool)

    def write(self, values: tuple[object, ...]) -> int:
        """Write a step, with `lock` held. `plain.read_step` describes the values and the result."""
        table = self._table
        if self._tables.closed:
            return TO_STAGE
        room = table.admission.room(by_bytes=False) if table.admission.may_block_inserts else UNLIMITED
        route = table.routes.get(self._layout)  # the first items go through the log, which opens it
        if self._has_steps:
            if route is None or room < self._plain.num_envs:
                return TO_STAGE
            steps: Any = table.contents
            status = self._write_step(self._state, steps.state, values)
        else:
            if route is None:
                route = NO_INT32
                room = 0
            status = self._write_step(self._state, table.state, route, room, values)
        if table.waiters:
            self._tables.wake(table)
        return status

    def append_weighed(self) -> bool:
        """Call the priority function for a step that `write` has left, and append it. Returns whether that was all."""
        return bool(self._state.builder.is_caught_up and self._worker.turn.try_run(self._append_weighed))

    def _append_weighed(self) -> bool:
        if self._worker.run_here(self._target.priorities) is not None:
            run_locked(self.lock, self.write, ())
        return not self._target.outbox.count

    def reset(self, obs: list[np.ndarray], mask: np.ndarray | None) -> bool:
        """Start new episodes of envs whose last ones have ended. Returns whether that was possible.

        A first observation stays in the writer, so the table has no say.
        """
        chosen = self._all_envs if mask is None else np.ascontiguousarray(mask)
        values = self._plain.as_given(obs)
        return not self._tables.closed and run_locked(self.lock, _write_reset_with_gil, self._state, values, chosen)

    def takes_turns(self) -> bool:
        """Whether each of the last two steps was followed by a draw. Call it once for each step.

        A priority function is then called for each step anyway. Otherwise it is better given many steps at once.
        """
        before, last = self._draws
        self._draws = last, self._table.state.num_sampled
        return before != last != self._draws[1]

    @gated
    def prepare(self) -> None:
        """Do what follows any write, and make room for a round of steps."""
        envs = self._plain.num_envs
        self._tables.after_write(self._table)
        with contextlib.suppress(MemoryError):  # a step that lacks room goes through the log, which says so
            if blobs := 2 * envs * self._state.builder.blobs_an_entry:
                blobs += _SPARE_BLOBS
                self._worker.turn.try_run(lambda: self._worker.store.reserve(blobs, blobs * LARGEST_SMALL_BLOB))
            with self.lock:
                self._state.tally = self._table.tally_of(self._worker.inserter.writer)
                if self._state.builder.width:
                    self._mirror.reserve()
                self._reserve_in_table(envs)
            self._state.round_end = self._state.builder.steps_taken + self._steps_a_round

    def _reserve_in_table(self, envs: int) -> None:
        table = self._table
        if self._has_steps:
            steps: Any = table.contents
            steps.reserve_steps(max(envs, self._steps_a_round), envs)
        else:
            table.slots.reserve(envs * self._target.items_an_entry + self._steps_a_round)
            table.slots.reserve_uses(table.store)
