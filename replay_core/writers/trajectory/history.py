"""The values that a trajectory writer keeps, and selections of them."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from replay_core.client.user_columns import find_jpegs
from replay_core.errors import InvalidInputError, ReplayError
from replay_core.spec import arrays
from replay_core.spec.compression import Codec, Jpeg
from replay_core.spec.images import SMALLEST_IMAGE, has_planes_first
from replay_core.spec.signature import Field
from replay_core.storage.codecs import coding
from replay_core.storage.items.plans import JPEG

_NO_BLOB = bytes(4)


class ExpiredStepError(ReplayError, RuntimeError):
    """A step was read after its writer had let go of it."""


class CellKind(NamedTuple):
    """The shape and dtype of one value. Text has the dtype `str` or `bytes`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    codec: Codec | None = None

    def count_frames(self) -> int:
        """How many images a value is: 0 for other data, and several if its first axis may be a stack of frames.

        The coder compares bytes, so a wrong guess costs only space.
        """
        shape = self.shape
        if len(shape) < 2 or self.dtype != np.uint8 or math.prod(shape) < SMALLEST_IMAGE:
            return 0
        is_stack = has_planes_first(shape) and math.prod(shape[1:]) >= SMALLEST_IMAGE
        return shape[0] if is_stack else 1

    def coded_frame(self, name: str = "") -> Field:
        """What one blob holds of a value that has a codec."""
        assert self.codec is not None
        axes = coding.frame_axes(self.codec, Field(self.shape, self.dtype), name, is_stack=self.count_frames() > 1)
        return Field(self.shape[len(self.shape) - axes :], self.dtype)


class Cell:
    """One column's value at one step."""

    __slots__ = ("casts", "column", "data", "kind", "owner", "refs", "used")

    def __init__(self, kind: CellKind, data: Any, owner: object, column: object = None) -> None:
        self.kind = kind
        self.data = data  # bytes in C order; for text and for JPEG files, an array of objects
        self.owner = owner  # the writer's `KeptSteps`, and None once the cell has expired
        self.column = column  # the same object for all the cells of a column
        self.used = False  # whether an item refers to it
        self.refs: bytes | None = None  # its blobs' int32 ids, once the sender's thread has stored it
        self.casts: dict[Any, Cell] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kind.shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(object) if arrays.is_text(self.kind.dtype) else self.kind.dtype

    @property
    def expired(self) -> bool:
        return self.owner is None

    def numpy(self) -> np.ndarray:
        """A copy of the value."""
        if arrays.is_text(self.kind.dtype):
            return self.data.copy()
        if type(self.data) is not bytes:
            frames = np.empty((self.data.size, *self.kind.shape[self.data.ndim :]), np.uint8)
            coding.decode_into(frames, JPEG, list(self.data.flat), np.arange(self.data.size), "")
            return frames.reshape(self.kind.shape)
        return np.ndarray(self.kind.shape, self.kind.dtype, bytearray(self.data))

    def as_given(self) -> np.ndarray:
        """`numpy`, but JPEG files stay files."""
        return self.numpy() if type(self.data) is bytes else self.data

    def cast(self, dtype: np.dtype, name: str) -> "Cell":
        """The value as `dtype`. Each cast is made once, so that the items that need it share it."""
        if dtype == self.kind.dtype:
            return self
        self.casts = self.casts or {}
        if dtype not in self.casts:
            kind, data = snapshot(arrays.cast(self.numpy(), dtype, name), name, self.kind.codec)
            self.casts[dtype] = Cell(kind._replace(dtype=dtype), data, self.owner, self.column)
        return self.casts[dtype]

    def as_one_blob(self, dtype: np.dtype, name: str) -> "Cell":
        """`cast`, for a value that would otherwise be stored as frames or, being empty, not at all."""
        self.casts = self.casts or {}
        key = (dtype, "one blob")
        if key not in self.casts:
            data = self.cast(dtype, name).data
            cell = Cell(CellKind((len(data),), np.dtype(np.uint8)), data, self.owner, self.column)
            if not data:
                cell.refs = _NO_BLOB
            self.casts[key] = cell
        return self.casts[key]


def snapshot(value: Any, name: str, codec: Codec | None = None) -> tuple[CellKind, Any]:
    """The kind and the data of a cell that holds a copy of `value`."""
    array = arrays.to_numpy(value, name)
    arrays.check_fits_an_item(array, name)
    kind = CellKind(array.shape, arrays.dtype_of(array, name), codec)
    if isinstance(codec, Jpeg):
        images, files = find_jpegs(array[None], None, name)
        if files is not None:
            return CellKind(images.shape[1:], images.dtype, codec), files[0].copy()
    if codec is not None:
        coding.frame_axes(codec, Field(kind.shape, kind.dtype), name)  # refuses now what the sender could not code
    if not arrays.is_text(kind.dtype):
        return kind, array.astype(kind.dtype, copy=False).tobytes()
    texts = arrays.cast(array, kind.dtype, name).copy()
    arrays.encode_text(texts, name)  # refuses now what the sender could not encode later
    return kind, texts


class TrajectoryColumn:
    """Some steps of a column, which become one field of an item. Indexing a writer's `history` gives one.

    The field has a leading axis of steps unless the column `is_squeezed`, as one taken with an integer is. Iterating
    gives references to the steps, from which a new column may be made in any order.
    """

    __slots__ = ("_cells", "is_squeezed")

    def __init__(self, data_references: Iterable[Any], *, squeeze: bool = False, path: Any = None) -> None:
        self._cells = tuple(data_references)
        self.is_squeezed = squeeze
        if squeeze and len(self._cells) != 1:
            raise InvalidInputError(f"a squeezed column needs exactly one step, got {len(self._cells)}")
        if None in self._cells:
            raise InvalidInputError(
                f"a trajectory column cannot contain any None, but {self._cells.count(None)} of the {len(self._cells)} "
                f"steps{'' if path is None else f' at {path}'} have no value or are no longer kept"
            )

    def __len__(self) -> int:
        return len(self._cells)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cells)

    def __getitem__(self, index: int | slice | list[int]) -> "TrajectoryColumn":
        if isinstance(index, slice):
            return TrajectoryColumn(self._cells[index])
        if isinstance(index, list):
            return TrajectoryColumn(self._cells[each] for each in index)
        return TrajectoryColumn((self._cells[index],), squeeze=True)

    @property
    def shape(self) -> tuple[int, ...]:
        """The field's shape."""
        return tuple(self._first().shape) if self.is_squeezed else (len(self._cells), *self._first().shape)

    @property
    def dtype(self) -> np.dtype:
        """The first step's dtype; `object` for text."""
        return self._first().dtype

    def numpy(self) -> np.ndarray:
        """A copy of the values. The writer must still keep them."""
        cells = self._cells
        first = self._first()
        if any(cell.expired for cell in cells):
            raise ExpiredStepError("the column has expired: its writer no longer keeps all of its steps")
        return first.numpy() if self.is_squeezed else np.stack([cell.numpy() for cell in cells])

    def _first(self) -> Any:
        if not self._cells:
            raise InvalidInputError("the column has no steps")
        return self._cells[0]
