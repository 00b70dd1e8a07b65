"""A set of places as bits, which finds a member by its rank and a member's rank. A sum tree counts each word's bits."""

import numpy as np

from replay_core.engine.index.sum_tree import (
    SumTree,
    descend,
    descend_one,
    new_sum_tree,
    set_weight,
    total_weight,
    weight_before,
)
from replay_core.jit import Array, Int32, Record, helper, inlined
from replay_core.jit.bits import count_ones, shift_left, shift_right
from replay_core.storage.pool.pages import lazy_zeros

_SEARCHES_AT_ONCE = 256


class RankedBits(Record):
    """A set of places, in which the n-th member is quick to find."""

    words: Array[int]
    counts: SumTree
    ranks: Array[float]  # scratch


def new_bits(places: int) -> RankedBits:
    words = places // 64 + 1
    return RankedBits(
        words=lazy_zeros(words, np.int64), counts=new_sum_tree(words, 1.0), ranks=np.empty(_SEARCHES_AT_ONCE)
    )


@inlined
def has_place(bits: RankedBits, place: int) -> bool:
    return shift_right(bits.words[place >> 6], place & 63) & 1 != 0


@helper
def set_place(bits: RankedBits, place: int, is_member: bool) -> None:
    if has_place(bits, place) != is_member:
        bits.words[place >> 6] ^= shift_left(1, place & 63)
        set_weight(bits.counts, place >> 6, count_ones(bits.words[place >> 6]))


@helper
def count_members(bits: RankedBits) -> int:
    """Count them. That must be done after a change, and before any search."""
    return int(total_weight(bits.counts))


@helper
def rank_of(bits: RankedBits, place: int) -> int:
    """How many members lie before the place."""
    below = bits.words[place >> 6] & ~shift_left(-1, place & 63)
    return int(weight_before(bits.counts, place >> 6)) + count_ones(below)


@inlined
def _nth_one(word: int, rank: int) -> int:
    """A binary search without branches."""
    bit = 0
    for level in range(6):
        width = 32 >> level
        below = count_ones(shift_right(word, bit) & ((1 << width) - 1))
        is_above = int(rank >= below)
        bit += width * is_above
        rank -= below * is_above
    return bit


@helper
def place_at(bits: RankedBits, rank: int) -> int:
    word, rest = descend_one(bits.counts, rank)
    return 64 * word + _nth_one(bits.words[word], int(rest))


@helper
def _search_all(bits: RankedBits, ranks: Array[Int32]) -> None:
    for start in range(0, len(ranks), _SEARCHES_AT_ONCE):
        some = ranks.part(start, min(_SEARCHES_AT_ONCE, len(ranks) - start))
        for index in range(len(some)):
            bits.ranks[index] = some[index]
        descend(bits.counts, bits.ranks, some)
        for index in range(len(some)):
            some[index] = 64 * some[index] + _nth_one(bits.words[some[index]], int(bits.ranks[index]))


@helper
def places_at(bits: RankedBits, first: int, count: int, ranks: Array[Int32]) -> None:
    """Replace each rank, one of the `count` from `first` on, by its member's place.

    Mostly the only gaps lie among the newest members. The places before those are consecutive, and need no search.
    """
    gap = place_at(bits, first) - first
    searched = 0
    while place_at(bits, first + count - searched - 1) != gap + first + count - searched - 1:
        searched = max(8 * searched, 32)
        if 4 * searched > count:
            _search_all(bits, ranks)
            return
    for index in range(len(ranks)):
        if ranks[index] < first + count - searched:
            ranks[index] += gap
        else:
            ranks[index] = place_at(bits, ranks[index])
