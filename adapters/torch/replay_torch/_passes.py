"""One pass over a dataset, in the process that reads the batches."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

import replay_core as rc
from replay_torch._batch import Draw, Finish, LazyBatch
from replay_torch._progress import DatasetPlace
from replay_torch._source import BatchSource


class PassIterator(Iterator[LazyBatch]):
    """Iterates over one pass, without workers. It is no generator, which an error or Ctrl-C would end for good."""

    def __init__(self, source: BatchSource, num_batches: int | None, shuffles: bool) -> None:
        self._source = source
        self._num_batches = num_batches
        self._shuffles = shuffles
        self._shuffled: ShuffledPass | None = None
        self._place: DatasetPlace | None = None  # set at the first batch: trainers make iterators that they never read

    @torch.compiler.disable
    def __next__(self) -> LazyBatch:
        place = self._place = self._place or self._start()
        try:
            if self._num_batches is not None and place.batches >= self._num_batches:
                self._source.loader.flush()
                raise StopIteration
            self._place = DatasetPlace(place.pass_number, place.batches + 1)
            if not self._shuffles:
                return self._source.sampled_batch(self._place)
            self._shuffled = self._shuffled or ShuffledPass(self._source, place)
            return self._shuffled.fetched_batch(self._place)
        except BaseException as error:
            self._place = place
            if not (place.is_resuming and isinstance(error, StopIteration)):
                raise
        self._shuffled = None
        self._place = DatasetPlace(place.pass_number + 1)  # the state was saved after its pass's last batch
        return next(self)

    def _start(self) -> DatasetPlace:
        progress = self._source.progress
        if progress.place.is_resuming and progress.place.loader_state is None:  # `start_step` may lie some passes ahead
            return progress.peek_start(self._source.count_batches(self._num_batches))
        return progress.peek_start(self._num_batches)


class ShuffledPass:
    """The batches of one pass with `epochs`. They come from a loader of its own, whose `step` counts them.

    Attributes:
        loader_state: After the last fetch, for the thread that answers workers.
    """

    def __init__(self, source: BatchSource, start: DatasetPlace, **options: Any) -> None:
        source.progress.note_start(start)
        self._source = source
        self._loader = source.shuffled_loader(start, **options)
        self.loader_state = self._loader.state_dict()
        self._handed_out = start.batches
        self._unread: weakref.WeakSet[Draw] = weakref.WeakSet()

    def fetched_batch(self, place: DatasetPlace) -> LazyBatch:
        """The batch that leads to `place`. It is fetched at once, since only that tells whether there is another."""

        def hold(batch: rc.Batch, after: DatasetPlace) -> LazyBatch:
            return LazyBatch(draw=functools.partial(self._source.hand_over, batch, after))

        self._handed_out = place.batches - 1
        return self._fetch(place, hold)

    def lazy_batch(self, place: DatasetPlace) -> LazyBatch:
        """The batch that a worker has counted up to `place`. It is fetched when it is read."""

        def draw(finish: Finish) -> Any:
            return self._fetch(place, functools.partial(self._source.hand_over, finish=finish))

        self._unread.add(draw)
        self._handed_out = place.batches
        return LazyBatch(draw=draw)

    def _fetch(self, place: DatasetPlace, use: Callable[[rc.Batch, DatasetPlace], Any]) -> Any:
        """Draw the next batch, and return `use(batch, the place after it)`."""

        def fetched(batch: rc.Batch) -> Any:
            self.loader_state = self._loader.state_dict()
            return use(batch, place._replace(loader_state=self.loader_state))

        # A resume drops batches unread, and the state that a worker saves is ahead of the reads.
        while self._handed_out > len(self._unread) + self._loader.step:
            next(self._loader)
        return self._source.draw(self._loader, fetched)
