"""Small envs whose observations say where they come from."""

import gymnasium as gym
import numpy as np

import replay_core as rc

MODES = dict(zip(("next_step", "same_step", "disabled"), gym.vector.AutoresetMode))


class Counter(gym.Env):
    """Observes `base + 100 * episode + time`, and ends after `length` steps."""

    observation_space = gym.spaces.Box(0, 1e9, (), np.float32)
    action_space = gym.spaces.Discrete(1000)

    def __init__(self, length, base=0, terminates=True):
        self.metadata, self.length, self.terminates, self.start = {}, length, terminates, base - 100

    def reset(self, *, seed=None, options=None):
        self.start, self.time = self.start + 100, 0
        return np.float32(self.start), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        return np.float32(self.start + self.time), self.time, over and self.terminates, over and not self.terminates, {}


def roll(writer, envs, steps, policy=None):
    """The loop that users write, in any mode."""
    obs, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    writer.reset(obs)
    for _ in range(steps):
        action = policy(obs) if policy else envs.action_space.sample()
        obs, _, terminated, truncated, _ = result = envs.step(action)
        writer.step(action, *result)
        if writer.autoreset == "disabled" and (ended := terminated | truncated).any():
            obs, _ = envs.reset(options={"reset_mask": ended})
            writer.reset(obs, mask=ended)


def contents(client, table="t"):
    return client.get(table, client.keys(table)).data


def table(name="t", **options):
    return rc.Table(name, options.pop("max_size", 100_000), **options)


def single(client, kind, **options):
    """A writer for one unbatched env."""
    return client.env_writer({"t": kind}, autoreset="disabled", **options)
