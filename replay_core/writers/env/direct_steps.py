"""The direct step into a table of `Steps`."""

from typing import Any

from replay_core.engine.steps.appending import append_steps, has_slots_and_keys, set_new_priority
from replay_core.engine.steps.contents import StepContents
from replay_core.engine.steps.streams import StepsState
from replay_core.gate import run_locked
from replay_core.jit import Objects, helper, inlined, keeping_gil, kernel
from replay_core.storage.sending.mirror import copy_blobs, drop_dead
from replay_core.writers.env.direct import DirectState, DirectWrites, begin_step, end_step
from replay_core.writers.env.outboxes import drop_steps, refs_of_row
from replay_core.writers.env.plain import TAKEN, TO_STAGE
from replay_core.writers.env.step_items import take_entries

_ENVS_AT_ONCE = 128  # their rows stay in the cache


@helper
def _append_outbox(direct: DirectState, steps: StepsState) -> None:
    outbox = direct.builder.step_outboxes[0]
    count = outbox.count
    if len(outbox.tracks):
        drop_dead(direct.mirror)
        for index in range(outbox.count):
            stamp = outbox.stamps[index]
            if not (
                copy_blobs(direct.mirror, refs_of_row(outbox, stamp.before))
                and copy_blobs(direct.mirror, refs_of_row(outbox, stamp.row))
            ):
                count = index
                break
    stamps = outbox.stamps.part(0, count)
    count = append_steps(steps, stamps, outbox.rows, direct.mirror.copies, outbox.priorities.part(0, outbox.weighed))
    direct.tally.count += count
    drop_steps(direct.builder.store, outbox, count)


@inlined
def _are_ready(direct: DirectState, steps: StepsState) -> bool:
    """Whether the steps in the outbox have valid priorities, and room in the table."""
    outbox = direct.builder.step_outboxes[0]
    are_ready = outbox.weighed == outbox.count and has_slots_and_keys(steps, outbox.count)
    for priority in outbox.priorities.part(0, outbox.weighed):
        are_ready &= 0.0 <= priority < direct.priority_limit
    return are_ready


@kernel
def _write_step(direct: DirectState, steps: StepsState, values: Objects, has_step: bool) -> int:
    """Without a step, it appends those that are left in the outbox, if they have their priorities."""
    builder = direct.builder
    envs = len(direct.plain.waiting)
    if not has_step:
        if _are_ready(direct, steps):
            set_new_priority(steps, -1.0)
            _append_outbox(direct, steps)
        return TAKEN
    status = begin_step(direct, has_slots_and_keys(steps, envs), values)
    if status != TAKEN:
        return status
    set_new_priority(steps, -1.0)
    at_once = envs if builder.width else _ENVS_AT_ONCE
    for start in range(0, envs, at_once):
        take_entries(builder, direct.plain.block, start, min(start + at_once, envs))
        if len(builder.step_outboxes[0].priorities) == 0:
            _append_outbox(direct, steps)
    return end_step(direct)


_write_step_with_gil = keeping_gil(_write_step)


class DirectSteps(DirectWrites):
    """Direct writes into a table of `Steps`. With a priority function, a step is left in the outbox for a reader."""

    def write(self, values: tuple[object, ...], has_step: bool = True) -> int:
        table = self._table
        if self._layout not in table.routes or self._tables.closed:  # a write through the log opens the route
            return TO_STAGE
        if table.admission.may_block_inserts and table.admission.room(by_bytes=False) < self._plain.num_envs:
            return TO_STAGE
        steps: Any = table.contents
        status: int = _write_step_with_gil(self._state, steps.state, values, has_step)
        if table.waiters:
            self._tables.wake(table)
        return status

    def append_weighed(self) -> bool:
        return bool(self._state.builder.is_caught_up and self._worker.turn.try_run(self._append_weighed))

    def _append_weighed(self) -> bool:
        if self._worker.run_here(self._target.priorities) is not None:
            run_locked(self.lock, self.write, (), False)
        return not self._target.outbox.count

    def _reserve(self, envs: int) -> None:
        table = self._table
        assert isinstance(table.contents, StepContents)
        if table.config.max_bytes:
            table.slots.adapt()
        table.contents.reserve_steps(max(envs, self._steps_a_round), envs)
