"""One pass over a dataset, without workers. These are not generators, which an error or Ctrl-C would end for good."""

import functools
from collections.abc import Iterator
from typing import Any

import replay_core as rc
from replay_core.client.handover import Handover, hand_over
from replay_torch._batch import LazyBatch
from replay_torch._progress import Place, Progress
from replay_torch._source import Source


class _Pass(Iterator[LazyBatch]):
    def __init__(self, source: Source, progress: Progress, num_batches: int | None) -> None:
        self._source = source
        self._progress = progress
        self._num_batches = num_batches
        self._place: Place | None = None  # set at the first batch: trainers make iterators that they never read

    def __next__(self) -> LazyBatch:
        return hand_over(self._next)

    def _next(self, handover: Handover) -> LazyBatch:
        raise NotImplementedError

    def _advance(self, place: Place, handover: Handover) -> Place:
        """Count the batch after `place`, or end the pass."""
        if self._num_batches is not None and place.batches >= self._num_batches:
            self._source.loader.flush()
            raise StopIteration
        handover.on_failure(functools.partial(setattr, self, "_place", place))
        self._place = Place(place.pass_number, place.batches + 1)
        return self._place


class SampledPass(_Pass):
    def _next(self, handover: Handover) -> LazyBatch:
        place = self._advance(self._place or self._progress.peek_start(self._num_batches), handover)
        return lazy_draw(self._source, self._source.loader, self._progress, place)


class ShuffledPass(_Pass):
    """Its batches are read at once, since only reading tells whether there is another."""

    _loader: rc.Loader | None = None

    def _next(self, handover: Handover) -> LazyBatch:
        if self._place is None:
            self._place = self._progress.peek_start(self._length_if_needed())
        start = self._place
        if self._loader is None:
            self._progress.note_start(start)
            self._loader = self._source.shuffle(start)
        place = self._advance(start, handover)
        try:
            batch = self._source.read(self._loader, handover)
        except StopIteration:
            if not start.is_resuming:
                raise
            self._loader = None
            self._place = Place(start.pass_number + 1)  # the state was saved after its pass's last batch
            return self._next(handover)
        place = place._replace(loader_state=self._loader.state_dict())
        return LazyBatch(functools.partial(self._convert, batch, place))

    def _length_if_needed(self) -> int | None:
        """A `start_step` may lie some passes ahead, which only counting shows."""
        place = self._progress.place
        if place.is_resuming and place.loader_state is None:
            return self._source.count_batches(self._num_batches)
        return self._num_batches

    def _convert(self, batch: rc.Batch, place: Place, handover: Handover) -> Any:
        self._progress.note_read(place, handover)
        return self._source.convert(batch)


def lazy_draw(source: Source, loader: rc.Loader, progress: Progress, place: Place) -> LazyBatch:
    """The loader's next batch as of its first read, which takes the dataset to `place`."""

    def draw(handover: Handover) -> Any:
        batch = source.read(loader, handover)
        loader_state = None if loader is source.loader else loader.state_dict()
        progress.note_read(place._replace(loader_state=loader_state), handover)
        return source.convert(batch)

    return LazyBatch(draw)
