"""The background half of an env writer: staged entries become rows, rows become items, and items are sent."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replay_core.errors import OutOfMemoryError
from replay_core.protocol.calls import NO_PRIORITIES
from replay_core.spec import arrays
from replay_core.spec.keys import as_priorities
from replay_core.spec.kinds import ItemKind
from replay_core.storage.blobs import LARGEST_SMALL_BLOB, sort_free_ids
from replay_core.storage.buffers import address_of
from replay_core.storage.layout import FRAME, TEXT
from replay_core.storage.packed import ItemView
from replay_core.storage.packed_kernels import release_items
from replay_core.storage.reading import read
from replay_core.storage.stacks import StackWriter
from replay_core.storage.step_blobs import RESET, STEP, StagedField, add_packed
from replay_core.writers.env import step_items
from replay_core.writers.env.schema import Group, Schema
from replay_core.writers.worker import Worker

_ITEMS_AT_ONCE = 2**14
_HEAD_BYTES_AT_ONCE = 2**23
_BATCH_BYTES, _EPISODES_AT_ONCE = 2**25, 16  # of a batch for a priority function


class Builder:
    def __init__(
        self,
        worker: Worker,
        items: Mapping[str, ItemKind],
        schema: Schema,
        num_envs: int,
        priority: Callable[[Any], Any] | None,
    ) -> None:
        self._worker, self._store, self._items, self._priority = worker, worker.store, items, priority
        self._schema = schema
        self._frames = {
            id(group): StackWriter(self._store, num_envs, group.cells, group.size, is_coded=group.codec == FRAME)
            for group in schema.groups
            if group.cells and group.codec != TEXT
        }
        histories = np.zeros(num_envs, step_items.History.dtype)
        histories["last"] = -1
        self._ring = np.zeros((num_envs, 4, schema.width + 1), np.int32)
        kinds = schema.kinds
        longest = int((kinds["fixed_refs"] + (kinds["length"] + kinds["burn_in"]) * kinds["step_refs"]).max())
        limit = max(min(_ITEMS_AT_ONCE, _HEAD_BYTES_AT_ONCE // (4 * longest)), 1)
        # One entry can end an episode, which completes up to n transitions at once.
        self._most_at_once = int(kinds["length"][kinds["type"] == step_items.TRANSITIONS].sum()) + 4 * len(kinds)
        self._out = np.empty(limit + self._most_at_once, step_items.MadeItem.dtype)
        self._state = step_items.BuilderState(
            store=self._store.state,
            ring=self._ring.reshape(-1),
            ring_size=self._ring.shape[1],
            width=schema.width,
            obs_width=schema.obs_width,
            deepest=int(schema.tracks["depth"].max()),
            kinds=kinds,
            tracks=schema.tracks,
            histories=histories,
            cursors=np.zeros(num_envs * len(items), step_items.Cursor.dtype),
            made=self._out,
            made_limit=limit,
        )

    def take(self, envs: np.ndarray, kinds: np.ndarray, columns: list[np.ndarray]) -> None:
        """Make and send the items that these entries complete."""
        refs, state = np.zeros((len(kinds), self._schema.width), np.int32), self._state
        if self._store.state.high <= 8 * refs.size:  # reuse scatters ids, and then every row is a cache miss
            sort_free_ids(self._store.state)
        for group in self._schema.groups:
            if not self._add_rows(group, envs, kinds, columns, refs):
                raise OutOfMemoryError("the writer has no memory for more steps")
        done = 0
        while done < len(kinds):
            rows = min(len(self._out), (len(kinds) - done) * self._most_at_once) + len(kinds) - done
            self._store.reserve(rows, rows * LARGEST_SMALL_BLOB)
            done, status = step_items.build(state, envs, kinds, refs, done)
            if status == step_items.OUT_OF_MEMORY:
                raise OutOfMemoryError("the writer has no memory for more items")
            if status == step_items.RING_FULL:
                self._grow_ring()
            elif state.made_count:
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
        if group.cells:
            return self._frames[id(group)].add(raw[0], envs, kinds, refs, group.column)
        store.reserve(count, count * group.size)
        fields = StagedField.array(
            StagedField(address=address_of(data), nbytes=len(data), cell_bytes=source.nbytes, offset=source.offset)
            for data, source in zip(raw, group.members)
        )
        return add_packed(store.state, fields, group.size, kinds, group.is_obs, refs, group.column)

    def _grow_ring(self) -> None:
        # Position p lies at p modulo the size, so two copies side by side have every live position in its place.
        self._ring = np.concatenate([self._ring, self._ring], axis=1)
        self._state.ring = self._ring.reshape(-1)
        self._state.ring_size = self._ring.shape[1]

    def _send(self) -> None:
        made, self._state.made_count = self._out[: self._state.made_count], 0
        for index, ((table, kind), layout) in enumerate(zip(self._items.items(), self._schema.layouts)):
            mine = made[made["kind"] == index] if len(self._items) > 1 else made
            if len(mine):
                view = ItemView(self._store.blobs, np.ascontiguousarray(mine["head"]), (layout,))
                function = kind.priority or self._priority
                priorities = NO_PRIORITIES if function is None else _priorities(function, view)
                self._worker.put(table, view, priorities, mine["env"])
                release_items(self._store.state, view.heads, layout.plan)

    def forget_frames(self) -> None:
        """Let go of the frames kept for comparison."""
        for stacks in self._frames.values():
            stacks.forget()


def _priorities(function: Callable[[Any], Any], view: ItemView) -> np.ndarray:
    """Items share their steps but batches don't, so they are read a few at a time."""
    signature, parts = view.layouts[0].signature, []
    size = _EPISODES_AT_ONCE if signature.ragged else max(_BATCH_BYTES // max(signature.nbytes, 1), 1)
    for start in range(0, len(view.heads), size):
        (block,) = read(view.select(slice(start, start + size)))
        parts.append(as_priorities(function(block.signature.nest(block.arrays)), len(block)))
    return np.concatenate(parts)
