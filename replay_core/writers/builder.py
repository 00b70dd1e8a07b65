"""The background half of an env writer: staged entries become rows, rows become items, and items are sent."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from replay_core.engine.calls import NO_PRIORITIES
from replay_core.errors import OutOfMemoryError, SignatureError
from replay_core.kernels import parcels, steps_items, steps_rows
from replay_core.kernels.memory import address_of
from replay_core.kernels.rows import SMALL
from replay_core.kernels.steps_rows import KEY_ROW, RESET, STEP
from replay_core.storage.layout import FRAME, TEXT, Layout
from replay_core.storage.parcel import NO_INT32, ItemView
from replay_core.storage.reading import read
from replay_core.structure import arrays
from replay_core.structure.keys import as_priorities
from replay_core.structure.signature import Field, Signature
from replay_core.writers.kinds import ItemKind
from replay_core.writers.schema import Group, Schema, names_of
from replay_core.writers.sender import Sender

_ITEMS_AT_ONCE = 2**14
_HEAD_BYTES_AT_ONCE = 2**23


class Builder:
    def __init__(
        self,
        sender: Sender,
        items: Mapping[str, ItemKind],
        parts: Mapping[str, Signature],
        num_envs: int,
        compress: bool | Sequence[str],
        priority: Callable[[Any], Any] | None,
    ) -> None:
        self._sender, self._store, self._items, self._priority = sender, sender.store, items, priority
        signatures = [sender.core.rules(table, sender.patience).signature for table in items]
        schema = self._schema = Schema(_with_dtypes_of(signatures, parts), list(items.values()), compress)
        self._layouts = [_nested_as(layout, signature) for layout, signature in zip(schema.layouts, signatures)]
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
        self._most_at_once = int(
            np.where(kinds["type"] == steps_items.TRANSITIONS, kinds["length"], 0).sum()
        ) + 4 * len(kinds)
        self._out = np.empty((limit + self._most_at_once, 3), np.int32)
        self._state = steps_items.BuilderState(
            store=self._store.address, ring=self._ring.ctypes.data, ring_size=4, width=schema.width,
            obs_width=schema.obs_width, kinds=kinds.ctypes.data, kind_count=len(kinds), tracks=schema.tracks.ctypes.data,
            envs=self._envs.ctypes.data, cursors=self._cursors.ctypes.data, deepest=int(schema.tracks["depth"].max()),
            out=self._out.ctypes.data, out_limit=limit,
        )  # fmt: skip

    def take(self, envs: np.ndarray, kinds: np.ndarray, columns: list[np.ndarray]) -> None:
        """Make and send the items that these entries complete."""
        refs, state = np.zeros((len(kinds), self._schema.width), np.int32), self._state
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
            texts = arrays.cast(columns[source.index][wanted], source.spec.dtype, source.name)
            lengths, data = arrays.encode_text(texts, source.name)
            refs[wanted, group.column : group.column + group.cells] = store.add(data, lengths).reshape(
                len(texts), group.cells
            )
            return True
        raw = []
        for source in group.members:
            column = columns[source.index]
            if column.dtype != source.spec.dtype:
                column[kinds > last_kind] = 0  # never written, and so perhaps out of range
                column = arrays.cast(column, source.spec.dtype, source.name)
            raw.append(arrays.as_bytes(column))
        store.reserve(count * group.width, count * max(group.cells, 1) * group.size)
        if group.cells:
            coded, memory = group.codec == FRAME, self._frames[id(group)]
            arguments = (group.cells, group.size, coded, envs, kinds, last_kind, refs, group.column, *memory)
            return bool(steps_rows.add_frames(store.address, raw[0], *arguments))
        sources = np.array([(address_of(data), each.nbytes, each.offset) for data, each in zip(raw, group.members)])
        return bool(steps_rows.add_packed(store.address, sources, group.size, kinds, last_kind, refs, group.column))

    def _grow_ring(self) -> None:
        # Position p lies at p modulo the size, so two copies side by side have every live position in its place.
        self._ring = np.concatenate([self._ring, self._ring], axis=1)
        self._state.ring, self._state.ring_size = self._ring.ctypes.data, self._ring.shape[1]

    def _send(self) -> None:
        made, self._state.out_count = self._out[: self._state.out_count], 0
        for index, ((table, kind), layout) in enumerate(zip(self._items.items(), self._layouts)):
            mine = made[made[:, 1] == index] if len(self._items) > 1 else made
            if len(mine):
                view = ItemView(self._store.state.rows, np.ascontiguousarray(mine[:, 0]), (layout,))
                priorities, function = NO_PRIORITIES, kind.priority or self._priority
                if function is not None:
                    (block,) = read(view)
                    priorities = as_priorities(function(block.signature.nest(block.arrays)), len(mine))
                self._sender.put(table, view, priorities, mine[:, 2])
                parcels.release_items(self._store.address, view.heads, view.plans(), NO_INT32)

    def forget_frames(self) -> None:
        """Let go of the frames kept for comparison."""
        for runs, _, last_refs in self._frames.values():
            self._store.release(np.concatenate([runs[:, KEY_ROW].astype(np.int32), last_refs.reshape(-1)]))
            runs[:], last_refs[:] = 0, 0


def _with_dtypes_of(tables: Sequence[Signature | None], parts: Mapping[str, Signature]) -> dict[str, Signature]:
    """The parts with the dtypes that the tables already have."""
    dtypes: dict[str, np.dtype] = {}
    for signature in filter(None, tables):
        for name, field in zip(signature.names, signature.fields):
            if dtypes.setdefault(name, field.dtype) != field.dtype and name.partition("/")[0] in parts:
                raise SignatureError(f"the writer's tables disagree on field {name}: {dtypes[name]} or {field.dtype}")
    return {
        part: Signature(
            signature.node,
            [Field(f.shape, dtypes.get(name, f.dtype)) for name, f in zip(names_of(part, signature), signature.fields)],
        )
        for part, signature in parts.items()
    }


def _nested_as(layout: Layout, table: Signature | None) -> Layout:
    """The layout with the table's own containers, such as a namedtuple, where the fields are the same."""
    if table is None or set(table.paths) != set(layout.signature.paths):
        return layout
    order = [layout.signature.paths.index(path) for path in table.paths]
    signature = Signature(table.node, [layout.signature.fields[index] for index in order])
    return Layout(signature, [layout.places[index] for index in order], layout.tracks, layout.inline)
