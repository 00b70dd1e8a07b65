"""The HDF5 file that ALOHA, ACT and Mobile ALOHA write for each episode."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from replay_core.datasets.columns import first_row, is_readable, map_named
from replay_core.datasets.formats import images
from replay_core.datasets.source import DataPart

LAYOUT = "ALOHA"
_MARKS_EPISODES = re.compile("done|termin|trunc|timeout|episode|first|last", re.IGNORECASE)


def is_episode(root: Mapping[str, Any]) -> bool:
    """A file with these names and with flags or ids may hold many episodes, and is not ALOHA's."""
    has_names = "action" in root and isinstance(root.get("observations"), Mapping) and "qpos" in root["observations"]
    return has_names and not any(map(_MARKS_EPISODES.search, root))


def read(part: DataPart) -> DataPart:
    """The episode with its images decoded. `compress_len` goes, since a JPEG file tells its own length."""
    data = {name: column for name, column in part.data.items() if not name.startswith("compress_len")}
    data["observations"] = map_named(_decoded, data["observations"])
    return part._replace(data=data, episode=True, layout=LAYOUT)


def _decoded(name: str, column: Any) -> Any:
    """The column, decoded if it is a compressed camera: a row of bytes for each frame, padded to the longest."""
    holds_bytes = column.dtype.kind in "SO" or (column.dtype == np.uint8 and len(column.shape) == 2)
    if not holds_bytes or not column.shape[0] or not is_readable(column):
        return column
    if not name.startswith("images/") and not images.starts_like_an_image(first_row(column)[0]):
        return column
    # OpenCV codes an array as if it were BGR. Reversing the file's channels gives back the array that was recorded.
    return images.decoded(column, f"observations/{name}", lambda frames: np.ascontiguousarray(frames[..., ::-1]))
