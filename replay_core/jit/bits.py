"""Operations on the bits of 64-bit words, where Python's unbounded integers would give another answer."""

from replay_core.jit.functions import intrinsic
from replay_core.jit.instructions import BIT, INT64

_ALL_BITS = 2**64 - 1


def _signed(word: int) -> int:
    return ((word + 2**63) & _ALL_BITS) - 2**63


@intrinsic(lambda builder, word: builder.ctpop(word))
def count_ones(word: int) -> int:
    return (word & _ALL_BITS).bit_count()


@intrinsic(lambda builder, word: builder.cttz(word, BIT(1)))
def lowest_one(word: int) -> int:
    """The position of the lowest set bit of a word that is not 0."""
    return (word & -word).bit_length() - 1


@intrinsic(lambda builder, word: builder.sub(INT64(63), builder.ctlz(word, BIT(1))))
def highest_one(word: int) -> int:
    """The position of the highest set bit of a word that is not 0."""
    return (word & _ALL_BITS).bit_length() - 1


@intrinsic(lambda builder, word: builder.and_(word, builder.sub(word, INT64(1))))
def without_lowest_one(word: int) -> int:
    return _signed(word & (word - 1))


@intrinsic(lambda builder, word, bits: builder.lshr(word, bits))
def shift_right(word: int, bits: int) -> int:
    """`word >> bits`, filling with zeros."""
    return _signed((word & _ALL_BITS) >> bits)


@intrinsic(lambda builder, word, bits: builder.shl(word, bits))
def shift_left(word: int, bits: int) -> int:
    return _signed(word << bits)


@intrinsic(lambda builder, first, second: builder.add(first, second))
def wrapping_add(first: int, second: int) -> int:
    return _signed(first + second)


@intrinsic(lambda builder, first, second: builder.mul(first, second))
def wrapping_multiply(first: int, second: int) -> int:
    return _signed(first * second)
