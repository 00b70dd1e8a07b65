"""Frames of MP4 files, as arrays of shape (height, width, channels)."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.datasets.columns import LazyColumn
from replay_core.datasets.faults import MissingLibraryError, decoding, require
from replay_core.datasets.formats.images import UNKNOWN_FRAME
from replay_core.errors import InvalidInputError

_SEEK_SECONDS = 2.0  # a frame that lies further ahead is quicker to seek than to decode up to
# A seek goes by the time at which a key frame is decoded, and HEVC may show that frame later than the one sought.
_SEEK_MARGINS = (0.0, 0.25, 2.0, 20.0, math.inf)


class Camera:
    """The videos of one camera. It keeps the last one open, since a file may hold many episodes.

    It is quick when frames are asked for in order. They are 8-bit RGB, except that gray of more than 8 bits stays one
    channel of uint16. With `depths`, they are the entries of that table for each 12-bit gray value.
    """

    def __init__(self, root: Path, fps: float, depths: np.ndarray | None) -> None:
        self._root = root
        self._fps = fps
        self._depths = depths
        self._tolerance = 0.25 / fps
        self._name: str | None = None  # of the open video
        self._frame_shape: tuple[int, ...] = UNKNOWN_FRAME  # that of the first video that opened

    def column(self, name: str, times: np.ndarray) -> LazyColumn:
        """A video's frames at these times. Only the camera's first file is opened before the column is wanted."""
        if self._frame_shape == UNKNOWN_FRAME:
            with contextlib.suppress(InvalidInputError, MissingLibraryError):  # `check` tells, if anyone asks
                self._open(name)
        shape = self._frame_shape
        dtype = np.dtype(np.uint16 if shape[2] == 1 else np.uint8)

        def check() -> None:
            self._open(name)
            if (time := times.max()) > self._seconds - self._tolerance:
                raise InvalidInputError(f"the video {name} lasts {self._seconds:.3f} s, with no frame at {time:.3f}")

        def read(start: int, stop: int) -> np.ndarray:
            self._open(name)
            frames = np.empty((stop - start, *shape), dtype)
            for index, time in enumerate(times[start:stop].tolist()):
                frames[index] = self._frame_at(time)
            return frames

        return LazyColumn((len(times), *shape), dtype, read, check)

    def _open(self, name: str) -> None:
        if name == self._name:
            return
        self.close()
        path = self._root / name
        if not path.is_file():
            raise InvalidInputError(f"the video {name} is missing; fields= can leave its camera out")
        av = require("av", f"reading {path}", "video")
        with decoding(f"the video {name}"), contextlib.ExitStack() as stack:
            # As MP4 only: given a choice, FFmpeg would follow a playlist of that name to other files and hosts.
            self._container = stack.enter_context(av.open(str(path.absolute()), format="mp4"))
            self._stream = stream = self._container.streams.video[0]
            stream.thread_type = "AUTO"
            self._reformatter = av.video.reformatter.VideoReformatter()
            self._format = "gray12le" if self._depths is not None else _format_for(stream.format)
            seconds = max(float((stream.duration or 0) * stream.time_base), stream.frames / self._fps) or math.inf
            self._seconds = seconds + float((stream.start_time or 0) * stream.time_base)
            shape = (stream.height, stream.width, 3 if self._format == "rgb24" else 1)
            if self._frame_shape not in (UNKNOWN_FRAME, shape):
                raise InvalidInputError(f"the video {name} has frames of {shape}, after {self._frame_shape}")
            stack.pop_all()
        self._name = name
        self._frame_shape = shape
        self._frames: Iterator[Any] = iter(())
        self._time = math.inf  # of the last frame that was decoded

    def _frame_at(self, time: float) -> np.ndarray:
        with decoding(f"the video {self._name}"):
            is_near = self._time + self._tolerance < time < self._time + _SEEK_SECONDS
            frame = self._decode_to(time) if is_near else None
            for margin in _SEEK_MARGINS:
                if frame is None:
                    start = max(time + self._tolerance - margin, -_SEEK_SECONDS)
                    self._container.seek(int(start / self._stream.time_base), stream=self._stream)
                    self._frames = self._container.decode(self._stream)
                    frame = self._decode_to(time)
            if frame is None:
                raise InvalidInputError(f"the video {self._name} has no frame at {time:.3f} s")
            return self._to_array(self._reformatter.reformat(frame, format=self._format))

    def _decode_to(self, time: float) -> Any:
        """The frame at this time, or None if the decoder passes it."""
        for frame in self._frames:
            self._time = frame.time
            if frame.time >= time - self._tolerance:
                return frame if frame.time <= time + self._tolerance else None
        return None

    def _to_array(self, frame: Any) -> np.ndarray:
        if self._format == "rgb24":
            return frame.to_ndarray()
        gray = np.frombuffer(frame.planes[0], "<u2").reshape(frame.height, -1, 1)[:, : frame.width]  # lines are padded
        return gray if self._depths is None else self._depths[gray]

    def close(self) -> None:
        if self._name is not None:
            self._name = None
            self._container.close()


def _format_for(stored: Any) -> str:
    is_deep_gray = len(stored.components) == 1 and stored.components[0].bits > 8
    return f"gray{stored.components[0].bits}le" if is_deep_gray else "rgb24"
