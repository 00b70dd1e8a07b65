"""Bringing the items of a real Reverb checkpoint into a server."""

import collections
import os
from pathlib import Path
from typing import Any

import replay_core as rc
from replay_reverb._reverb_files import Chunk, Item, read_messages, read_tensor
from replay_reverb.client import Client

# How much is kept of each shape, for later items to share.
_KEPT_BYTES = 2**28
_KEPT_STEPS = 2**16


def load_checkpoint(client: Client, path: str | os.PathLike[str]) -> dict[str, int]:
    """Inserts the items of a checkpoint that Reverb 0.14 wrote, and returns how many each table got.

    `path` is what Reverb's `Client.checkpoint` returned. The server needs a table of each name. Items keep their
    order, priorities and shared steps, and get new keys. A ratio limiter does not hold them, but a full queue does.
    """
    folder = Path(path)
    for name in ("DONE", "items.tfrecord", "chunks.tfrecord"):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} is not a finished checkpoint of Reverb 0.14: it has no {name}")
    items = read_messages(folder / "items.tfrecord", Item)
    items.sort(key=lambda item: (item.inserted_at.seconds, item.inserted_at.nanos))
    chunks = {chunk.key: chunk for chunk in read_messages(folder / "chunks.tfrecord", Chunk)}
    counts = collections.Counter(item.table for item in items)
    if absent := counts.keys() - client._native.info().keys():
        raise ValueError(f"the checkpoint has items of {sorted(absent)}, but the server has no such tables")
    if any(part.chunk not in chunks for item in items for part in _slices(item)):
        raise ValueError(f"{folder} is damaged: its items refer to steps that it does not hold")

    with client._native.trajectory_writer(1, bulk=True) as writer:
        steps = _ChunkAppender(writer, chunks)
        episode = None
        for item in items:
            before = episode
            episode = chunks[_slices(item)[-1].chunk].steps.episode
            if episode != before:
                writer.end_episode(clear=False)
            columns = client._cache.table(item.table).native_item(steps.of(item))
            writer.create_item(item.table, columns, priority=item.priority)
    return dict(counts)


def _slices(item: Any) -> list[Any]:
    return [part for column in item.trajectory.columns for part in column.slices]


class _ChunkAppender:
    """Appends each chunk to the writer when an item first needs it, in one column for each shape and dtype."""

    def __init__(self, writer: rc.TrajectoryWriter, chunks: dict[int, Any]) -> None:
        self._writer = writer
        self._chunks = chunks
        self._keep: dict[str, int] = {}
        self._appended: dict[tuple[int, int], list[Any]] = {}
        self._prune_at = 64

    def of(self, item: Any) -> list[rc.TrajectoryColumn]:
        """The item's columns, as steps that the writer keeps."""
        while True:  # appending one chunk can expire another of the same item, which is then appended anew
            total = sum(self._chunks[part.chunk].data.tensors[part.tensor].shape.axes[0].size for part in _slices(item))
            columns = [
                [step for part in column.slices for step in self._steps(part, total)]
                for column in item.trajectory.columns
            ]
            if not any(step.expired for column in columns for step in column):
                squeezed = (column.squeeze for column in item.trajectory.columns)
                return [rc.TrajectoryColumn(steps, squeeze=squeeze) for steps, squeeze in zip(columns, squeezed)]

    def _steps(self, part: Any, total: int) -> list[Any]:
        steps = self._appended.get((part.chunk, part.tensor))
        if steps is None or steps[0].expired:
            steps = self._appended[part.chunk, part.tensor] = self._append(part, total)
        return steps[part.offset : part.offset + part.length]

    def _append(self, part: Any, total: int) -> list[Any]:
        if len(self._appended) >= self._prune_at:
            self._appended = {key: steps for key, steps in self._appended.items() if not steps[0].expired}
            self._prune_at = 2 * len(self._appended) + 64
        array = read_tensor(self._chunks[part.chunk], part.tensor)
        name = f"{array.dtype}{array.shape[1:]}"
        affordable = min(_KEPT_BYTES * len(array) // max(array.nbytes, 1), _KEPT_STEPS)
        self._keep[name] = max(self._keep.get(name, affordable), 2 * total)
        history = self._writer.configure((name,), keep=self._keep[name])
        for index in range(len(array)):
            self._writer.append({name: array[index, ...]})
        return list(history[-len(array) :])
