"""One pass over a dataset, without workers. These are not generators, which an error or Ctrl-C would end for good."""

import functools
import math
from collections.abc import Iterator

import replay_core as rc
from replay_core.client.handover import Handover, hand_over
from replay_torch._batch import LazyBatch
from replay_torch._source import Source


class SampledPass(Iterator[LazyBatch]):
    def __init__(self, source: Source, num_batches: int | None) -> None:
        self._source = source
        self._batches_left = math.inf if num_batches is None else num_batches

    def __next__(self) -> LazyBatch:
        return hand_over(self._next)

    def _next(self, handover: Handover) -> LazyBatch:
        if self._batches_left <= 0:
            self._source.loader.flush()
            raise StopIteration
        handover.on_failure(functools.partial(setattr, self, "_batches_left", self._batches_left))
        self._batches_left -= 1  # math.inf stays infinite
        return LazyBatch(functools.partial(self._source.draw, self._source.loader))


class ShuffledPass(Iterator[LazyBatch]):
    """Its batches are read at once, since only reading tells whether there is another."""

    def __init__(self, source: Source, num_batches: int | None) -> None:
        self._source = source
        self._num_batches = num_batches
        self._number: int | None = None  # taken at the first batch: trainers make iterators that they never read
        self._loader: rc.Loader | None = None

    def __next__(self) -> LazyBatch:
        return hand_over(self._next)

    def _next(self, handover: Handover) -> LazyBatch:
        source = self._source
        if self._number is None:
            self._number = next(source.pass_numbers)
        if self._loader is None:
            self._loader = source.shuffle(self._number, num_batches=self._num_batches)
        batch = source.read(self._loader, handover)
        return LazyBatch(lambda handover: source.convert(batch))
