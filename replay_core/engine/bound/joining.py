"""Joining the columns of a bound insert, so that each row's fields lie together. Kernels read the caller's arrays."""

from collections.abc import Callable, Sequence

import numpy as np

from replay_core.engine.field_writes import model_of
from replay_core.jit import Bytes, Objects, ReadOnly, Record, kernel
from replay_core.jit.memory import bytes_at
from replay_core.jit.objects import rows_if_like
from replay_core.spec.signature import Signature
from replay_core.storage.items.layout import nbytes_of
from replay_core.storage.items.packed_kernels import interleave
from replay_core.storage.pool.blobs import Blob

MOST_BYTES = 2**18  # of one insert, since it holds the GIL
_MOST_ROWS = 2**10

# Inserts so many joined rows, with their priorities. Returns the first key, and how many went in or NO_ROOM.
InsertJoined = Callable[[int, np.ndarray], tuple[int, int]]


class Joining(Record):
    """Room for joined rows, and where each column goes in one."""

    models: ReadOnly[int]  # by column: the address of its `model_of`
    sizes: ReadOnly[int]
    offsets: ReadOnly[int]
    stride: int
    capacity: int  # rows
    data: Bytes


def plan_joining(
    signature: Signature, offsets: Sequence[int], blob_bytes: int, blobs_a_row: int
) -> tuple[Joining, np.ndarray]:
    """A `Joining` whose rows each fill so many blobs, and the records of those blobs."""
    stride = blobs_a_row * blob_bytes
    capacity = min(MOST_BYTES // stride, _MOST_ROWS)
    joining = Joining(
        models=np.array([id(model_of(field.shape, field.dtype)) for field in signature.fields], np.int64),
        sizes=np.array([nbytes_of(field) for field in signature.fields], np.int64),
        offsets=np.array(offsets, np.int64),
        stride=stride,
        capacity=capacity,
        data=np.zeros(capacity * stride, np.uint8),
    )
    blobs = np.zeros(capacity * blobs_a_row, Blob.dtype)
    blobs["address"] = joining.data.address + blob_bytes * np.arange(len(blobs))
    blobs["length"] = blob_bytes
    return joining, blobs


@kernel
def join_columns(joining: Joining, columns: Objects) -> int:
    """Join the columns into rows, and return how many those are.

    It returns 0 unless the columns are like their models, of one length, and not too long.
    """
    count = 0
    if len(columns) != len(joining.models):
        return 0
    for index in range(len(columns)):
        address, rows = rows_if_like(columns[index], joining.models[index])
        if not 0 < rows <= joining.capacity or (index > 0 and rows != count):
            return 0
        count = rows
        column = bytes_at(address, count * joining.sizes[index])
        interleave(column, count, joining.offsets[index], joining.stride, joining.data)
    return count
