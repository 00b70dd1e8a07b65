"""cpprb, with Atari stacks stored raw, which is its fastest setting."""

import functools
from importlib.metadata import version

import cpprb
import numpy as np

from benchmarks import workloads as w


class Subject:
    version = version("cpprb")

    def __init__(self):
        self.rows = w.vector_rows(w.ITEMS)

    def new(self):
        fields = {name: {"shape": shape or 1} for name, shape in w.VECTOR.items()}
        return cpprb.PrioritizedReplayBuffer(w.ITEMS, fields, alpha=w.EXPONENT)

    @functools.cached_property
    def vector(self):
        buffer = self.new()
        buffer.add(**self.rows)
        return buffer

    @functools.cached_property
    def atari(self):
        stacks, image = w.frame_stacks(), {"shape": (4, 84, 84), "dtype": np.uint8}
        zero = np.zeros(len(stacks) - 1)
        fields = {"obs": image, "next_obs": dict(image), "action": {}, "reward": {}}
        buffer = cpprb.PrioritizedReplayBuffer(len(zero), fields, alpha=w.EXPONENT)
        buffer.add(obs=stacks[:-1], next_obs=stacks[1:], action=zero, reward=zero)
        return buffer

    def loop(self, buffer, batch):
        priorities = w.priorities(batch)
        return w.rate(lambda: buffer.update_priorities(buffer.sample(batch, w.BETA)["indexes"], priorities()))

    def bulk(self):
        buffer = self.new()
        return w.load_rate(w.ITEMS, lambda: buffer.add(**self.rows))

    def step_loop(self):
        buffer, priorities = self.vector, w.priorities(w.BATCH)
        step = {name: column[:1] for name, column in self.rows.items()}

        def turn():
            buffer.add(**step)
            buffer.update_priorities(buffer.sample(w.BATCH, w.BETA)["indexes"], priorities())

        return w.rate(turn)

    def vector_loop(self):
        return self.loop(self.vector, w.BATCH)

    def atari_32(self):
        return self.loop(self.atari, 32)

    def atari_512(self):
        return self.loop(self.atari, 512)

    def envs(self):
        step = {name: column[: w.ENVS] for name, column in self.rows.items()}
        return w.ENVS * w.rate(lambda: self.vector.add(**step))
