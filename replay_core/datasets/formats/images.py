"""Columns whose cells are PNG, JPEG or TIFF files."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_core.datasets.columns import check_readable, converted, unreadable
from replay_core.datasets.faults import decoding, require
from replay_core.errors import InvalidInputError

_JPEG_START = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"
_PNG_START = b"\x89PNG\r\n"
UNKNOWN_FRAME = (0, 0, 0)  # the shape of a camera's frames, where not even the first can be read


def starts_like_an_image(cell: Any) -> bool:
    is_bytes = isinstance(cell, bytes) or (isinstance(cell, np.ndarray) and cell.ndim == 1)
    return is_bytes and bytes(cell[:8]).startswith((_JPEG_START, _PNG_START))


def decoded(column: Any, name: str, finish: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Any:
    """The column's images as (height, width, channels), after `finish`. A cell is bytes or uint8, and may be padded."""
    try:
        check_readable(column)
        return converted(column, lambda cells: finish(_decode(name, cells)))
    except InvalidInputError as error:
        return unreadable((column.shape[0], *UNKNOWN_FRAME), str(error))


def _decode(name: str, cells: np.ndarray) -> np.ndarray:
    library = require("PIL.Image", f"reading {name}")
    arrays = []
    with decoding(f"the images of {name}"):
        for file in map(bytes, cells):
            if file.startswith(_JPEG_START) and _JPEG_END not in file:  # its padding would be decoded as pixels
                raise EOFError("a JPEG file lacks its end")
            image = library.open(io.BytesIO(file), formats=["PNG", "JPEG", "TIFF"])
            arrays.append(np.atleast_3d(image.convert("RGB") if image.mode == "P" else image))
        return np.stack(arrays)
