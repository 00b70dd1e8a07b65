"""Inserting items, writing their fields, and releasing those of a cleared table."""

from replay_core.engine.field_writes import FieldWrite, can_write_as_given, given_bytes, replace_blobs
from replay_core.engine.index.keys import find, find_all
from replay_core.engine.index.mutation import NO_ROOM, REFUSED, largest_priority
from replay_core.engine.index.selectors import weigh
from replay_core.engine.index.slots import charge, discharge, evict_excess, link, take_slot
from replay_core.engine.index.state import NO_SLOT, SPARE_SLOTS, TableState, note_change
from replay_core.jit import Array, Int32, Objects, ReadOnly, ReadOnlyBytes, Ref, inlined, kernel
from replay_core.jit.memory import copy
from replay_core.storage.items.plans import layout_index, refs_of, refs_of_track
from replay_core.storage.pool.blobs import NO_BLOB, Blob, add_blob, data_of, has_room_for, make_writable


@inlined
def has_room_for_items(table: TableState, items: int, nbytes: int, has_refs: bool) -> bool:
    """Whether the table and its store have reserved room for so many more heads."""
    return (
        min(table.size + table.leased + items, table.max_size) + SPARE_SLOTS <= len(table.items)
        and has_room_for(table.store, items, nbytes)
        and (len(table.uses) >= len(table.store.blobs) or not has_refs)
    )


@inlined
def _add_head(table: TableState, given: Blob, layout: int, blob_ids: ReadOnly[Int32]) -> int:
    """Copy a head into the store, where its references are other numbers."""
    head_id = add_blob(table.store, data_of(given))
    refs = refs_of(table.plans[layout], table.store.blobs[head_id])
    given_refs = refs_of(table.plans[layout], given)  # reading the copy would wait for its stores
    for index in range(len(refs)):
        refs[index] = blob_ids[given_refs[index]]
    return head_id


@kernel
def insert(
    table: TableState,
    blobs: ReadOnly[Blob],
    heads: ReadOnly[Int32],
    layout_of: ReadOnly[Int32],
    layout_ids: ReadOnly[Int32],
    blob_ids: ReadOnly[Int32],
    priorities: ReadOnly[float],
) -> tuple[int, int]:
    """Insert items, evicting after each. Returns the first key, and how many went in or, with no change, NO_ROOM.

    `layout_ids` and `blob_ids` translate the items' numbers into the engine's. Without `priorities` they get the
    largest live one. A table that `keeps_all` stops at the first item that would pass `max_bytes`.
    """
    nbytes = 0
    for head in heads:
        nbytes += blobs[head].length
    has_refs = False
    for layout in layout_ids:
        has_refs |= len(table.plans[layout].tracks) > 0
    if not has_room_for_items(table, len(heads), nbytes, has_refs):
        return 0, NO_ROOM
    table.version += 1
    keys = table.keys
    first_key = keys.next
    default = 0.0 if len(priorities) else largest_priority(table)
    weighed_priority = -1.0
    sampler_weight = 0.0
    remover_weight = 0.0
    for index in range(len(heads)):
        layout = layout_ids[layout_index(layout_of, index)]
        head_id = _add_head(table, blobs[heads[index]], layout, blob_ids)
        charge(table, head_id, layout)
        if table.keeps_all and table.nbytes > table.max_bytes:
            deleted_episodes = table.num_deleted_episodes
            discharge(table, head_id, layout)
            table.num_deleted_episodes = deleted_episodes  # the item never came in
            break
        priority = default
        if len(priorities):
            priority = priorities[index]
        if priority != weighed_priority:
            weighed_priority = priority
            sampler_weight = weigh(table.sampler, priority)
            remover_weight = weigh(table.remover, priority)
        slot = take_slot(table)
        item = table.items[slot]
        item.key = first_key + index
        item.priority = priority
        note_change(table, slot)
        item.times = 0
        item.head = head_id
        item.layout = layout
        link(table, slot, sampler_weight, remover_weight)
        table.num_inserted += 1
        keys.next += 1
        evict_excess(table)
    return first_key, keys.next - first_key


@kernel
def overwrite(
    table: TableState, layout: int, write: FieldWrite, keys: ReadOnly[int], values: ReadOnlyBytes, scratch: Array[Int32]
) -> int:
    """Write a field in the heads of those of the keys' items that have this layout.

    Returns how many had, or REFUSED if memory ran out. It looks up `len(scratch)` keys at a time.
    """
    table.version += 1
    store = table.store
    offset = write.target
    size = write.size
    count = 0
    for start in range(0, len(keys), len(scratch)):
        slots = scratch.part(0, min(len(scratch), len(keys) - start))
        find_all(table, keys.part(start, len(slots)), slots)
        # Each loop starts one kind of cache miss, so that those overlap.
        for slot in slots:
            store.blobs.prefetch(table.items[slot].head)
            if store.is_pinned or store.counts_reuse:
                store.births.prefetch(table.items[slot].head)
        for slot in slots:
            head = data_of(store.blobs[table.items[slot].head])
            head.prefetch(offset)
            head.prefetch(offset + size - 1)
        for index in range(len(slots)):
            item = table.items[slots[index]]
            if slots[index] == NO_SLOT or item.layout != layout:
                continue
            head_id = make_writable(store, item.head)
            if head_id == NO_BLOB:
                return REFUSED
            item.head = head_id
            note_change(table, slots[index])
            copy(data_of(store.blobs[head_id]).after(offset), values.part((start + index) * size, size))
            count += 1
    return count


@kernel
def replace_track(table: TableState, write: FieldWrite, keys: ReadOnly[int], values: ReadOnlyBytes) -> bool:
    """Give the keys' items new blobs for a field whose length varies. Returns False if memory ran out.

    As a branch of `overwrite`, this would slow that kernel's loop.
    """
    table.version += 1
    for row in range(len(keys)):
        slot = find(table, keys[row])
        if slot == NO_SLOT:
            continue
        item = table.items[slot]
        head_id = make_writable(table.store, item.head)
        if head_id == NO_BLOB:
            return False
        item.head = head_id
        note_change(table, slot)
        plan = table.plans[item.layout]
        refs = refs_of_track(plan, plan.tracks[write.target], table.store.blobs[head_id])
        if not replace_blobs(table, write, refs, values.after(write.starts[row])):
            return False
    return True


@kernel
def overwrite_fields(
    table: TableState,
    layout: int,
    writes: ReadOnly[Ref[FieldWrite]],
    scratch: Array[Int32],
    keys: ReadOnly[int],
    values: Objects,
) -> int:
    """`overwrite` for each field. Returns how many keys were live, or REFUSED unless it `can_write_as_given`."""
    if not can_write_as_given(table, writes, keys, values):
        return REFUSED
    live = 0
    for index in range(len(values)):
        live = overwrite(table, layout, writes[index], keys, given_bytes(writes[index], values[index]), scratch)
    return live


@kernel
def release_slots(table: TableState, most_blobs: int) -> bool:
    """Release the items of a table that was cleared, from the top down. Returns whether any are left."""
    while table.high > 1 and most_blobs > 0:
        table.high -= 1
        item = table.items[table.high]
        most_blobs -= 1
        if item.key:
            most_blobs -= 1 + len(refs_of(table.plans[item.layout], table.store.blobs[item.head]))
            discharge(table, item.head, item.layout)
    return table.high > 1
