"""A loader's batches, read from inside TensorFlow."""

import numpy as np

import replay_core as rc
from replay_core.client.handover import Handover, hand_over
from replay_core.loader.loader import next_batch
from replay_tf import interrupts
from replay_tf._spec import BatchSpec


class Reads:
    """An iterator of flat arrays, which threads may share. Unlike a generator, it goes on after an error.

    A batch that fails on its way out, for Ctrl-C or a wrong signature, goes back into its table.
    """

    def __init__(self, loader: rc.Loader, spec: BatchSpec) -> None:
        self._loader = loader
        self._spec = spec

    def __iter__(self) -> "Reads":
        return self

    def __next__(self) -> tuple[np.ndarray, ...]:
        return hand_over(self._read)

    def _read(self, handover: Handover) -> tuple[np.ndarray, ...]:
        batch = interrupts.interruptibly(next_batch, handover, self._loader)
        return self._spec.flatten(batch)
