"""The folder that `TensorDict.memmap` writes: a raw file for each tensor, described by a `meta.json`."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.datasets.faults import decoding
from replay_core.datasets.source import Part, Source
from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_DEPTH
from replay_core.spec.arrays import dtype_from_name


def is_folder(folder: Path) -> bool:
    return (folder / "meta.json").is_file() and any(folder.rglob("*.memmap"))


def open_folder(folder: Path) -> Source:
    data = _columns_of(folder, 0)
    return Source("tensordict", lambda: [Part(data)])


def _columns_of(folder: Path, depth: int) -> dict[str, Any]:
    """Values that are not tensors are pickled, and stay unread."""
    if depth > MAX_DEPTH:
        raise InvalidInputError(f"the groups are nested more than {MAX_DEPTH} levels deep")
    columns: dict[str, Any] = {}
    with decoding(f"{folder.name}/meta.json"):
        described = json.loads((folder / "meta.json").read_bytes())
    for path in sorted(folder.iterdir()):
        if path.suffix == ".memmap":
            with decoding(path.name):
                columns[path.stem] = _mapped(path, described[path.stem])
        elif (path / "meta.json").is_file() and (inner := _columns_of(path, depth + 1)):
            columns[path.name] = inner
    return columns


def _mapped(path: Path, described: dict[str, Any]) -> np.ndarray:
    dtype = dtype_from_name(described["dtype"].removeprefix("torch."))
    shape = tuple(described["shape"])
    if not math.prod(shape):
        return np.empty(shape, dtype)
    return np.memmap(path, dtype, "r", shape=shape)
