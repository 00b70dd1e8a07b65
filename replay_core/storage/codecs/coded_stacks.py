"""Storing a writer's frames under `Jpeg` or `Zstd`, so that consecutive stacks share their blobs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_core.spec.compression import Codec
from replay_core.spec.signature import Field
from replay_core.storage.codecs import coding
from replay_core.storage.pool.blobs import NO_BLOB
from replay_core.storage.pool.store import BlobStore


@dataclass(slots=True)
class _Frame:
    """One frame of an env's last stack."""

    value: np.ndarray | bytes | None  # until it is stored
    blob_id: int = NO_BLOB


class CodedStacks:
    """Stores one field of several envs. It holds the blobs of each one's last stack until `forget`."""

    def __init__(self, store: BlobStore, codec: Codec, frame: Field, depth: int) -> None:
        self._store = store
        self._codec = codec
        self._frame = frame
        self._depth = depth
        self._last: dict[Hashable, dict[bytes, _Frame]] = {}  # by env, and by a frame's bytes as they were given

    def add(self, envs: Sequence[Hashable], stacks: Sequence[np.ndarray]) -> np.ndarray:
        """Store the stacks, and return a line of blob ids for each, with one use each.

        A stack of `bytes` objects has come coded.
        """
        held_before = self._held(envs)
        new: list[_Frame] = []
        frames = [frame for env, stack in zip(envs, stacks) for frame in self._find_frames(env, stack, new)]
        plain = [frame.value for frame in new if isinstance(frame.value, np.ndarray)]
        coded = iter(coding.encode(self._codec, plain))
        blobs = [frame.value if isinstance(frame.value, bytes) else next(coded) for frame in new]
        ids = self._store.add(np.frombuffer(b"".join(blobs), np.uint8), np.array(list(map(len, blobs)), np.int64))
        for frame, blob_id in zip(new, ids.tolist()):
            frame.blob_id = blob_id
            frame.value = None
        refs = np.array([frame.blob_id for frame in frames], np.int32)
        self._store.retain(np.concatenate([refs, self._held(envs)]))
        self._store.release(np.concatenate([ids, held_before]))
        return refs.reshape(len(stacks), self._depth)

    def _find_frames(self, env: Hashable, stack: np.ndarray, new: list[_Frame]) -> list[_Frame]:
        """The stack's frames. Those that neither it nor the env's last stack has had are added to `new`."""
        is_coded = stack.dtype == object
        shape: Any = () if is_coded else self._frame.shape
        values = stack.reshape(self._depth, *shape)
        if self._depth == 1:
            new.append(_Frame(values[0] if is_coded else values[0, ...]))
            return new[-1:]
        last = self._last.get(env, {})
        own: dict[bytes, _Frame] = {}
        frames = []
        for index in range(self._depth):
            value: Any = values[index] if is_coded else values[index, ...]
            key = value if is_coded else value.tobytes()
            frame = own.get(key) or last.get(key)
            if frame is None:
                frame = _Frame(value)
                new.append(frame)
            own[key] = frame
            frames.append(frame)
        self._last[env] = own
        return frames

    def _held(self, envs: Sequence[Hashable]) -> np.ndarray:
        return np.array([frame.blob_id for env in set(envs) for frame in self._last.get(env, {}).values()], np.int32)

    def forget(self) -> None:
        held = self._held(list(self._last))
        self._last = {}
        self._store.release(held)
