"""Chances that halve with age, among the members of a subset that leaves some drawable items out.

Age counts all drawable items, so the weights have no closed sum. They are added up a word at a time, from the newest
member back to where float64 no longer tells the difference. A word's own sum is kept until the word changes.
"""

import math

import numpy as np

from replay_core.engine.subsets.members import Subset
from replay_core.engine.subsets.ranked_bits import count_members, place_at, rank_of
from replay_core.jit import helper, inlined
from replay_core.jit.bits import count_ones, highest_one, shift_left, shift_right
from replay_core.jit.memory import fill_zeros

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
def sum_ages(subset: Subset, rate: float) -> float:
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
def place_by_weight(subset: Subset, share: float) -> int:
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
