"""A record keeps alive what its fields point at."""

import weakref

import numpy as np

from replay_core.jit import Array, Record


class Base(Record):
    first: Array[int]
    second: Array[int]


class Derived(Base):
    third: Array[int]


class DerivedAgain(Derived):
    count: int
    fourth: Array[int]


def test_a_subclass_keeps_the_arrays_of_its_bases():
    record = DerivedAgain()
    arrays = []
    for value, field in enumerate(["first", "second", "third", "fourth"]):
        array = np.full(3, value)
        setattr(record, field, array)
        arrays.append(weakref.ref(array))
    del array
    assert [array() is not None for array in arrays] == [True] * 4
    assert [record.first[0], record.second[0], record.third[0], record.fourth[0]] == [0, 1, 2, 3]
