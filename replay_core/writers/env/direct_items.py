"""The kernel of a direct step into a table of `Transitions`, `Sequences` or `Episodes`."""

import numpy as np

from replay_core.engine.index.state import TableState
from replay_core.engine.items.writing import has_room_for_items, insert
from replay_core.jit import Int32, Objects, ReadOnly, inlined, keeping_gil, kernel
from replay_core.storage.pool.blobs import data_of
from replay_core.storage.sending.mirror import copy_blobs, drop_dead
from replay_core.writers.env.direct import DirectState, begin_step, end_step
from replay_core.writers.env.outboxes import drop_items
from replay_core.writers.env.plain import TAKEN
from replay_core.writers.env.step_items import take_entries


@inlined
def _insert_outbox(direct: DirectState, table: TableState, layout_ids: ReadOnly[Int32], most: int) -> None:
    """Insert the first items, up to `most`, as far as the table has room."""
    store = direct.builder.store
    outbox = direct.builder.item_outboxes[0]
    drop_dead(direct.mirror)
    count = 0
    for head_id in outbox.heads.part(0, min(outbox.count, most)):
        head = data_of(store.blobs[head_id])
        if not copy_blobs(direct.mirror, head.after(outbox.cutter.refs_start).cast(np.int32)):
            break
        count += 1
    if outbox.cutter.has_overflowed:
        return
    heads = outbox.heads.part(0, count)
    _, count = insert(table, store.blobs, heads, heads.part(0, 0), layout_ids, direct.mirror.copies, outbox.priorities)
    if count > 0:
        direct.tally.count += count
        drop_items(store, outbox, count)


@kernel
def _write_step(
    direct: DirectState, table: TableState, layout_ids: ReadOnly[Int32], admitted: int, values: Objects
) -> int:
    """Items beyond the `admitted` number are left in the outbox."""
    envs = len(direct.plain.waiting)
    status = begin_step(direct, has_room_for_items(table, envs, 0, True), values)
    if status != TAKEN:
        return status
    take_entries(direct.builder, direct.plain.block, 0, envs)
    if direct.builder.item_outboxes[0].count and not direct.builder.is_out_of_memory:
        _insert_outbox(direct, table, layout_ids, admitted)
    return end_step(direct)


write_step = keeping_gil(_write_step)
