"""A loader's views: the one for each batch, and what its last batches looked like, for writing back."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replay_core.client.views import mask_for
from replay_core.protocol.calls import FieldValues
from replay_core.spec.kinds import Sequences, Transitions
from replay_core.spec.views import View, Window, describe_view
from replay_core.storage.reading import Block

_REMEMBERED_BATCHES = 16


class BatchView(NamedTuple):
    view: View | None
    text: str


class _Given(NamedTuple):
    keys: np.ndarray  # the batch's own
    text: str
    mask: Any  # None for a view without one


class ViewSchedule:
    def __init__(self, view: View | Callable[[int], View] | None) -> None:
        self._schedule = None
        fixed: Any = view
        if callable(view) and not isinstance(view, type):  # a class without its parentheses is refused
            self._schedule = view
            fixed = None
        self._latest = BatchView(fixed, describe_view(fixed))
        self._given: collections.deque[_Given] = collections.deque(maxlen=_REMEMBERED_BATCHES)

    def at(self, step: int) -> BatchView:
        if self._schedule is not None:
            view = self._schedule(step)
            self._latest = BatchView(view, describe_view(view or Transitions()))
        return self._latest

    def note_batch(self, view: BatchView, keys: np.ndarray, block: Block) -> None:
        """Steps may arrive between a draw and its write-back. A place that was padding must not be written to them."""
        mask: Any = None
        if isinstance(view.view, Window):
            mask = {name: each.copy() for name, each in block.signature.nest(block.arrays)["mask"].items()}
        elif isinstance(view.view, Sequences):
            mask = block.arrays[block.signature.names.index("mask")].copy()
        self._given.append(_Given(keys, view.text, mask))

    def as_given(
        self, keys: Any, flat_keys: np.ndarray, fields: tuple[FieldValues, ...], step: int
    ) -> tuple[tuple[FieldValues, ...], str]:
        """The fields with the masks that their keys' batch had, and that batch's view."""
        given = list(self._given.copy())[::-1]
        if not given:
            return fields, self._latest.text or self.at(step).text
        source = _find_source(given, keys, flat_keys)
        alike = [source, *(batch for batch in given if batch.text == source.text and batch is not source)]
        return tuple(field._replace(mask=_mask_of(field.name, flat_keys, alike)) for field in fields), source.text


def _find_source(given: list[_Given], keys: Any, flat_keys: np.ndarray) -> _Given:
    """The batch that the keys are a part of or, if they were copied, the newest that they most likely come from."""
    tests: list[Callable[[np.ndarray], object]] = [
        lambda own: isinstance(keys, np.ndarray) and np.may_share_memory(own, keys),
        lambda own: np.array_equal(own, flat_keys),
        lambda own: np.isin(flat_keys, own).all(),
    ]
    return next((batch for test in tests for batch in given if test(batch.keys)), given[0])


def _mask_of(name: str, keys: np.ndarray, batches: list[_Given]) -> np.ndarray | None:
    """For each key, its row of the mask in the first of these batches that held it."""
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
            break
    return mask
