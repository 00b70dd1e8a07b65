"""The kernel of a direct step into a table of `Steps`."""

from replay_core.engine.steps.appending import append_steps, has_slots_and_keys, set_new_priority
from replay_core.engine.steps.streams import StepsState
from replay_core.jit import Objects, helper, inlined, keeping_gil, kernel
from replay_core.storage.sending.mirror import copy_blobs, drop_dead
from replay_core.writers.env.direct import DirectState, begin_step, end_step
from replay_core.writers.env.outboxes import drop_steps, refs_of_row
from replay_core.writers.env.plain import TAKEN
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
def _write_step(direct: DirectState, steps: StepsState, values: Objects) -> int:
    """Append a step. If it needs priorities, it is left in the outbox, and a call with no `values` appends it."""
    builder = direct.builder
    envs = len(direct.plain.waiting)
    if len(values) == 0:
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


write_step = keeping_gil(_write_step)
