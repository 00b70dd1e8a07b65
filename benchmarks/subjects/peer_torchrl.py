"""TorchRL's prioritized buffer over tensor storage, at the better of one thread and all."""

import functools
import os

import torch
import torchrl
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer, SliceSampler, TensorDictReplayBuffer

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

    def step_loop(self):
        buffer, priorities, step = self.vector, w.priorities(w.BATCH), self.rows[:1].clone()

        def turn():
            buffer.extend(step)
            buffer.update_priority(buffer.sample(return_info=True)[1]["index"], torch.from_numpy(priorities()).float())

        return best_threads(lambda: w.rate(turn, 0.5))

    @functools.cached_property
    def slices(self):
        """It caches where episodes start, until the next write."""
        sampler = SliceSampler(slice_len=w.WINDOW_STEPS, traj_key="episode", cache_values=True)
        rows = w.WINDOWS * w.WINDOW_STEPS
        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(w.ITEMS), sampler=sampler, batch_size=rows)
        steps = self.rows.select("obs", "action", "reward").set("episode", torch.arange(w.ITEMS) // w.EPISODE_STEPS)
        buffer.extend(steps)
        return buffer, steps

    def windows(self):
        buffer, _ = self.slices
        return best_threads(lambda: w.rate(buffer.sample, 0.5))

    def written_windows(self):
        buffer, steps = self.slices
        step = steps[-1:].clone()
        try:
            return best_threads(lambda: w.rate(lambda: (buffer.extend(step), buffer.sample()), 0.5))
        finally:
            del self.slices  # so that `windows` gets whole episodes again

    def vector_loop(self):
        buffer, priorities = self.vector, w.priorities(w.BATCH)

        def loop():
            buffer.update_priority(buffer.sample(return_info=True)[1]["index"], torch.from_numpy(priorities()).float())

        return best_threads(lambda: w.rate(loop, 0.5))

    def envs(self):
        buffer, step = self.vector, self.rows[: w.ENVS].clone()
        return best_threads(lambda: w.ENVS * w.rate(lambda: buffer.extend(step), 0.5))
