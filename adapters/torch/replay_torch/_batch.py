"""A batch that is drawn when it is first read."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

import replay_core as rc
from replay_torch import _devices, _tensors

Finish = Callable[[Any], Any]
# Draws a value and returns `finish(value)`. If anything is raised, Ctrl-C too, the draw is undone, as in `Loader.draw`.
Draw = Callable[[Finish], Any]


@dataclasses.dataclass(init=False, repr=False, eq=False, match_args=False)
class LazyBatch:
    """What a `ReplayDataset` yields. It is drawn when first read, and keeps those rows from then on.

    Read it as a `Batch` of tensors: `batch.info`, `batch.data`, or `info, data = batch`.
    """

    # Neither a tuple nor a Mapping, and without `__getattr__`: torch and its wrappers would look inside too early.
    __slots__ = ("_draw", "_lock", "_value")

    def __init__(self, _contents: Any = None, *, draw: Draw | None = None) -> None:
        self._draw = draw  # None once it is drawn
        self._lock = threading.RLock()  # unlike a plain lock, it refuses a release by another thread
        self._value = _contents

    def _set_contents(self, value: Any) -> None:
        self._value = value
        self._draw = None

    # Lightning and FSDP cast a batch just before the step, and find its tensors through a dataclass's fields.
    _contents: Any = property(lambda self: self.claim(), _set_contents)  # noqa: RUF009

    def claim(self) -> Any:
        """The `Batch`, or what the dataset's `transform` made of it. The first call blocks as sampling does.

        It raises what `next(loader)` or the `transform` raises. The batch can then be read again.
        """
        return self._value if self._draw is None else self._read(lambda value: value)

    @torch.compiler.disable
    def _read(self, finish: Finish) -> Any:
        """This batch's `Draw`. No line runs after the hand-over, so the lock is let go within it."""
        draw = None

        def keep(value: Any) -> Any:
            self._set_contents(value)
            self._lock.release()
            return finish(value)

        try:
            self._lock.acquire()  # a second reader waits for the first, whose draw has the dataset's timeout
            draw = self._draw
            return keep(self._value) if draw is None else draw(keep)
        except BaseException:
            self._draw = draw or self._draw
            with contextlib.suppress(RuntimeError):
                self._lock.release()
            raise

    @property
    def info(self) -> rc.SampleInfo | rc.MixedInfo:
        """The batch's `info`, as tensors. The first read blocks and raises as `claim` does."""
        return self.claim().info

    @property
    def data(self) -> Any:
        """The batch's `data`, as tensors. The first read blocks and raises as `claim` does."""
        return self.claim().data

    def __iter__(self) -> Iterator[Any]:
        return iter(self.claim())

    def __getitem__(self, index: Any) -> Any:
        return self._value[index] if self._draw is None else self._read(lambda value: value[index])

    @torch.compiler.disable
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

        It moves every tensor that a `transform` made, and calls the `to` of an object that has one.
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

    @torch.compiler.disable
    def pin_memory(self) -> "LazyBatch":
        """The same batch in page-locked memory, if there is a CUDA device, without drawing it."""
        if not _devices.can_pin():
            return self
        return self._then(_devices.pin)

    def _then(self, function: Callable[[Any], Any]) -> "LazyBatch":
        return LazyBatch(draw=lambda finish: self._read(lambda value: finish(function(value))))

    def __reduce__(self) -> tuple[Any, ...]:
        return _claimed, (self.claim(),)

    def __repr__(self) -> str:
        if self._draw is not None:
            return "LazyBatch(not drawn yet)"
        return f"LazyBatch({self._value!r})"


def _claimed(value: Any) -> LazyBatch:
    """Unpickle a batch, which has been drawn. Stored pickles name this function."""
    return LazyBatch(value)


def _refuse_collating(batches: Any, **options: Any) -> NoReturn:
    raise rc.InvalidInputError("a ReplayDataset yields whole batches: use DataLoader(dataset, batch_size=None)")


default_collate_fn_map[LazyBatch] = _refuse_collating
