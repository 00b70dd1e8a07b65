"""TorchRL's prioritized buffer over tensor storage, at the better of one thread and all."""

import functools
import os

import torch
import torchrl
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

from benchmarks import workloads as w


def best_threads(measure):
    figures = []
    for threads in (1, os.cpu_count()):
        torch.set_num_threads(threads)
        figures.append(measure())
    return max(figures)


class Subject:
    version = torchrl.__version__

    def __init__(self):
        columns = {name: torch.from_numpy(column) for name, column in w.vector_rows(w.ITEMS).items()}
        self.rows = TensorDict(columns, [w.ITEMS])

    def new(self):
        storage = LazyTensorStorage(w.ITEMS)
        return PrioritizedReplayBuffer(alpha=w.EXPONENT, beta=w.BETA, storage=storage, batch_size=w.BATCH)

    @functools.cached_property
    def vector(self):
        buffer = self.new()
        buffer.extend(self.rows)
        return buffer

    def bulk(self):
        return best_threads(lambda: w.load_rate(w.ITEMS, functools.partial(self.new().extend, self.rows)))

    def vector_loop(self):
        buffer, priorities = self.vector, w.priorities(w.BATCH)

        def loop():
            buffer.update_priority(buffer.sample(return_info=True)[1]["index"], torch.from_numpy(priorities()).float())

        return best_threads(lambda: w.rate(loop, 0.5))

    def envs(self):
        buffer, step = self.vector, self.rows[: w.ENVS].clone()
        return best_threads(lambda: w.ENVS * w.rate(lambda: buffer.extend(step), 0.5))
