"""Compressing a trajectory writer's images, each against the earlier ones of its column."""

import math

import numpy as np

from replay_core.spec.images import SMALLEST_IMAGE, has_planes_first
from replay_core.spec.signature import Field
from replay_core.storage.codecs import coding
from replay_core.storage.codecs.coded_stacks import CodedStacks
from replay_core.storage.codecs.stacks import StackWriter
from replay_core.storage.pool.store import BlobStore
from replay_core.writers.trajectory.history import Cell, Kind


def count_frames(kind: Kind) -> int:
    """How many images a value is: 0 for other data, and several if its first axis may be a stack of frames.

    The coder compares bytes, so a wrong guess costs only space.
    """
    shape = kind.shape
    if len(shape) < 2 or kind.dtype != np.uint8 or math.prod(shape) < SMALLEST_IMAGE:
        return 0
    is_stack = has_planes_first(shape) and math.prod(shape[1:]) >= SMALLEST_IMAGE
    return shape[0] if is_stack else 1


def coded_frame(kind: Kind, name: str = "") -> Field:
    """What one blob holds of a value that has a codec."""
    assert kind.codec is not None
    axes = coding.frame_axes(kind.codec, Field(kind.shape, kind.dtype), name, is_stack=count_frames(kind) > 1)
    return Field(kind.shape[len(kind.shape) - axes :], kind.dtype)


class LibraryCoder:
    """`FrameCoder` for a kind that has a codec."""

    def __init__(self, store: BlobStore, kind: Kind) -> None:
        assert kind.codec is not None
        self.kind = kind
        frame = coded_frame(kind)
        self._stacks = CodedStacks(
            store, kind.codec, frame, math.prod(kind.shape[: len(kind.shape) - len(frame.shape)])
        )

    def add(self, cells: list[Cell]) -> None:
        stacks = [
            np.frombuffer(cell.data, self.kind.dtype) if type(cell.data) is bytes else cell.data for cell in cells
        ]
        for cell, refs in zip(cells, self._stacks.add([0] * len(cells), stacks)):
            cell.refs = refs.tobytes()

    def forget(self) -> None:
        self._stacks.forget()


class FrameCoder:
    """Stores cells of one kind. It holds the blobs that it compares with until `forget`."""

    def __init__(self, store: BlobStore, kind: Kind) -> None:
        self.kind = kind
        self._depth = count_frames(kind)
        self._stacks = StackWriter(store, 1, self._depth, math.prod(kind.shape) // self._depth, is_coded=True)

    def add(self, cells: list[Cell]) -> None:
        data = np.frombuffer(b"".join([cell.data for cell in cells]), np.uint8)
        for cell, own in zip(cells, self._stacks.add(data, len(cells))):
            cell.refs = own.tobytes()

    def forget(self) -> None:
        self._stacks.forget()
