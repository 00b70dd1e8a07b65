"""Steps that tell which they are: step i of env e has the action 1000 * e + i, and so has its observation."""

from typing import ClassVar

import numpy as np

import replay_core as rc


class Counting:
    """Writes `num_envs` envs whose episodes take `length` steps."""

    unclosed: ClassVar[list] = []  # a dropped writer would close itself, and so end its episodes

    def __init__(self, client, kind=None, num_envs=1, length=10**9, table="t", **options):
        self.writer = client.env_writer({table: kind or rc.Steps()}, num_envs=num_envs, autoreset="disabled", **options)
        self.unclosed.append(self.writer)
        self.length = length
        self.time = 0
        self._firsts = 1000 * np.arange(num_envs)
        self.writer.reset(self._obs())

    def _obs(self):
        return (self._firsts + self.time).astype(np.float32)[:, None]

    def step(self, count=1):
        ones = np.ones(len(self._firsts), np.float32)
        for _ in range(count):
            action = self._firsts + self.time
            self.time += 1
            ended = np.full(len(ones), self.time % self.length == 0)
            self.writer.step(action, self._obs(), ones, ended, ended & False, extras={"state": 0 * ones})
            if ended.any():
                self.writer.reset(self._obs())
        return self


def actions(client, view=None, table="t"):
    return client.get(table, client.keys(table), view=view).data["action"].tolist()
