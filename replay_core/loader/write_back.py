"""What a loader's last batches looked like, for writing fields back.

Steps may arrive between a draw and its write-back. A place that was padding must not be written to them.
"""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_core.client.field_updates import mask_for
from replay_core.protocol.calls import FieldValues
from replay_core.spec.arrays import to_numpy
from replay_core.spec.kinds import Sequences
from replay_core.spec.views import View, Window
from replay_core.storage.batches.reading import ColumnBlock

_RECENT_BATCHES = 16
# Of older batches that had padding, and have not been written back.
_OLDER_BATCHES = 1024
_OLDER_BYTES = 2**22


@dataclass(slots=True, eq=False)
class _PastBatch:
    """What a write-back needs to know of a batch that was handed over."""

    keys: np.ndarray  # the batch's own
    view: str
    mask: Any  # None for a view without one
    was_written: bool = False


class BatchHistory:
    """A loader's memory of the batches that it gave: the last few, and older ones that may yet be written back."""

    def __init__(self) -> None:
        self.recent: collections.deque[_PastBatch] = collections.deque(maxlen=_RECENT_BATCHES)
        self._older: collections.deque[_PastBatch] = collections.deque(maxlen=_OLDER_BATCHES)

    def add(self, view: View | None, text: str, keys: np.ndarray, block: ColumnBlock) -> None:
        mask: Any = None
        if isinstance(view, Window):
            mask = {name: each.copy() for name, each in block.signature.nest(block.arrays)["mask"].items()}
        elif isinstance(view, Sequences):
            mask = block.arrays[block.signature.names.index("mask")].copy()
        if len(self.recent) == _RECENT_BATCHES:
            self._keep_if_needed(self.recent[0])
        self.recent.append(_PastBatch(keys, text, mask))

    def _keep_if_needed(self, batch: _PastBatch) -> None:
        if batch.mask is None or batch.was_written:
            return
        masks = list(batch.mask.values()) if isinstance(batch.mask, dict) else [batch.mask]
        if not all(mask.all() for mask in masks):
            self._older.append(batch)
            nbytes = batch.keys.nbytes + sum(mask.nbytes for mask in masks)
            while len(self._older) * nbytes > _OLDER_BYTES:
                self._older.popleft()

    def as_given(
        self, keys: Any, flat_keys: np.ndarray, fields: tuple[FieldValues, ...]
    ) -> tuple[tuple[FieldValues, ...], str]:
        """The fields with the masks that their keys' batch had, and that batch's view. There must be a `recent` one.

        Where the mask is unknown or in doubt, a field gets none. The table then refuses it if it would write padding.
        """
        given = [*self._older.copy(), *self.recent.copy()][::-1]
        sources = _find_sources(given, to_numpy(keys, "keys"), flat_keys)
        view = (sources or given)[0].view
        if sources:
            sources[0].was_written = True
            readings = [[batch] for batch in sources if batch.view == view]
        else:  # the keys of several batches
            readings = [[batch for batch in given if batch.view == view]]

        def with_mask(field: FieldValues) -> FieldValues:
            masks: list[Any] = [_mask_of(field.name, flat_keys, batches) for batches in readings]
            is_certain = all(np.array_equal(masks[0], each) for each in masks[1:])
            return field._replace(mask=masks[0]) if is_certain else field

        return tuple(with_mask(field) if field.mask is None else field for field in fields), view


def _find_sources(given: list[_PastBatch], keys: np.ndarray, flat_keys: np.ndarray) -> list[_PastBatch]:
    """The batch that the keys are a part of or, if they were copied, those that they may come from."""
    tests: list[Callable[[np.ndarray], object]] = [
        lambda own: np.may_share_memory(own, keys),
        lambda own: np.array_equal(own, flat_keys),
        lambda own: np.isin(flat_keys, own).all(),
    ]
    for test in tests:
        if found := [batch for batch in given if test(batch.keys)]:
            return [batch for batch in found if not batch.was_written] or found[:1]
    return []


def _mask_of(name: str, keys: np.ndarray, batches: list[_PastBatch]) -> np.ndarray | None:
    """For each key, its row of the mask in the first of these batches that held it. None if one was in none."""
    first_mask = mask_for(name, batches[0].mask)
    if first_mask is None or np.array_equal(batches[0].keys, keys):
        return first_mask
    mask = np.ones((len(keys), first_mask.shape[1]), bool)
    is_open = np.ones(len(keys), bool)
    for batch in batches:
        order = np.argsort(batch.keys)
        rows = order[np.searchsorted(batch.keys, keys, sorter=order) % len(order)]
        is_here = is_open & (batch.keys[rows] == keys)
        mask[is_here] = mask_for(name, batch.mask)[rows[is_here]]
        is_open &= ~is_here
        if not is_open.any():
            return mask
    return None
