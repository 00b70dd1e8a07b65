"""Choosing among a subset's members: uniformly, by priority, by age, or in order.

Age counts all drawable items. So where a subset leaves some out, weights that halve with age have no closed sum. They
are added up a word at a time, from the newest member back to where float64 no longer tells the difference. A word's own
sum is kept until the word changes.
"""

import math

import numpy as np

from replay_core.engine.index.extremes import lowest_positive_priority
from replay_core.engine.index.keys import key_at
from replay_core.engine.index.sampling import DRAWN, count_chosen, draw_by_weight, list_item
from replay_core.engine.index.selectors import mass_of
from replay_core.engine.index.state import item_at, random_unit
from replay_core.engine.index.sum_tree import weight_of
from replay_core.engine.subsets.members import Subset, catch_up, drop_unsettled, place_of, slot_at
from replay_core.engine.subsets.ranked_bits import count_members, has_place, place_at, places_at, rank_of
from replay_core.engine.taking.kernels import TakenItem, take_row
from replay_core.jit import Array, Int32, Matrix, ReadOnly, helper, inlined, kernel
from replay_core.jit.bits import count_ones, highest_one, shift_left, shift_right
from replay_core.jit.memory import fill_zeros
from replay_core.protocol.sample_info import PROBABILITY

OUTDATED = -1
_SMALLEST_WEIGHT = 1e-300
_RESOLUTION = 2.0**-53


@inlined
def _age_in_word(subset: Subset, word: int, bit: int) -> int:
    return count_ones(shift_right(subset.drawable.words[word], bit)) - 1


@helper
def _search_word(subset: Subset, word: int, target: float) -> tuple[int, float]:
    """The member's bit at which the word's weights, newest first, pass `target`, or else its last; and their sum."""
    left = subset.members.words[word]
    bit = 0
    weight = 0.0
    while left != 0 and weight <= target:
        bit = highest_one(left)
        left ^= shift_left(1, bit)
        weight += subset.falls[_age_in_word(subset, word, bit)]
    return bit, weight


@helper
def _sum_ages(subset: Subset, rate: float) -> float:
    """The members' total weight, where age `top_age` weighs 1. There is at least one member."""
    if rate != subset.rate:
        subset.rate = rate
        fill_zeros(subset.word_weights.cast(np.uint8))
        for age in range(len(subset.falls)):
            subset.falls[age] = math.exp(rate * age)
    subset.top_word = place_at(subset.members, count_members(subset.members) - 1) >> 6
    newer = rank_of(subset.drawable, 64 * subset.top_word) + count_ones(subset.drawable.words[subset.top_word])
    subset.top_age = count_members(subset.drawable) - newer
    most_weight = -1.0 / math.expm1(rate)
    total = 0.0
    scale = 1.0
    count = 0
    while count <= subset.top_word - (subset.evicted >> 6) and scale * most_weight > total * _RESOLUTION:
        word = subset.top_word - count
        if subset.word_weights[word] == 0.0:
            subset.word_weights[word] = _search_word(subset, word, math.inf)[1]
        subset.scales[count] = scale
        subset.sums[count] = total
        total += scale * subset.word_weights[word]
        scale *= subset.falls[count_ones(subset.drawable.words[word])]
        count += 1
    subset.words = count
    subset.sums[count] = total
    return total


@helper
def _place_by_weight(subset: Subset, share: float) -> int:
    """The member that holds this share of the total weight, which is in [0, 1)."""
    target = share * subset.sums[subset.words]
    low = 0
    count = subset.words
    while count > 1:
        half = count >> 1
        low += half * int(subset.sums[low + half] <= target)
        count -= half
    word = subset.top_word - low
    while subset.members.words[word] == 0:  # rounding ran past the last member
        word += 1
    return 64 * word + _search_word(subset, word, (target - subset.sums[low]) / subset.scales[low])[0]


@helper
def _prepare(subset: Subset) -> int:
    if not catch_up(subset):
        return OUTDATED
    size = count_members(subset.drawable)
    members = count_members(subset.members)
    subset.first = 0
    if 0 < subset.newest < size:
        subset.first = size - subset.newest
        if subset.needs_whole:
            subset.first = rank_of(subset.members, place_at(subset.drawable, subset.first))
    subset.count = members - subset.first
    subset.mass = mass_of(subset.sampler)
    if subset.half_life and members:
        rate = -math.log(2.0) / subset.half_life
        subset.mass = _sum_ages(subset, rate) if subset.needs_whole else math.expm1(rate * size) / math.expm1(rate)
        subset.rate = rate
    return subset.count


@kernel
def prepare(subset: Subset, newest: int, half_life: float, is_ordered: bool, is_reversed: bool) -> int:
    """Catch up and set the sampler, as is due after each change. Returns how many it can choose, or OUTDATED."""
    subset.newest = newest
    subset.half_life = half_life
    subset.is_ordered = is_ordered
    subset.is_reversed = is_reversed
    return _prepare(subset)


@helper
def _weight_by_age(subset: Subset, place: int) -> float:
    """A member's weight by its age, on the scale of `mass`."""
    age = subset.table.size - 1 - rank_of(subset.drawable, place)
    return math.exp(subset.rate * (age - subset.top_age))


@inlined
def _choose_by_age(subset: Subset, ranks: Array[Int32], chances: Array[float]) -> None:
    """Choose ranks where every drawable item is a member. Ages are then geometric, and cut off at the oldest."""
    reach = math.expm1(subset.rate * subset.count)
    for row in range(len(ranks)):
        share = reach * random_unit(subset.table)
        decay = math.log(1.0 + share) if reach < -0.01 else math.log1p(share)  # the first is quicker, but coarser
        age = min(int(decay / subset.rate), subset.count - 1)
        ranks[row] = subset.count - 1 - age
        chances[row] = math.exp(subset.rate * age) / subset.mass


@helper
def _choose(subset: Subset, slots: Array[Int32], chances: Array[float]) -> None:
    table = subset.table
    if subset.sampler.is_weighted and subset.mass > 0.0:
        draw_by_weight(table, subset.sampler.tree, subset.mass, slots, chances)
        for row in range(len(slots)):
            chances[row] = subset.sampler.tree.nodes[slots[row]] / subset.mass
        return
    if subset.half_life and subset.needs_whole:
        for row in range(len(slots)):
            place = _place_by_weight(subset, random_unit(table))
            chances[row] = _weight_by_age(subset, place) / subset.mass
            slots[row] = slot_at(subset, place)
        return
    if subset.half_life:
        _choose_by_age(subset, slots, chances)
    elif subset.is_ordered:
        for row in range(len(slots)):
            slots[row] = subset.count - 1 if subset.is_reversed else 0
            chances[row] = 1.0
    else:
        for row in range(len(slots)):
            slots[row] = subset.first + int(random_unit(table) * subset.count)
            chances[row] = 1.0 / subset.count
    places_at(subset.members, subset.first, subset.count, slots)
    for row in range(len(slots)):
        slots[row] = slot_at(subset, slots[row])


@kernel
def draw(subset: Subset, held: Array[int], version: int, info: Matrix[Array[int]], found: Matrix[Array[Int32]]) -> int:
    """Draw a batch among the members, as `sampling.draw` does. It overwrites `held`."""
    _choose(subset, found[DRAWN], info[PROBABILITY].cast(np.float64))
    if subset.needs_whole:
        drop_unsettled(subset, subset.table.version - version, found[DRAWN], held)
    return count_chosen(subset.table, subset.sampler, held, version, info, found)


@kernel
def guess(subset: Subset, keys: Array[int], scratch: Array[Int32]) -> None:
    """Guess the next batch without counting it, for a choice that follows neither age nor order."""
    table = subset.table
    table.notes_versions = True
    _choose(subset, scratch, keys.cast(np.float64))
    for index in range(len(keys)):
        keys[index] = key_at(table, scratch[index])


@kernel
def take(
    subset: Subset, lease: int, info: Matrix[Array[int]], found: Matrix[Array[Int32]], records: Array[TakenItem]
) -> None:
    """Draw a batch that uses members up. They have enough `rows_left`."""
    table = subset.table
    size = table.size
    table.num_sampled += info.width
    for row in range(info.width):
        _prepare(subset)
        slots = found[DRAWN].part(row, 1)
        chances = info[PROBABILITY].cast(np.float64).part(row, 1)
        _choose(subset, slots, chances)
        if not subset.is_ordered:
            size = table.size
        list_item(table, slots[0], found, row, row)
        take_row(table, slots[0], lease, info, row, size, chances[0], records[row])


@kernel
def rows_left(subset: Subset, enough: int) -> int:
    """The rows that the members can give before `max_times_sampled` has used them up, or at least `enough`."""
    if subset.count >= enough:
        return subset.count
    rows = 0
    for rank in range(subset.first, subset.first + subset.count):
        rows += subset.table.max_times - item_at(subset.table, slot_at(subset, place_at(subset.members, rank))).times
    return rows


@kernel
def measure(subset: Subset, with_least: bool) -> tuple[float, float]:
    """The members' total weight and, if asked for, a bound on the least. By age, the table's newest item weighs 1."""
    if subset.mass == 0.0:
        return 0.0, 0.0
    if not subset.half_life:
        least = weight_of(subset.sampler.tree, lowest_positive_priority(subset.table)) if with_least else 0.0
        return subset.mass, least
    scale = max(math.exp(subset.rate * subset.top_age), _SMALLEST_WEIGHT)
    least = _weight_by_age(subset, place_at(subset.members, 0)) if with_least else 0.0
    return scale * subset.mass, max(scale * least, _SMALLEST_WEIGHT)


@kernel
def find_chances(subset: Subset, slots: ReadOnly[Int32], chances: Array[float]) -> None:
    """What one draw by `Recent` gives each of these live items."""
    for row in range(len(slots)):
        place = place_of(subset, slots[row])
        chances[row] = 0.0
        if has_place(subset.members, place) and subset.half_life:
            chances[row] = _weight_by_age(subset, place) / subset.mass
        elif has_place(subset.members, place) and rank_of(subset.members, place) >= subset.first:
            chances[row] = 1.0 / subset.count


@kernel
def keys_at(subset: Subset, ranks: Array[Int32], keys: Array[int]) -> None:
    """The keys of the members with these ranks, oldest first. It overwrites `ranks`."""
    places_at(subset.members, 0, subset.count, ranks)
    for index in range(len(ranks)):
        keys[index] = key_at(subset.table, slot_at(subset, ranks[index]))
