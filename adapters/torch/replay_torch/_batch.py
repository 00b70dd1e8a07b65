"""A batch that is drawn when it is first read."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

import replay_core as rc
from replay_core.client.handover import Handover, hand_over
from replay_core.sync import Turn
from replay_torch import _tensors

Draw = Callable[[Handover], Any]
_WAIT_SLICE_SECONDS = 0.5


class LazyBatch:
    """What a `ReplayDataset` yields. It is drawn when first read, and keeps those rows from then on.

    Read it as a `Batch` of tensors: `batch.info`, `batch.data`, or `info, data = batch`.
    """

    # Neither a tuple nor a Mapping, and without `__getattr__`: torch and its wrappers would look inside too early.
    __slots__ = ("_draw", "_turn", "_value")

    def __init__(self, draw: Draw) -> None:
        self._draw: Draw | None = draw  # None once it is drawn
        self._turn = Turn()
        self._value: Any = None

    def claim(self) -> Any:
        """The `Batch`, or what the dataset's `transform` made of it. The first call blocks as sampling does."""
        return hand_over(self._claim)

    def _claim(self, handover: Handover) -> Any:
        if self._draw is not None:
            # A second reader waits for the first, whose draw has the dataset's timeout and says what it waits for.
            self._turn.run(lambda: _WAIT_SLICE_SECONDS, self._draw_once, handover)
        return self._value

    def _draw_once(self, handover: Handover) -> None:
        if (draw := self._draw) is not None:
            handover.on_failure(functools.partial(setattr, self, "_draw", draw))
            self._value = draw(handover)
            self._draw = None

    @property
    def info(self) -> rc.SampleInfo | rc.MixedInfo:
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
        return LazyBatch(lambda handover: _tensors.map_leaves(function, self._claim(handover)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _claimed, (self.claim(),)

    def __repr__(self) -> str:
        return "LazyBatch(not drawn yet)" if self._draw is not None else f"LazyBatch({self._value!r})"


def _claimed(value: Any) -> LazyBatch:
    return LazyBatch(lambda handover: value)


def _refuse_collating(batches: Any, **options: Any) -> NoReturn:
    raise rc.InvalidInputError("a ReplayDataset yields whole batches: use DataLoader(dataset, batch_size=None)")


default_collate_fn_map[LazyBatch] = _refuse_collating
