"""What RLlib records in Parquet files: whole episodes in msgpack, or columns whose arrays are packed as text."""

import base64
from collections.abc import Iterator
from typing import Any

import numpy as np

from replay_core.datasets.columns import converted, first_row, is_readable, map_leaves, map_named, read_chunks
from replay_core.datasets.faults import decoding, naming, require
from replay_core.datasets.formats.inert_pickle import parse_array
from replay_core.datasets.source import DataPart
from replay_core.errors import InvalidInputError

_LZ4_IN_BASE64 = "BCJNG"


def _first_cell(column: Any) -> Any:
    if len(getattr(column, "shape", ())) != 1 or not column.shape[0] or not is_readable(column):
        return None
    return first_row(column)[0]


def is_packed(column: Any) -> bool:
    cell = _first_cell(column)
    return isinstance(cell, str) and cell.startswith(_LZ4_IN_BASE64)


def unpack_columns(part: DataPart) -> Iterator[DataPart]:
    def unpacked(name: str, column: Any) -> Any:
        return converted(column, _Unpacker(name)) if is_packed(column) else column

    yield DataPart(map_named(unpacked, part.data), episode=part.episode, continues=part.continues)


class _Unpacker:
    """Decodes cells that are pickled arrays, in LZ4, in base64. To save time, it parses none like the last one."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._decompress = require("lz4.frame", "an RLlib recording").decompress
        self._last: np.ndarray | None = None
        self._before = b""  # what the last pickle had before and after its numbers
        self._after = b""

    def __call__(self, cells: np.ndarray) -> np.ndarray:
        with naming(f"column {self._name}"), decoding("its packed arrays"):
            return np.stack([self._array(self._decompress(base64.b64decode(cell))) for cell in cells])

    def _array(self, pickled: bytes) -> np.ndarray:
        last = self._last
        is_like_last = last is not None and len(pickled) == len(self._before) + last.nbytes + len(self._after)
        if last is not None and is_like_last and pickled.startswith(self._before) and pickled.endswith(self._after):
            return np.frombuffer(pickled, last.dtype, last.size, len(self._before)).reshape(last.shape)
        array = parse_array(pickled)
        numbers = array.tobytes()
        start = pickled.find(numbers)
        if array.flags.c_contiguous and start == pickled.rfind(numbers):
            self._last = array
            self._before = pickled[:start]
            self._after = pickled[start + len(numbers) :]
        return array


def holds_episodes(column: Any) -> bool:
    cell = _first_cell(column)
    return isinstance(cell, bytes) and b"id_" in cell[:16] and b"observations" in cell


def unpack_episodes(part: DataPart) -> Iterator[DataPart]:
    msgpack = require("msgpack", "an RLlib recording")
    cells = (cell for chunk in read_chunks(part.data["item"]) for cell in chunk)
    for index, cell in enumerate(cells):
        with decoding(f"episode {index}"):
            state = msgpack.unpackb(cell, object_hook=_from_msgpack, strict_map_key=False)
        if "observations" not in state:
            raise InvalidInputError("it holds multi-agent episodes, which are not supported")
        if len(state["rewards"]["data"]) > state["rewards"]["lookback"]:
            yield DataPart(_columns_of(state), f"episode {index}", episode=True)


def _from_msgpack(value: dict[Any, Any]) -> Any:
    """NumPy's values, as msgpack-numpy writes them. Arrays of objects, such as infos, are pickles and stay unread."""
    if b"nd" not in value:
        return value
    if value.get(b"kind") in (b"O", b"V"):
        return None
    array = np.frombuffer(value[b"data"], np.dtype(value[b"type"]))
    return array.reshape(value.get(b"shape", ()))


def _columns_of(state: dict[str, Any]) -> dict[str, Any]:
    buffers = {name: state[name] for name in ("observations", "actions", "rewards")}
    buffers.update(state["extra_model_outputs"] or {})
    data = {name: _stacked(buffer) for name, buffer in buffers.items() if buffer and len(buffer["data"])}
    last = np.arange(len(data["rewards"])) == len(data["rewards"]) - 1
    data["terminateds"] = last & bool(state["is_terminated"])
    data["truncateds"] = last & bool(state["is_truncated"])
    return data


def _stacked(buffer: dict[str, Any]) -> Any:
    """A buffer's values, without the `lookback` entries that belong to the episode's previous piece."""
    start = buffer["lookback"]
    if buffer["finalized"]:
        return map_leaves(lambda array: array[start:], buffer["data"])
    return map_leaves(lambda *values: np.array(values), *buffer["data"][start:])
