"""The memory of a table, which kernels and the engine share."""

from replay_core.engine.index.sum_tree import SumTree
from replay_core.jit import Array, Int32, ReadOnly, Record, Ref, inlined
from replay_core.jit.bits import shift_right, wrapping_add, wrapping_multiply
from replay_core.storage.blobs import StoreState
from replay_core.storage.plans import Plan

NO_SLOT = 0  # items lie in slots from 1
RING = 0  # this slot closes the ring of insertion order: its `newer` is the oldest item, and its `older` the newest
# In place of `older`, these mark an item that is outside the ring and the selectors.
LEASED = -1
WAITING = -2  # a step whose horizon has yet to arrive
RETIRED = -3  # a step that was deleted or used up, and stays only for the views of others
SPARE_SLOTS = 2  # slot 0 is not an item, and one item is inserted before another is evicted
RANDOM_STEP = -0x61C8864680B583EB


class Item(Record, packed=True):
    key: int  # 0 in a free slot
    priority: float
    chain: Int32  # the next slot in its hash bucket, or among the free slots
    version: Int32  # the table's version at its last change, modulo 2**32
    times: Int32  # sampled
    head: Int32
    layout: Int32
    older: Int32
    newer: Int32  # for a leased item, the number of its lease


class SelectorState(Record):
    """With no flag set, it chooses uniformly."""

    is_weighted: bool  # it draws from `tree`
    is_ordered: bool  # it takes the first item of an order: of `heap` if it `is_heap`, and otherwise of insertion
    is_heap: bool
    is_reversed: bool  # the newest item, or the highest priority, comes first
    tree: SumTree
    heap: Array[Int32]  # slots
    heap_places: Array[Int32]  # by slot: its index in `heap`


class TableState(Record):
    items: Array[Item]  # by slot
    high: int  # no slot from here on has been used
    free_slot: int  # the first of a list
    size: int  # the items that can be drawn
    leased: int
    waiting: int
    retired: int
    nbytes: int
    version: int
    random: int
    draws_used: int  # the sum of `times` over the items that can be drawn

    store: StoreState
    plans: ReadOnly[Ref[Plan]]  # by an item's `layout`
    uses: Array[Int32]  # by blob id: this table's references to it

    indexes_number: int  # changes when the indexes are replaced
    buckets: Array[Int32]  # the first slot of each hash bucket
    bucket_bits: int
    bounds: Array[float]  # see `extremes.py`
    bound_levels: ReadOnly[int]
    sampler: SelectorState
    remover: SelectorState
    # Where few slots hold a drawable item, guessing one is slow. A tree that weighs each as 1 then finds them.
    census: SumTree
    keeps_census: bool
    uses_census: bool

    max_size: int
    max_bytes: int
    max_times: int  # 0 for no limit
    holds_steps: bool  # see `engine/steps/streams.py`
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
def is_hidden(item: Item) -> bool:
    return item.older < 0


@inlined
def is_leased(item: Item) -> bool:
    return item.older == LEASED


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
