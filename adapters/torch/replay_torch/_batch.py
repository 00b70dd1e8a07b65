"""A batch that is drawn when it is first read."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

import replay_core as rc
from replay_torch import _tensors


class LazyBatch:
    """What a `ReplayDataset` yields. It is drawn when first read, and keeps those rows from then on.

    Read it as a `Batch` of tensors: `batch.info`, `batch.data`, or `info, data = batch`.
    """

    # Neither a tuple nor a Mapping, and without `__getattr__`: torch and its wrappers would look inside too early.
    __slots__ = ("_draw", "_lock", "_value")

    def __init__(self, draw: Callable[[], Any]) -> None:
        self._draw: Callable[[], Any] | None = draw
        self._lock = threading.Lock()
        self._value: Any = None

    def claim(self) -> Any:
        """The `Batch`, or what the dataset's `transform` made of it. The first call blocks as sampling does."""
        with self._lock:
            if self._draw is not None:
                self._value = self._draw()
                self._draw = None
        return self._value

    @property
    def info(self) -> Any:
        return self.claim().info

    @property
    def data(self) -> Any:
        return self.claim().data

    def __iter__(self) -> Iterator[Any]:
        return iter(self.claim())

    def __getitem__(self, index: Any) -> Any:
        return self.claim()[index]

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "LazyBatch":
        """The same batch on `device`, without drawing it. A copy to CUDA never blocks, and any other always does."""
        return self._mapped(functools.partial(_tensors.move, torch.device(device)))

    def pin_memory(self) -> "LazyBatch":
        """The same batch in page-locked memory, if there is an accelerator, without drawing it."""
        return self._mapped(_tensors.pin) if _tensors.can_pin() else self

    def _mapped(self, function: Callable[[Any], Any]) -> "LazyBatch":
        return LazyBatch(lambda: _tensors.map_leaves(function, self.claim()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _claimed, (self.claim(),)

    def __repr__(self) -> str:
        return "LazyBatch(not drawn yet)" if self._draw is not None else f"LazyBatch({self._value!r})"


def _claimed(value: Any) -> LazyBatch:
    return LazyBatch(lambda: value)


def _refuse_collating(batches: Any, **options: Any) -> NoReturn:
    raise rc.InvalidInputError("a ReplayDataset yields whole batches: use DataLoader(dataset, batch_size=None)")


default_collate_fn_map[LazyBatch] = _refuse_collating
