"""A batch that is drawn when it is first read."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

import replay_core as rc
from replay_core.client.handover import Handover, hand_over
from replay_core.sync import Turn
from replay_torch import _devices, _tensors

Draw = Callable[[Handover], Any]
_WAIT_SLICE_SECONDS = 0.5


@dataclasses.dataclass(init=False, repr=False, eq=False, match_args=False)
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

    def _get_contents(self) -> Any:
        return self.claim()

    def _set_contents(self, value: Any) -> None:
        self._value = value
        self._draw = None

    # Lightning casts a batch to its precision just before the step, and finds the tensors through a dataclass's fields.
    _contents: Any = property(_get_contents, _set_contents)  # noqa: RUF009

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

    def to(
        self,
        *targets: torch.device | str | int | torch.dtype | torch.Tensor | None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
        copy: bool = False,
        memory_format: torch.memory_format | None = None,
    ) -> "LazyBatch":
        """The same batch on a device or in a dtype, without drawing it. It takes what `Tensor.to` takes.

        A floating dtype converts the floating tensors, and an integer one the integers; of `info`, only `weight`.
        A copy to CUDA never blocks, and any other always does, whatever `non_blocking` says.
        """
        flags = [target for target in targets if isinstance(target, bool)]  # non_blocking, then copy
        copy = copy or any(flags[1:])
        for target in targets:
            if isinstance(target, torch.Tensor):
                device = target.device
                dtype = target.dtype
            elif isinstance(target, torch.dtype):
                dtype = target
            elif target is not None and not isinstance(target, bool):
                device = target
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise rc.InvalidInputError(f"dtype must be a torch.dtype, got {dtype!r}")
        batch = self
        if device is not None:
            batch = batch._then(functools.partial(_devices.move, device=torch.device(device)))
        if dtype is not None or memory_format is not None or copy:
            batch = batch._then(lambda value: _tensors.convert(value, dtype, memory_format, copy))
        return batch

    def pin_memory(self) -> "LazyBatch":
        """The same batch in page-locked memory, if there is a CUDA device, without drawing it."""
        if not _devices.can_pin():
            return self
        return self._then(_devices.pin)

    def _then(self, function: Callable[[Any], Any]) -> "LazyBatch":
        return LazyBatch(lambda handover: function(self._claim(handover)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _claimed, (self.claim(),)

    def __repr__(self) -> str:
        if self._draw is not None:
            return "LazyBatch(not drawn yet)"
        return f"LazyBatch({self._value!r})"


def _claimed(value: Any) -> LazyBatch:
    return LazyBatch(lambda handover: value)


def _refuse_collating(batches: Any, **options: Any) -> NoReturn:
    raise rc.InvalidInputError("a ReplayDataset yields whole batches: use DataLoader(dataset, batch_size=None)")


default_collate_fn_map[LazyBatch] = _refuse_collating
