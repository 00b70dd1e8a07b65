"""The folders of `TensorDict.memmap` and of a TorchRL buffer's `dumps`: a raw file for each tensor, and JSON."""

import itertools
import json
import math
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.datasets.columns import CHUNK_BYTES, leaves_of, map_leaves, nest_by_slashes
from replay_core.datasets.faults import decoding, unpacking_as
from replay_core.datasets.source import DataPart, DataSource, of_one_part
from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_DEPTH
from replay_core.spec.arrays import as_bytes, dtype_from_name

_OF_A_STORAGE = "storage_metadata.json"
_BLANK_SLOTS = 32  # so many steps in a row that are zeros in every column were never written
_OTHERWISE = "load it with TorchRL, and pass buffer[:] in place of the path"


def is_folder(folder: Path) -> bool:
    described = [folder / "meta.json", folder / _OF_A_STORAGE, folder / "storage" / _OF_A_STORAGE]
    return any(map(Path.is_file, described)) and any(folder.rglob("*.memmap"))


def open_folder(folder: Path) -> DataSource:
    with unpacking_as("TorchRL"):
        for storage in (folder, folder / "storage"):
            if (storage / _OF_A_STORAGE).is_file():
                return _open_storage(storage)
        data = _columns_of(folder, 0)
    if "next" in data and all(map(_ends_blank, leaves_of(data).values())):
        raise InvalidInputError(
            "its last steps are all zeros, as the unfilled slots of a buffer's scratch_dir are: give the folder that "
            "buffer.dumps writes, or pass TensorDict.load_memmap(path)[:length] in place of the path"
        )
    return of_one_part("tensordict", DataPart(data))


def _ends_blank(column: np.ndarray) -> bool:
    return column.ndim > 0 and len(column) >= _BLANK_SLOTS and not as_bytes(column[-_BLANK_SLOTS:]).any()


def _read_json(path: Path) -> Any:
    with decoding(f"{path.parent.name}/{path.name}"):
        return json.loads(path.read_bytes())


def _columns_of(folder: Path, depth: int) -> dict[str, Any]:
    """A folder's tensors, as memory maps. Other values are pickled, and stay unread."""
    if depth > MAX_DEPTH:
        raise InvalidInputError(f"the groups are nested more than {MAX_DEPTH} levels deep")
    described = _read_json(folder / "meta.json")
    columns: dict[str, Any] = {}
    present = set()
    for path in sorted(folder.iterdir()):
        name = path.name.removesuffix(".memmap")
        name = name if name in described else urllib.parse.unquote(name)
        present.add(name)
        if path.suffix == ".memmap":
            columns[name] = _mapped(path, described[name])
        elif (path / "meta.json").is_file() and (inner := _columns_of(path, depth + 1)):
            columns[name] = inner
    for name, entry in described.items():
        if isinstance(entry, dict) and name not in present:
            is_tensor = "dtype" in entry and math.prod(entry.get("shape", [0]))
            if is_tensor or entry.get("type") == "TensorDict":
                raise InvalidInputError(f"{folder.name}/meta.json lists {name}, whose file is missing")
    return columns


def _mapped(path: Path, described: dict[str, Any]) -> np.ndarray:
    with decoding(path.name):
        dtype = dtype_from_name(described["dtype"].removeprefix("torch."))
        shape = tuple(described["shape"])
        return np.memmap(path, dtype, "r", shape=shape) if math.prod(shape) else np.empty(shape, dtype)


def _open_storage(folder: Path) -> DataSource:
    """The filled slots of a buffer's ring, oldest first. Its writer, which lies beside it, knows where that is."""
    about = _read_json(folder / _OF_A_STORAGE)
    if (folder / "shift").exists():
        raise InvalidInputError(f"the buffer was saved by a flat or nested checkpointer: {_OTHERWISE}")
    if about["is_pytree"]:
        files = {name.replace(".", "/"): entry for name, entry in about["metadata"].items()}
        data = nest_by_slashes({name: _mapped(folder / f"{name}.memmap", entry) for name, entry in files.items()})
        shape = next(iter(files.values()))["shape"][:1]
    else:
        data = _columns_of(folder, 0)
        shape = _read_json(folder / "meta.json")["shape"]
    writer_file = folder.absolute().parent / "writer" / "metadata.json"
    writer = _read_json(writer_file) if writer_file.is_file() else {}
    filled, axes = _count_slots(about["len"], shape, writer)
    oldest = writer.get("cursor", 0) if filled == shape[0] else 0
    runs = [run for run in (range(oldest, filled), range(oldest)) if run]

    def parts() -> Iterator[DataPart]:
        if axes == 1:
            yield from (DataPart(_at(data, slice(run.start, run.stop))) for run in runs)
        elif _has_time_first(data, filled):
            yield from _env_by_env(data, runs, shape[1:axes])
        else:
            for slot, env in itertools.product(itertools.chain(*runs), np.ndindex(*shape[1 : axes - 1])):
                yield DataPart(_at(data, (slot, *env)), f"slot {slot}", continues=False)

    return DataSource("tensordict", parts)


def _at(data: Any, index: Any) -> Any:
    return map_leaves(lambda column: column[index], data)


def _count_slots(length: int, shape: list[int], writer: dict[str, Any]) -> tuple[int, int]:
    """How far the first axis is filled, and the storage's `ndim`: the axes that `length` counts. That is not saved."""
    fitting: dict[int, int] = {}
    for axes in range(1, len(shape) + 1):
        filled, rest = divmod(length, math.prod(shape[1:axes]))
        if not rest and (filled == shape[0] or (filled < shape[0] and writer.get("cursor", filled) == filled)):
            fitting.setdefault(filled, axes)
    written = min(writer.get("write_count", -1), shape[0])
    if len(fitting) > 1 and written in fitting:
        return written, fitting[written]
    if len(fitting) != 1:
        raise InvalidInputError(f"a length of {length} does not tell which slots of {shape} are filled: {_OTHERWISE}")
    return fitting.popitem()


def _has_time_first(data: Any, filled: int) -> bool:
    """Whether a storage's first axis is time, as by default. With `dim_extend=0`, a slot is a run of steps."""
    columns = leaves_of(_at(data, (slice(min(filled, 4)), slice(4))))
    along_first = along_second = 0
    for name, before in columns.items():
        after = columns.get(f"next/{name}")
        if after is not None and after.shape == before.shape and before.dtype != bool:
            along_first += np.array_equal(after[:-1], before[1:]) and len(before) > 1
            along_second += np.array_equal(after[:, :-1], before[:, 1:]) and before.shape[1] > 1
    return along_first >= along_second


def _env_by_env(data: Any, runs: list[range], envs: list[int]) -> Iterator[DataPart]:
    """Each env's rows, in pieces, since reading them maps those of all envs."""
    slot_bytes = sum(column[:1].nbytes for column in leaves_of(data).values())
    size = max(4 * CHUNK_BYTES // slot_bytes, 1)
    pieces = [slice(start, min(start + size, run.stop)) for run in runs for start in run[::size]]
    for env in np.ndindex(*envs):
        for piece in pieces:
            yield DataPart(_at(data, (piece, *env)), f"env {', '.join(map(str, env))}", continues=piece != pieces[0])
