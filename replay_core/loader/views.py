"""A loader's views: the one for each batch, and what its last batches looked like, for writing back."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replay_core.client.views import mask_for
from replay_core.protocol.calls import FieldValues
from replay_core.spec.kinds import Sequences
from replay_core.spec.views import View, Window, describe_view
from replay_core.storage.reading import Block

_REMEMBERED_BATCHES = 16


class BatchView(NamedTuple):
    view: View | None
    text: str


class _Given(NamedTuple):
    keys: np.ndarray
    text: str
    mask: Any


class ViewSchedule:
    def __init__(self, view: View | Callable[[int], View] | None) -> None:
        self._schedule = view if callable(view) else None
        fixed = None if callable(view) else view
        self._latest = BatchView(fixed, describe_view(fixed))
        self._given: collections.deque[_Given] = collections.deque(maxlen=_REMEMBERED_BATCHES)

    def at(self, step: int) -> BatchView:
        if self._schedule is not None:
            view = self._schedule(step)
            self._latest = BatchView(view, describe_view(view))
        return self._latest

    def note_batch(self, view: BatchView, keys: np.ndarray, block: Block) -> None:
        """Steps may arrive between a draw and its write-back. A place that was padding must not be written to them."""
        if isinstance(view.view, (Sequences, Window)):
            mask = block.signature.nest(block.arrays)["mask"]
            mask = {name: each.copy() for name, each in mask.items()} if isinstance(mask, dict) else mask.copy()
            self._given.append(_Given(keys.copy(), view.text, mask))

    def as_given(
        self, keys: np.ndarray, fields: tuple[FieldValues, ...], step: int
    ) -> tuple[tuple[FieldValues, ...], str]:
        """The fields with the masks that their keys' batch had, and that batch's view."""
        given = list(self._given.copy())[::-1]
        if not given:
            return fields, self._latest.text or self.at(step).text
        whole = next((batch for batch in given if np.array_equal(batch.keys, keys)), None)
        if whole is not None:
            return tuple(field._replace(mask=mask_for(field.name, whole.mask)) for field in fields), whole.text
        text = next((batch.text for batch in given if np.isin(keys, batch.keys).all()), given[0].text)
        alike = [batch for batch in given if batch.text == text]
        return tuple(field._replace(mask=_common_mask(field.name, keys, alike)) for field in fields), text


def _common_mask(name: str, keys: np.ndarray, batches: list[_Given]) -> np.ndarray | None:
    """The places that were real in every one of these batches that held the key."""
    common = None
    for batch in batches:
        mask = mask_for(name, batch.mask)
        if mask is None:
            return None
        if common is None:
            common = np.ones((len(keys), mask.shape[1]), bool)
        order = np.argsort(batch.keys)
        rows = order[np.searchsorted(batch.keys, keys, sorter=order) % len(order)]
        is_there = batch.keys[rows] == keys
        common[is_there] &= mask[rows[is_there]]
    return common
