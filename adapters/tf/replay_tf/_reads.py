"""A loader's batches, read from inside TensorFlow."""

import collections
import itertools

import numpy as np

import replay_core as rc
from replay_tf import interrupts
from replay_tf._spec import BatchSpec


class Reads:
    """An iterator of flat arrays, which threads may share. Unlike a generator, it goes on after an error.

    A batch that Ctrl-C stops on its way out goes to the next call: a queue no longer has its items.
    """

    def __init__(self, loader: rc.Loader, spec: BatchSpec) -> None:
        self._loader = loader
        self._spec = spec
        self._undelivered: collections.deque[rc.Batch] = collections.deque()

    def __iter__(self) -> "Reads":
        return self

    def __next__(self) -> tuple[np.ndarray, ...]:
        taken: list[rc.Batch] = []
        try:
            interrupts.interruptibly(self._take, taken)
            return self._spec.flatten(taken[0])
        except KeyboardInterrupt:
            self._undelivered.extendleft(taken)
            raise

    def _take(self, taken: list[rc.Batch]) -> None:
        # Each batch moves in one call into C, so no signal's handler runs while it is in neither place.
        if self._undelivered:
            try:
                taken.extend(itertools.islice(iter(self._undelivered.popleft, None), 1))
                return
            except IndexError:  # another thread took it
                pass
        taken.extend(itertools.islice(self._loader, 1))
        if not taken:
            raise StopIteration
