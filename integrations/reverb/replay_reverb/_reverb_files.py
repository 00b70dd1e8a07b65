"""Reading the files of a checkpoint that real Reverb wrote, without Reverb or TensorFlow."""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from replay_reverb._specs import dtype_of
from replay_reverb.cc._build import build

# Only the fields that are read.
_classes = build(
    __name__,
    {
        "Axis": {1: "size int64"},
        "Shape": {2: "axes Axis[]"},
        "Tensor": {1: "dtype int32", 2: "shape Shape", 4: "content bytes"},
        "Tensors": {1: "tensors Tensor[]"},
        "Steps": {1: "episode int64"},
        "Chunk": {1: "key int64", 2: "steps Steps", 4: "delta_encoded bool", 5: "data Tensors"},
        "Slice": {1: "chunk int64", 2: "offset int32", 3: "length int32", 4: "tensor int32"},
        "Column": {1: "slices Slice[]", 2: "squeeze bool"},
        "Trajectory": {1: "columns Column[]"},
        "Time": {1: "seconds int64", 2: "nanos int32"},
        "Item": {2: "table string", 5: "priority double", 7: "inserted_at Time", 8: "trajectory Trajectory"},
    },
)
Chunk = _classes["Chunk"]
Item = _classes["Item"]

_STRING = 7
_DTYPES = {  # by TensorFlow's numbers
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 8: "complex64", 9: "int64", 10: "bool",
    14: "bfloat16", 17: "uint16", 18: "complex128", 19: "float16", 22: "uint32", 23: "uint64",
}  # fmt: skip
_HEADER = 12  # of a TFRecord: its length, and a checksum of that
_FOOTER = 4  # a checksum of its bytes


def read_messages(path: Path, kind: Any) -> list[Any]:
    """The messages of a TFRecord file that zlib compressed. The stream's own checksum covers them all."""
    try:
        return [kind.FromString(record) for record in _records(path)]
    except (zlib.error, DecodeError, EOFError) as error:
        raise ValueError(f"{path} is damaged, or is not from Reverb 0.14: {error}") from None


def _records(path: Path) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    pending = bytearray()
    with path.open("rb") as file:
        while block := file.read(2**20):
            pending += stream.decompress(block)
            while len(pending) >= _HEADER:
                end = _HEADER + struct.unpack_from("<Q", pending)[0]
                if len(pending) < end + _FOOTER:
                    break
                yield bytes(pending[_HEADER:end])
                del pending[: end + _FOOTER]
    if pending or not stream.eof:
        raise EOFError("it ends early")


def read_tensor(chunk: Any, index: int) -> np.ndarray:
    """One column of a chunk, with a leading axis of steps."""
    tensor = chunk.data.tensors[index]
    shape = tuple(axis.size for axis in tensor.shape.axes)
    if tensor.dtype == _STRING:
        return np.array(_texts(tensor.content, math.prod(shape)), object).reshape(shape)
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"the checkpoint holds TensorFlow's dtype number {tensor.dtype}, which is not supported")
    dtype = dtype_of(_DTYPES[tensor.dtype])
    array = np.frombuffer(_unsnap(tensor.content, math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    if chunk.delta_encoded and dtype.kind in "iu" and array.ndim > 1:
        return np.cumsum(array, axis=0, dtype=dtype)
    return array


def _unsnap(content: bytes, size: int) -> bytes:
    try:
        import pyarrow
    except ModuleNotFoundError:
        raise ModuleNotFoundError("Reverb's checkpoints are Snappy-compressed: pip install pyarrow") from None
    if not size:
        return b""
    return bytes(pyarrow.decompress(content, size, codec="snappy", asbytes=True))


def _texts(content: bytes, count: int) -> list[bytes]:
    """The strings of a tensor. All their lengths come first, as varints, and then all their bytes."""
    stream = io.BytesIO(content)
    lengths = [_read_varint(stream) for _ in range(count)]
    return [stream.read(length) for length in lengths]


def _read_varint(stream: io.BytesIO) -> int:
    (byte,) = stream.read(1)
    return byte if byte < 128 else byte - 128 + 128 * _read_varint(stream)
