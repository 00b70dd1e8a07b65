"""The background half of an env writer: staged entries become rows, rows become items, and items are sent."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replay_core.engine.calls import NO_PRIORITIES
from replay_core.errors import OutOfMemoryError
from replay_core.kernels import parcels, steps_items, steps_rows
from replay_core.kernels.memory import address_of
from replay_core.kernels.rows import SMALL, sort_free_ids
from replay_core.kernels.steps_rows import KEY_ROW, RESET, STEP
from replay_core.storage.layout import FRAME, TEXT
from replay_core.storage.parcel import NO_INT32, ItemView
from replay_core.storage.reading import read
from replay_core.structure import arrays
from replay_core.structure.keys import as_priorities
from replay_core.writers.kinds import ItemKind
from replay_core.writers.schema import Group, Schema
from replay_core.writers.sender import Sender

_ITEMS_AT_ONCE = 2**14
_HEAD_BYTES_AT_ONCE = 2**23
_BATCH_BYTES, _EPISODES_AT_ONCE = 2**25, 16  # of a batch for a priority function


class Builder:
    def __init__(
        self,
        sender: Sender,
        items: Mapping[str, ItemKind],
        schema: Schema,
        num_envs: int,
        priority: Callable[[Any], Any] | None,
    ) -> None:
        self._sender, self._store, self._items, self._priority = sender, sender.store, items, priority
        self._schema = schema
        self._frames = {
            id(group): (
                np.zeros((num_envs, 4), np.int64),
                np.zeros((num_envs, group.cells * group.size), np.uint8),
                np.zeros((num_envs, group.width), np.int32),
            )
            for group in schema.groups
            if group.cells and group.codec != TEXT
        }
        self._envs = np.zeros(num_envs, steps_items.ENV)
        self._envs["last"] = -1
        self._cursors = np.zeros(num_envs * len(items), steps_items.CURSOR)
        self._ring = np.zeros((num_envs, 4, schema.width + 1), np.int32)
        kinds = schema.kinds
        longest = int((kinds["fixed_refs"] + (kinds["length"] + kinds["burn_in"]) * kinds["step_refs"]).max())
        limit = max(min(_ITEMS_AT_ONCE, _HEAD_BYTES_AT_ONCE // (4 * longest)), 1)
        # One entry can end an episode, which completes up to n transitions at once.
        self._most_at_once = int(kinds["length"][kinds["type"] == steps_items.TRANSITIONS].sum()) + 4 * len(kinds)
        self._out = np.empty((limit + self._most_at_once, 3), np.int32)
        self._state = steps_items.BuilderState(
            store=self._store.address, ring=self._ring.ctypes.data, ring_size=4, width=schema.width,
            obs_width=schema.obs_width, kinds=kinds.ctypes.data, kind_count=len(kinds),
            tracks=schema.tracks.ctypes.data, envs=self._envs.ctypes.data, cursors=self._cursors.ctypes.data,
            deepest=int(schema.tracks["depth"].max()), out=self._out.ctypes.data, out_limit=limit,
        )  # fmt: skip

    def take(self, envs: np.ndarray, kinds: np.ndarray, columns: list[np.ndarray]) -> None:
        """Make and send the items that these entries complete."""
        refs, state = np.zeros((len(kinds), self._schema.width), np.int32), self._state
        if self._store.state.high <= 8 * refs.size:  # reuse scatters ids, and then every row is a cache miss
            sort_free_ids(self._store.address)
        for group in self._schema.groups:
            if not self._add_rows(group, envs, kinds, columns, refs):
                raise OutOfMemoryError("the writer has no memory for more steps")
        done = 0
        while done < len(kinds):
            rows = min(len(self._out), (len(kinds) - done) * self._most_at_once) + len(kinds) - done
            self._store.reserve(rows, rows * SMALL)
            done = steps_items.build(ctypes.addressof(state), envs, kinds, refs, done)
            if state.failed:
                raise OutOfMemoryError("the writer has no memory for more items")
            if done < len(kinds) and state.out_count < state.out_limit:
                self._grow_ring()
            elif state.out_count:
                self._send()

    def _add_rows(
        self, group: Group, envs: np.ndarray, kinds: np.ndarray, columns: list[np.ndarray], refs: np.ndarray
    ) -> bool:
        store, last_kind, count = self._store, RESET if group.is_obs else STEP, len(kinds)
        if group.codec == TEXT:
            (source,), wanted = group.members, kinds <= last_kind
            texts = columns[source.index][wanted]
            lengths, data = arrays.encode_text(texts, source.name)
            ids = store.add(data, lengths).reshape(len(texts), group.cells)
            refs[wanted, group.column : group.column + group.cells] = ids
            return True
        raw = [arrays.as_bytes(columns[source.index]) for source in group.members]
        store.reserve(count * group.width, count * max(group.cells, 1) * group.size)
        if group.cells:
            coded, memory = group.codec == FRAME, self._frames[id(group)]
            arguments = (group.cells, group.size, coded, envs, kinds, last_kind, refs, group.column, *memory)
            return bool(steps_rows.add_frames(store.address, raw[0], *arguments))
        members = [(address_of(data), each.nbytes, each.offset) for data, each in zip(raw, group.members)]
        sources = np.array(members, np.int64)
        return bool(steps_rows.add_packed(store.address, sources, group.size, kinds, last_kind, refs, group.column))

    def _grow_ring(self) -> None:
        # Position p lies at p modulo the size, so two copies side by side have every live position in its place.
        self._ring = np.concatenate([self._ring, self._ring], axis=1)
        self._state.ring, self._state.ring_size = self._ring.ctypes.data, self._ring.shape[1]

    def _send(self) -> None:
        made, self._state.out_count = self._out[: self._state.out_count], 0
        for index, ((table, kind), layout) in enumerate(zip(self._items.items(), self._schema.layouts)):
            mine = made[made[:, 1] == index] if len(self._items) > 1 else made
            if len(mine):
                view = ItemView(self._store.state.rows, np.ascontiguousarray(mine[:, 0]), (layout,))
                function = kind.priority or self._priority
                priorities = NO_PRIORITIES if function is None else _priorities(function, view)
                self._sender.put(table, view, priorities, mine[:, 2])
                parcels.release_items(self._store.address, view.heads, view.plans(), NO_INT32)

    def forget_frames(self) -> None:
        """Let go of the frames kept for comparison."""
        for runs, _, last_refs in self._frames.values():
            self._store.release(np.concatenate([runs[:, KEY_ROW].astype(np.int32), last_refs.reshape(-1)]))
            runs[:], last_refs[:] = 0, 0


def _priorities(function: Callable[[Any], Any], view: ItemView) -> np.ndarray:
    """Items share their steps but batches don't, so they are read a few at a time."""
    signature, parts = view.layouts[0].signature, []
    size = _EPISODES_AT_ONCE if signature.ragged else max(_BATCH_BYTES // max(signature.nbytes, 1), 1)
    for start in range(0, len(view.heads), size):
        (block,) = read(view.select(slice(start, start + size)))
        parts.append(as_priorities(function(block.signature.nest(block.arrays)), len(block)))
    return np.concatenate(parts)
