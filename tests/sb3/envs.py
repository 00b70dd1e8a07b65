"""Small envs whose every observation is unlike any other, so that a transition can be told by it."""

import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

VECTOR = spaces.Box(-np.inf, np.inf, (3,), np.float32)
PICTURE = spaces.Box(0, 255, (42, 42, 1), np.uint8)
ACTIONS = spaces.Discrete(3)
FORCES = spaces.Box(-2, 4, (2,), np.float64)


class Counting(gym.Env):
    """Episodes end in turn by termination after 4 steps, and by a time limit after 6."""

    def __init__(self, counter, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space
        self._counter = counter
        self._episodes = 0

    def reset(self, seed=None, options=None):
        self._episodes += 1
        self._time = 0
        return _value_in(self.observation_space, next(self._counter)), {}

    def step(self, action):
        self._time += 1
        count = next(self._counter)
        terminated = self._episodes % 2 == 1 and self._time == 4
        return _value_in(self.observation_space, count), count % 7 - 2.0, terminated, self._time == 6, {}


def _value_in(space, count):
    if isinstance(space, spaces.Dict):
        return {key: _value_in(each, count) for key, each in space.items()}
    if isinstance(space, spaces.Discrete):
        return count % space.n
    value = np.zeros(space.shape, space.dtype)
    value.flat[:2] = divmod(count, 200)
    return value


def counting(observation_space=VECTOR, action_space=ACTIONS, n_envs=2):
    counter = itertools.count(1)
    return DummyVecEnv([lambda: Counting(counter, observation_space, action_space)] * n_envs)
