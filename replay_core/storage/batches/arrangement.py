"""The arrays of a batch, as NumPy and as kernels see them."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay_core.jit import Bytes, ReadOnly, ReadOnlyBytes, Record, inlined, keeping_gil, kernel
from replay_core.jit.memory import bytes_at, copy_long
from replay_core.storage.batches.columns import check_batch_bytes
from replay_core.storage.pool.buffers import address_of, allocate

_SHARE_BELOW = 2**17  # larger arrays get their own memory, so that keeping one small array does not keep them
_ALIGNMENT = 64  # JAX copies an array that starts elsewhere
_BYTE = np.dtype(np.uint8)


class ColumnPlace(Record):
    """The array of one field in a batch."""

    offset: int  # in the batch's common buffer
    own_address: int  # or else, unless this is 0, of a buffer of its own
    nbytes: int
    row_bytes: int  # or, with offsets, the bytes of one entry of a row
    offsets_address: int  # if it is packed: of each row's first entry as an int64, and the end; otherwise 0


@inlined
def aligned(buffer: Bytes) -> Bytes:
    """The common buffer, within the one that `Arrangement.allocate` gives."""
    return buffer.after(-buffer.address & (_ALIGNMENT - 1))


@inlined
def array_of(common: Bytes, column: ColumnPlace) -> Bytes:
    if column.own_address:
        return bytes_at(column.own_address, column.nbytes)
    return common.part(column.offset, column.nbytes)


@kernel
def _spread(joined: ReadOnlyBytes, buffer: Bytes, columns: ReadOnly[ColumnPlace]) -> None:
    for column in columns:
        copy_long(array_of(aligned(buffer), column), joined.part(0, column.nbytes))
        joined = joined.after(column.nbytes)


class Arrangement:
    """Where a batch's arrays lie: small ones side by side in one buffer, each at a multiple of 64 bytes."""

    def __init__(self, arrays: Sequence[tuple[tuple[Any, ...], np.dtype]]) -> None:
        """`arrays` are shapes and dtypes."""
        self._large: list[tuple[int, tuple[int, ...], np.dtype, int]] = []  # number, shape, dtype, bytes
        small: Any = {"names": [], "formats": [], "offsets": []}
        columns = []
        joined = []
        self.nbytes = 0
        common_bytes = 0
        for number, (shape, dtype) in enumerate(arrays):
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            nbytes = shape[0] * row_bytes
            check_batch_bytes(self.nbytes + nbytes)
            columns.append((common_bytes, 0, nbytes, row_bytes, 0))
            joined.append((self.nbytes, 0, nbytes, row_bytes, 0))
            self.nbytes += nbytes
            if nbytes >= _SHARE_BELOW or not nbytes:
                self._large.append((number, shape, dtype, nbytes))
                continue
            small["names"].append(str(number))
            small["formats"].append((dtype, shape))
            small["offsets"].append(common_bytes)
            common_bytes += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        self.columns = np.array(columns, ColumnPlace.dtype)
        self.joined_columns = np.array(joined, ColumnPlace.dtype)  # for all arrays end to end, as they travel
        self._buffer_bytes = common_bytes + _ALIGNMENT
        # NumPy makes the fields of one record quicker than as many arrays.
        self._record = np.dtype(small)
        self._names = names = small["names"]
        self._fields_of = operator.itemgetter(*names) if len(names) > 1 else lambda record: [record[n] for n in names]

    def allocate(self) -> tuple[np.ndarray, np.ndarray, list[Any]]:
        """The buffer and the columns that a kernel takes, and the arrays that it fills."""
        buffer = np.empty(self._buffer_bytes, _BYTE)
        arrays = [*self._fields_of(np.ndarray((), self._record, buffer, -address_of(buffer) % _ALIGNMENT))]
        if not self._large:
            return buffer, self.columns, arrays
        columns = np.frombuffer(bytearray(self.columns.tobytes()), ColumnPlace.dtype)  # `copy` goes field by field
        own_addresses = columns["own_address"]
        for number, shape, dtype, nbytes in self._large:
            own = allocate(nbytes)
            own_addresses[number] = address_of(own)
            arrays.insert(number, np.ndarray(shape, dtype, own))
        return buffer, columns, arrays

    def allocate_joined(self) -> np.ndarray:
        """A buffer of just `nbytes`, for a kernel that takes `joined_columns`."""
        buffer = allocate(self.nbytes + _ALIGNMENT)
        start = -address_of(buffer) % _ALIGNMENT
        return buffer[start : start + self.nbytes]

    def copy_of(self, joined: np.ndarray) -> list[Any]:
        """The arrays, from `nbytes` bytes that hold them end to end."""
        buffer, columns, arrays = self.allocate()
        (_spread if self._large else _spread_briefly)(joined, buffer, columns)
        return arrays


_spread_briefly = keeping_gil(_spread)
