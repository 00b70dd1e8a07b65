"""From a key to its slot and back.

Linked items are hashed. Steps leave in the order in which they arrived, so arithmetic finds them: they lie in a ring of
slots, and their keys come in a few runs, each reserved from the service's keys at one go.
"""

from replay_core.engine.index.state import NO_SLOT, TableState
from replay_core.jit import Array, Int32, ReadOnly, helper, inlined


@inlined
def count_steps(table: TableState) -> int:
    """Count the steps of every stage."""
    return table.next_serial - table.oldest_serial


@inlined
def slot_after(table: TableState, older_steps: int) -> int:
    """The slot of the step that has so many older ones."""
    slot = table.oldest_slot + older_steps
    return slot - (len(table.steps) - 1) * int(slot >= len(table.steps))


@inlined
def serial_at(table: TableState, slot: int) -> int:
    return table.oldest_serial + slot - table.oldest_slot + (len(table.steps) - 1) * int(slot < table.oldest_slot)


@helper
def _search_runs(table: TableState, value: int, is_key: bool) -> int:
    """The last run that starts at or below a key or a serial, or else the first."""
    low = 0
    count = len(table.key_runs)
    while count > 1:
        half = count >> 1
        run = table.key_runs[low + half]
        low += half * int((run.key if is_key else run.serial) <= value)
        count -= half
    return low


@inlined
def key_of_serial(table: TableState, serial: int) -> int:
    run = table.key_runs[len(table.key_runs) - 1]
    if serial < run.serial:
        run = table.key_runs[_search_runs(table, serial, False)]
    return run.key + serial - run.serial


@inlined
def find_step(table: TableState, key: int) -> int:
    """The key's slot, or NO_SLOT."""
    if len(table.key_runs) == 0 or key < table.key_runs[0].key:
        return NO_SLOT
    run = table.key_runs[len(table.key_runs) - 1]
    end = table.next_serial
    if key < run.key:
        number = _search_runs(table, key, True)
        run = table.key_runs[number]
        end = table.key_runs[number + 1].serial
    serial = key - run.key + run.serial
    if table.oldest_serial <= serial < end:
        return slot_after(table, serial - table.oldest_serial)
    return NO_SLOT


@inlined
def key_at(table: TableState, slot: int) -> int:
    if table.holds_steps:
        return key_of_serial(table, serial_at(table, slot))
    return table.items[slot].key


@inlined
def _bucket(table: TableState, key: int) -> int:
    """Consecutive keys get consecutive buckets; the upper bits shift each lap, so that strides don't collide."""
    return (key + (key >> table.bucket_bits) * 0x9E3779B1) & (len(table.buckets) - 1)


@inlined
def _follow_chain(table: TableState, slot: int, key: int) -> int:
    while slot and table.items[slot].key != key:
        slot = table.items[slot].chain
    return slot


@helper
def find(table: TableState, key: int) -> int:
    """The key's slot, or NO_SLOT."""
    if table.holds_steps:
        return find_step(table, key)
    return _follow_chain(table, table.buckets[_bucket(table, key)], key)


@inlined
def prefetch_item(table: TableState, slot: int) -> None:
    """Prefetch a slot, which may span two cache lines."""
    table.slots.prefetch(slot * table.slot_bytes)
    table.slots.prefetch((slot + 1) * table.slot_bytes - 1)


@helper
def find_all(table: TableState, keys: ReadOnly[int], slots: Array[Int32]) -> None:
    for index in range(len(keys)):
        if table.holds_steps:
            slots[index] = find_step(table, keys[index])
        else:
            slots[index] = table.buckets[_bucket(table, keys[index])]
        prefetch_item(table, slots[index])
    if not table.holds_steps:
        for index in range(len(keys)):
            slots[index] = _follow_chain(table, slots[index], keys[index])


@inlined
def hash_key(table: TableState, slot: int) -> None:
    """Let a linked item be found by its key."""
    item = table.items[slot]
    bucket = _bucket(table, item.key)
    item.chain = table.buckets[bucket]
    table.buckets[bucket] = slot


@inlined
def unhash_key(table: TableState, slot: int) -> None:
    item = table.items[slot]
    bucket = _bucket(table, item.key)
    if table.buckets[bucket] == slot:
        table.buckets[bucket] = item.chain
        return
    before = table.items[table.buckets[bucket]]
    while before.chain != slot:
        before = table.items[before.chain]
    before.chain = item.chain
