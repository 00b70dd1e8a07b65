"""The memory of a table, which kernels and the engine share."""

from replay_core.engine.index.sum_tree import SumTree
from replay_core.jit import Array, Bytes, Int8, Int32, ReadOnly, Record, Ref, inlined
from replay_core.jit.bits import shift_right, wrapping_add, wrapping_multiply
from replay_core.storage.items.plans import LayoutPlan
from replay_core.storage.pool.blobs import StoreState

NO_SLOT = 0  # items lie in slots from 1
RING = 0  # this slot closes the ring of insertion order: its `newer` is the oldest item, and its `older` the newest
SPARE_SLOTS = 2  # slot 0 is not an item, and one item is inserted before another is evicted
RANDOM_STEP = -0x61C8864680B583EB

# An item's stage. Only the selectors know those that are DRAWABLE.
FREE = 0
DRAWABLE = 1
LEASED = 2
WAITING = 3  # a step whose horizon has yet to arrive
RETIRED = 4  # a step that was deleted or used up, and stays only for the views of others

# The kinds of `LogEntry`. The last two name a stream's newest and oldest row, and the others a slot.
ARRIVED, STAGED, PRIORITIZED, GREW, TRIMMED = range(5)


class Item(Record, packed=True):
    """What a slot holds in every table."""

    priority: float
    times: Int32  # sampled
    stage: Int8


class LinkedItem(Item, packed=True):
    """An item with a head blob. Its key is hashed, and the drawable ones are linked in insertion order."""

    key: int  # 0 in a free slot
    head: Int32
    layout: Int32
    chain: Int32  # the next slot in its hash bucket, or among the free slots
    older: Int32
    newer: Int32


class StepItem(Item, packed=True):
    """An item of a table of `Steps`: the address of a row. `index/keys.py` gives it its slot and its key."""

    stream: Int32
    position: Int32  # the low bits


class KeyRun(Record):
    """Steps that arrived one after another with consecutive keys. It ends where the next run starts."""

    serial: int  # of its first step
    key: int


class LogEntry(Record):
    """A change that the table's subsets have yet to follow."""

    kind: Int32
    number: Int32  # a slot or a stream
    position: Int32  # in that stream; the low bits


class SelectorState(Record):
    """A sampler or a remover, as kernels see it.

    With no flag set, it chooses uniformly.
    """

    is_weighted: bool  # it draws from `tree`
    is_ordered: bool  # it takes the first item of an order: of `heap` if it `is_heap`, and otherwise of insertion
    is_heap: bool
    is_by_age: bool  # the heap ignores priorities. It stands in for the links that steps lack.
    is_reversed: bool  # the newest item, or the highest priority, comes first
    tree: SumTree
    heap: Array[Int32]  # slots
    heap_places: Array[Int32]  # by slot: its index in `heap`


class KeyCount(Record):
    """The engine's next key. All its tables share it."""

    next: int


class TableState(Record):
    """A table, as kernels see it."""

    slots: Bytes  # an `Item` every `slot_bytes`
    slot_bytes: int
    holds_steps: bool
    high: int  # no slot from here on has been used
    size: int  # the items that can be drawn
    leased: int
    waiting: int
    retired: int
    nbytes: int
    random: int
    draws_used: int  # the sum of `times` over the items that can be drawn
    leases: Array[Int32]  # by slot: the number of a leased item's lease

    # Unless it holds steps.
    items: Array[LinkedItem]  # the same memory as `slots`
    free_slot: int  # the first of a list
    buckets: Array[Int32]  # the first slot of each hash bucket
    bucket_bits: int
    plans: ReadOnly[Ref[LayoutPlan]]  # by an item's `layout`

    # If it holds steps. A step's serial counts the steps that arrived before it.
    steps: Array[StepItem]  # the same memory as `slots`
    oldest_serial: int
    next_serial: int
    oldest_slot: int
    key_runs: ReadOnly[KeyRun]
    serial_limit: int  # the last run has keys for the serials below this

    version: int
    versions: Array[Int32]  # by slot: the version at the item's last change, modulo 2**32
    notes_versions: bool  # from the first read-ahead on; until then `versions` takes no memory

    keys: KeyCount
    store: StoreState
    uses: Array[Int32]  # by blob id: this table's references to it

    bounds: Array[int]  # see `extremes.py`
    bound_levels: ReadOnly[int]
    highest_slot: int  # where the largest priority was last found
    sampler: SelectorState
    remover: SelectorState
    log: Array[LogEntry]  # a ring, a power of two in size; empty until a draw needs a subset
    logged: int  # entries so far

    max_size: int
    max_bytes: int
    max_times: int  # 0 for no limit
    keeps_all: bool  # a queue: it refuses new items rather than evict old ones

    num_inserted: int
    num_sampled: int
    num_unique_sampled: int
    num_removed: int
    num_episodes: int
    num_deleted_episodes: int
    num_returned: int
    num_expired: int


@inlined
def item_at(table: TableState, slot: int) -> Item:
    return table.slots.part(slot * table.slot_bytes, table.slot_bytes).cast(Item)[0]


@inlined
def note_change(table: TableState, slot: int) -> None:
    """Keep what was read ahead of this item from being used."""
    if table.notes_versions:
        table.versions[slot] = table.version


@inlined
def log_change(table: TableState, kind: int, number: int, position: int) -> None:
    if len(table.log):
        entry = table.log[table.logged & (len(table.log) - 1)]
        entry.kind = kind
        entry.number = number
        entry.position = position & 0x7FFFFFFF
        table.logged += 1


@inlined
def outdate_subsets(table: TableState) -> None:
    """Have all subsets made anew, after a change that the log cannot tell. They will seem to have missed entries."""
    table.logged += len(table.log) + 1


@inlined
def unit_of(bits: int) -> float:
    """A float in [0, 1) from a state of SplitMix64, which goes up by RANDOM_STEP each time."""
    bits = wrapping_multiply(bits ^ shift_right(bits, 30), -0x40A7B892E31B1A47)
    bits = wrapping_multiply(bits ^ shift_right(bits, 27), -0x6B2FB644ECCEEE15)
    return shift_right(bits ^ shift_right(bits, 31), 11) * 2.0**-53


@inlined
def random_unit(table: TableState) -> float:
    table.random = wrapping_add(table.random, RANDOM_STEP)
    return unit_of(table.random)
