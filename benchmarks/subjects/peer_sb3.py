"""Stable-Baselines3's plain buffer, and its hindsight buffer, on one thread."""

import functools

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks import workloads as w


def box(size):
    return gym.spaces.Box(0, 1, (size,))


class GoalEnv(gym.Env):
    observation_space = gym.spaces.Dict({name: box(size) for name, size in w.GOAL_OBS.items()})
    action_space = box(4)
    compute_reward = staticmethod(w.goal_reward)


class Subject:
    version = stable_baselines3.__version__

    def __init__(self):
        torch.set_num_threads(1)
        self.rows = w.vector_rows(w.ITEMS)

    @functools.cached_property
    def plain(self):
        buffer = ReplayBuffer(w.ITEMS, box(*w.VECTOR["obs"]), box(*w.VECTOR["action"]), device="cpu")
        buffer.observations[:, 0] = self.rows["obs"]
        buffer.next_observations[:, 0] = self.rows["next_obs"]
        buffer.actions[:, 0] = self.rows["action"]
        buffer.rewards[:, 0] = self.rows["reward"]
        buffer.full = True
        return buffer

    @functools.cached_property
    def goals(self):
        spaces = (GoalEnv.observation_space, GoalEnv.action_space)
        buffer = HerReplayBuffer(w.GOAL_STEPS, *spaces, DummyVecEnv([GoalEnv]), device="cpu")
        obs = w.goal_obs(1)
        for step in range(1, w.GOAL_STEPS + 1):
            done = np.array([step % w.GOAL_EPISODE_STEPS == 0])
            buffer.add(obs, obs, np.zeros((1, 4), np.float32), np.zeros(1), done, [{}])
        return buffer

    def uniform_loop(self):
        buffer = self.plain
        step = [self.rows[name][:1] for name in ("obs", "next_obs", "action", "reward")]
        no = np.zeros(1, bool)
        return w.rate(lambda: (buffer.add(*step, no, [{}]), buffer.sample(w.BATCH)))

    def hindsight(self):
        return w.rate(functools.partial(self.goals.sample, w.BATCH))
