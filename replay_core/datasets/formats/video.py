"""Frames of video files and of coded images, as RGB arrays of shape (height, width, 3)."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.datasets.faults import decoding, require
from replay_core.errors import InvalidInputError

_SEEK_SECONDS = 2.0  # a frame that lies further ahead is quicker to seek than to decode up to


class Video:
    """An open file. Quick when its frames are asked for in order."""

    def __init__(self, path: Path, label: str, fps: float) -> None:
        av = require("av", f"reading {path}", "video")
        self.path = path
        self._label = label
        self._tolerance = 0.25 / fps
        self._frames: Iterator[Any] | None = None
        self._time = 0.0  # of the last frame that was decoded
        if not path.is_file():
            raise InvalidInputError(f"the video {label} is missing")
        with decoding(f"the video {label}"):
            # As MP4 only: given a choice, FFmpeg would follow a playlist of that name to other files and hosts.
            self._container = av.open(str(path.absolute()), format="mp4")
            self._stream = self._container.streams.video[0]
            self._stream.thread_type = "AUTO"
            self._reformatter = av.video.reformatter.VideoReformatter()
            self.frame_shape = (self._stream.height, self._stream.width, 3)
            self._seconds = float(self._stream.duration * self._stream.time_base) if self._stream.duration else np.inf

    def check_reaches(self, time: float) -> None:
        if time > self._seconds + self._tolerance:
            raise InvalidInputError(f"the video {self._label} lasts {self._seconds:.3f} s, with no frame at {time:.3f}")

    def frame_at(self, time: float) -> np.ndarray:
        with decoding(f"the video {self._label}"):
            if self._frames is None or not self._time + self._tolerance < time < self._time + _SEEK_SECONDS:
                self._container.seek(int((time + self._tolerance) / self._stream.time_base), stream=self._stream)
                self._frames = self._container.decode(self._stream)
            for frame in self._frames:
                self._time = frame.time
                if abs(frame.time - time) <= self._tolerance:
                    return self._reformatter.reformat(frame, format="rgb24").to_ndarray()
                if frame.time > time:
                    break
        raise InvalidInputError(f"the video {self._label} has no frame at {time:.3f} s")

    def close(self) -> None:
        self._container.close()


class VideoColumn:
    """The frames at these times."""

    def __init__(self, video: Video, times: np.ndarray) -> None:
        video.check_reaches(float(times.max()))
        self.shape = (len(times), *video.frame_shape)
        self.dtype = np.dtype(np.uint8)
        self._video = video
        self._times = times

    def __getitem__(self, rows: slice) -> np.ndarray:
        times = self._times[rows].tolist()
        frames = np.empty((len(times), *self.shape[1:]), np.uint8)
        for index, time in enumerate(times):
            frames[index] = self._video.frame_at(time)
        return frames


def decode_images(name: str, cells: np.ndarray) -> np.ndarray:
    """PNG or JPEG files' bytes. An image of one channel keeps that one."""
    images = require("PIL.Image", f"reading {name}")
    with decoding(f"the images of {name}"):
        arrays = [np.asarray(images.open(io.BytesIO(cell), formats=["PNG", "JPEG", "TIFF"])) for cell in cells]
        return np.stack([np.atleast_3d(array) for array in arrays])
