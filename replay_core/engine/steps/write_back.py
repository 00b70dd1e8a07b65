"""`update` in a table of steps: new values go to the rows that a view shows."""

import numpy as np

from replay_core.engine.field_writes import FieldWrite, can_write_as_given, given_bytes, replace_blobs
from replay_core.engine.index.keys import find_step
from replay_core.engine.index.mutation import REFUSED
from replay_core.engine.index.state import NO_SLOT, RETIRED
from replay_core.engine.steps.locating import ViewState, highest_shown, lowest_shown
from replay_core.engine.steps.streams import (
    StepsState,
    Stream,
    chunk_at,
    index_in_chunk,
    position_of,
    row_at,
    row_in,
    starts_episode,
    writable_chunk,
)
from replay_core.errors import InvalidInputError
from replay_core.jit import Array, Objects, ReadOnly, ReadOnlyBytes, Ref, inlined, kernel
from replay_core.jit.memory import copy
from replay_core.storage.pool.blobs import NO_BLOB

_FEWEST_TO_PRUNE = 1024


@inlined
def _row_to_write(stream: Stream, write: FieldWrite, position: int, low: int, high: int) -> int:
    """The position of the row that holds a place's step, among those shown; 0 for padding."""
    if write.starts_late:
        position = max(position, low)
    if not low <= position < high or starts_episode(stream, position + 1):  # that is a final observation
        return 0
    return position + 1


@kernel
def measure_places(
    steps: StepsState, view: ViewState, write: FieldWrite, keys: ReadOnly[int], sizes: Array[int]
) -> None:
    """Note the size of the blob at each place that is live and no padding."""
    for row in range(len(keys)):
        slot = find_step(steps.table, keys[row])
        item = steps.table.steps[slot]
        if slot == NO_SLOT or item.stage == RETIRED:
            continue
        stream = steps.streams[item.stream]
        drawn = position_of(stream, item)
        low = lowest_shown(view, stream, drawn)
        high = highest_shown(view, stream, drawn)
        for number in range(len(write.offsets)):
            position = _row_to_write(stream, write, drawn + write.offsets[number], low, high)
            if position:
                blob_id = row_at(steps, stream, position).after(write.target).cast(np.int32)[0]
                sizes[row * len(write.offsets) + number] = steps.store.blobs[blob_id].length


@kernel
def write_field(
    steps: StepsState,
    view: ViewState,
    write: FieldWrite,
    keys: ReadOnly[int],
    values: ReadOnlyBytes,
    mask: ReadOnly[bool],
) -> tuple[int, bool]:
    """Write each key's row of values, but for padding and where a `mask` that is not empty is false.

    Returns how many keys were live, and False if there was no room for a blob, or to copy a chunk that is being read.
    """
    table = steps.table
    table.version += 1
    live = 0
    for row in range(len(keys)):
        slot = find_step(table, keys[row])
        item = table.steps[slot]
        if slot == NO_SLOT or item.stage == RETIRED:
            continue
        live += 1
        stream = steps.streams[item.stream]
        drawn = position_of(stream, item)
        low = lowest_shown(view, stream, drawn)
        high = highest_shown(view, stream, drawn)
        for number in range(len(write.offsets)):
            place = row * len(write.offsets) + number
            position = _row_to_write(stream, write, drawn + write.offsets[number], low, high)
            if position == 0 or (len(mask) and not mask[place]):
                continue
            blob_id = writable_chunk(steps, stream, position)
            if blob_id == NO_BLOB:
                return live, False
            stored = row_in(steps, blob_id, index_in_chunk(stream, position)).part(write.target, write.size)
            if len(write.starts) == 0:
                copy(stored, values.part(place * write.size, write.size))
            elif steps.store.high >= min(len(steps.store.blobs), len(table.uses)) or not replace_blobs(
                table, write, stored.cast(np.int32), values.after(write.starts[place])
            ):
                return live, False
            chunk_at(stream, position).written_at = table.version
            stream.written_at = table.version
    return live, True


@kernel
def write_fields(
    steps: StepsState,
    view: ViewState,
    writes: ReadOnly[Ref[FieldWrite]],
    no_mask: ReadOnly[bool],
    keys: ReadOnly[int],
    values: Objects,
) -> int:
    """`write_field` for each field. Returns how many keys were live, or REFUSED unless it `can_write_as_given`."""
    if not can_write_as_given(steps.table, writes, keys, values):
        return REFUSED
    live = 0
    for index in range(len(values)):
        live, _ = write_field(steps, view, writes[index], keys, given_bytes(writes[index], values[index]), no_mask)
    return live


@kernel
def _measure(steps: StepsState, view: ViewState, keys: ReadOnly[int], shown: Array[int], may_grow: Array[bool]) -> None:
    """Count the steps that the view shows from each key's on, and tell whether more may arrive."""
    for row in range(len(keys)):
        slot = find_step(steps.table, keys[row])
        if slot == NO_SLOT:
            continue
        item = steps.table.steps[slot]
        stream = steps.streams[item.stream]
        position = position_of(stream, item)
        high = highest_shown(view, stream, position)
        shown[row] = high - position
        may_grow[row] = high - position < view.after and high == stream.newest


class ShortRows:
    """The windows that were read before all their steps had arrived. Writing one back needs its mask."""

    def __init__(self, steps: StepsState) -> None:
        self._steps = steps
        self._shown: dict[int, int] = {}  # by key: the fewest steps that its window was read with
        self._prune_at = _FEWEST_TO_PRUNE

    def _measure(self, view: ViewState, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shown = np.zeros(len(keys), np.int64)
        may_grow = np.zeros(len(keys), bool)
        _measure(self._steps, view, keys, shown, may_grow)
        return shown, may_grow

    def note_read(self, view: ViewState, keys: np.ndarray) -> None:
        shown, may_grow = self._measure(view, keys)
        for row in may_grow.nonzero()[0].tolist():
            self._shown.setdefault(int(keys[row]), int(shown[row]))
        if len(self._shown) > self._prune_at:
            live, _ = self._measure(view, np.fromiter(self._shown, np.int64))
            self._shown = {key: count for (key, count), is_live in zip(self._shown.items(), live) if is_live}
            self._prune_at = 2 * len(self._shown) + _FEWEST_TO_PRUNE

    def has_any(self, keys: np.ndarray) -> bool:
        return bool(self._shown) and not self._shown.keys().isdisjoint(keys.tolist())

    def check_unmasked(self, view: ViewState, keys: np.ndarray, last_offset: int) -> None:
        """Refuse to write where a reader saw padding, and a step has since arrived."""
        shown, _ = self._measure(view, keys)
        for key, now in zip(keys.tolist(), shown.tolist()):
            if self._shown.get(key, now) < min(now, last_offset + 1):
                raise InvalidInputError(
                    f"the window of key {key} was read with padding where steps have since arrived, and this update "
                    'would overwrite those: pass its batch\'s mask, as in update(..., mask=data["mask"])'
                )

    def note_written(self, keys: np.ndarray) -> None:
        for key in self._shown.keys() & keys.tolist() if self._shown else ():
            del self._shown[key]
