"""Exports of a table of `Steps`: a row for each stored step, from which a load rebuilds the streams.

Frames that a library has coded stay so, and their field holds `bytes` for each. They are numbered row by row and field
by field. One is a zero byte and its blob, or a one and the int64 number of a recent frame with the same blob.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay_core.datasets.columns import leaves_of
from replay_core.datasets.exports.archive import ColumnBatch, ExportContent, plain_content
from replay_core.datasets.source import DataPart, DataSource
from replay_core.errors import InvalidInputError
from replay_core.limits import check_int
from replay_core.spec.compression import Codec, Jpeg, Zstd
from replay_core.spec.kinds import Steps, describe_steps, make_steps
from replay_core.spec.signature import Field, Signature
from replay_core.storage.items.layout import JPEG, ZSTD
from replay_core.writers.env.parts import CodedFrames

OF_A_STEP = ("obs", "action", "reward", "terminated", "truncated", "next_obs")
_STORED_FIELDS = {*OF_A_STEP, "discount", "first", "stream", "position", "deleted"}
_NEW = b"\0"
_REPEAT = b"\1"
_RECENT_BYTES = 2**26
_BYTES_TO_REMEMBER_A_BLOB = 200


def steps_content(
    kind: Steps,
    shows_discount: bool,
    signature: Signature,
    coded: Mapping[str, Any],
    batches: Iterable[ColumnBatch],
    expected: int,
) -> ExportContent:
    """The export of what the view `StoredSteps` shows. Streams are numbered from 0, in the order of appearance."""
    described = {"kind": describe_steps(kind), "shows_discount": shows_discount, "coded": coded}

    def numbered() -> Iterator[ColumnBatch]:
        recent = _RecentFrames()
        numbers: dict[int, int] = {}  # by the streams' names
        for columns, priorities in batches:
            _change_frames([column for name, column in zip(signature.names, columns) if name in coded], recent.shorten)
            streams = columns[signature.names.index("stream")]
            names, firsts, where = np.unique(streams, return_index=True, return_inverse=True)
            for name in names[np.argsort(firsts)].tolist():
                numbers.setdefault(name, len(numbers))
            streams[:] = np.array([numbers[name] for name in names.tolist()])[where]
            yield columns, priorities
        described["streams"] = len(numbers)

    content = plain_content(signature, numbered(), expected)
    content.manifest["steps"] = described
    has_images = any(field.dtype == np.uint8 and len(field.shape) > 1 for field in signature.fields)
    return content._replace(repeats_frames=has_images or kind.stacked or kind.frame_stack is not None)


class ExportedSteps(NamedTuple):
    """What a manifest says of exported steps."""

    kind: Steps
    streams: int
    shows_discount: bool
    coded: Mapping[str, CodedFrames]  # by name

    @property
    def codecs(self) -> dict[str, Codec]:
        """The `compress=` under which the coded frames stay as they are."""
        names = (name for name in self.coded if not name.startswith("next_obs"))
        return {name: Jpeg() if self.coded[name].codec == JPEG else Zstd() for name in names}

    def follow(self, parts: Iterable[DataPart]) -> Iterator[tuple[DataPart, np.ndarray, np.ndarray]]:
        """Each part, with the rows that start an episode, as one after a gap does, and the number of each row's.

        Episodes are numbered in the order in which they start.
        """
        count = 0
        last_positions = np.full(self.streams, -2)  # of each stream's last row
        last_episodes = np.zeros(self.streams, np.int64)
        for part in parts:
            streams = part.data["stream"]
            if streams.min() < 0 or streams.max() >= self.streams:
                raise InvalidInputError("the export is damaged: a step is of a stream that its manifest does not count")
            order = np.argsort(streams, kind="stable")
            back = np.argsort(order)
            opens = np.diff(streams[order], prepend=-1) != 0  # the first row of its stream among these
            positions = part.data["position"][order]
            before = np.where(opens, last_positions[streams[order]], np.roll(positions, 1))
            starts = part.data["first"] | (positions != before + 1)[back]
            episodes = np.where(starts, count + np.cumsum(starts) - 1, last_episodes[streams])
            leaders = np.maximum.accumulate(np.where(opens | starts[order], np.arange(len(order)), 0))
            episodes = episodes[order][leaders][back]
            count += int(np.count_nonzero(starts))
            last_positions[streams] = part.data["position"]
            last_episodes[streams] = episodes
            yield part, starts, episodes

    def measure(self, parts: Iterable[DataPart], chosen: np.ndarray | None) -> tuple[int, int]:
        """The number of episodes, and of the steps in the `chosen` ones. It reads the whole export."""
        count = steps = 0
        for _, starts, episodes in self.follow(parts):
            count += int(np.count_nonzero(starts))
            steps += len(starts) if chosen is None else int(np.isin(episodes, chosen).sum())
        return count, steps


def as_steps(source: DataSource, described: Any) -> DataSource:
    """The source with what `steps_content` adds to a manifest, and with each coded frame as its blob."""
    if set(source.fields or ()) - {"extras"} != _STORED_FIELDS:
        raise InvalidInputError(f"the export is damaged: its steps have the fields {list(source.fields or ())}")
    streams = check_int("the number of streams", described["streams"], 0, source.rows or 0)
    coded = {
        name: CodedFrames(check_int("a codec", codec, JPEG, ZSTD), Field(shape, dtype), True)
        for name, (codec, shape, dtype) in described.get("coded", {}).items()
    }
    steps = ExportedSteps(make_steps(described["kind"]), max(streams, 1), described["shows_discount"] is True, coded)

    def parts() -> Iterator[DataPart]:
        recent = _RecentFrames()
        for part in source.parts():
            _change_frames([column for name, column in leaves_of(part.data).items() if name in coded], recent.restore)
            yield part

    return dataclasses.replace(source, parts=parts, steps=steps)


class _RecentFrames:
    """The last frames of an export. A writer and a reader each keep one, and so forget the same frames."""

    def __init__(self) -> None:
        self._blobs: collections.OrderedDict[int, bytes] = collections.OrderedDict()
        self._numbers: dict[bytes, int] = {}
        self._count = 0
        self._nbytes = 0

    def shorten(self, blob: bytes) -> bytes:
        if blob in self._numbers:
            return _REPEAT + self._numbers[blob].to_bytes(8, "little")
        self._remember(blob)
        return _NEW + blob

    def restore(self, cell: bytes) -> bytes:
        if cell[:1] == _NEW:
            return self._remember(cell[1:])
        try:
            return self._blobs[int.from_bytes(cell[1:], "little")]
        except KeyError:
            raise InvalidInputError("the export is damaged: a step refers to a frame that no recent one has") from None

    def _remember(self, blob: bytes) -> bytes:
        self._blobs[self._count] = blob
        self._numbers[blob] = self._count
        self._count += 1
        self._nbytes += len(blob) + _BYTES_TO_REMEMBER_A_BLOB
        while self._nbytes > _RECENT_BYTES:
            _, oldest = self._blobs.popitem(last=False)
            self._numbers.pop(oldest, None)
            self._nbytes -= len(oldest) + _BYTES_TO_REMEMBER_A_BLOB
        return blob


def _change_frames(columns: Sequence[np.ndarray], change: Callable[[bytes], bytes]) -> None:
    for row in range(len(columns[0]) if columns else 0):
        for column in columns:
            for place in np.ndindex(column.shape[1:]):
                column[(row, *place)] = change(column[(row, *place)])
