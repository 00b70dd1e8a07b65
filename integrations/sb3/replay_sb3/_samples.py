"""A table's batches in the form that Stable-Baselines3 trains on."""

import math
from typing import Any, TypeAlias

import numpy as np
import torch
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from torch import from_numpy

import replay_core as rc
from replay_sb3 import _spaces

Samples: TypeAlias = ReplayBufferSamples | DictReplayBufferSamples
_BLANKS_AT_ONCE = 32
_MOST_COPIED = 2**15  # bytes of a batch's observations


class SampleConverter:
    """Makes contiguous tensors of a batch's data.

    `samples` takes any batch, and on the CPU shares its memory. `copy` is quicker for a small one of plain arrays.
    """

    def __init__(
        self, observation_space: Any, action_space: Any, device: Any, batch_size: int, n_steps: int, signature: Any
    ) -> None:
        """`signature` is the table's, if it has one yet."""
        self._observation_space = observation_space
        self._action_dtype = _spaces.action_dtype(action_space)
        self._device = torch.device(device)
        self._n_steps = n_steps
        self.may_copy = False
        if signature and observation_space.shape and n_steps == 1 and self._device.type == "cpu":
            obs = rc.Field(observation_space.shape, observation_space.dtype)
            action = rc.Field(action_space.shape, self._action_dtype)
            is_small = batch_size * math.prod(observation_space.shape) * obs.dtype.itemsize <= _MOST_COPIED
            self.may_copy = is_small and (signature["obs"], signature["action"]) == (obs, action)
        self._blanks: list[tuple[Any, ...]] = []

    def copy(self, data: dict[str, Any]) -> Samples:
        """A copy of a borrowed batch, as `samples` without normalisation would give it. It needs `may_copy`."""
        if not self._blanks:
            self._blanks = _new_blanks(data)
        samples, obs, actions, next_obs, dones, rewards = self._blanks.pop()
        obs[...] = data["obs"]
        actions[...] = data["action"]
        next_obs[...] = data["next_obs"]
        dones[...] = data["terminated"]
        rewards[...] = data["reward"]
        return samples

    def samples(self, data: dict[str, Any], env: VecNormalize | None, gamma: float) -> Samples:
        """The transitions, normalised by `env`."""
        rows = len(data["reward"])
        actions = data["action"].reshape(rows, -1)
        rewards = data["reward"].reshape(rows, -1)
        dones = data["terminated"].reshape(rows, 1).astype(np.float32)
        if env is not None:
            rewards = env.normalize_reward(rewards).astype(np.float32)
        discounts = None
        if self._n_steps == 1:
            obs = data["obs"]
            next_obs = data["next_obs"]
        else:
            obs = _spaces.take(data["obs"], np.s_[:, 0])
            next_obs = _spaces.take(data["obs"], np.s_[:, 1])
            mask = data["mask"]["reward"]
            powers = gamma ** np.arange(self._n_steps + 1, dtype=np.float32)
            rewards = (rewards * mask * powers[:-1]).sum(axis=1, keepdims=True)
            discounts = self.tensor(powers[mask.sum(axis=1, keepdims=True)])
        kind = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        return kind(
            self._observations(obs, env),
            self.tensor(np.asarray(actions, self._action_dtype)),
            self._observations(next_obs, env),
            self.tensor(dones),
            self.tensor(rewards),
            discounts,
        )

    def _observations(self, obs: Any, env: VecNormalize | None) -> Any:
        obs = _spaces.as_trained(obs, self._observation_space)
        if env is not None:
            obs = env.normalize_obs(obs)
        return {key: self.tensor(each) for key, each in obs.items()} if isinstance(obs, dict) else self.tensor(obs)

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        tensor = from_numpy(np.ascontiguousarray(array))
        return tensor if self._device.type == "cpu" else tensor.to(self._device)


def _new_blanks(data: dict[str, Any]) -> list[tuple[Any, ...]]:
    """Unfilled samples for batches like `data`, each followed by the arrays that share its tensors' memory.

    Many are made at once, because the first tensor after a gradient step costs several times as much as the next.
    """
    columns = (data["obs"], data["action"], data["next_obs"], data["terminated"].astype(np.float32), data["reward"])
    arrays = [np.empty((_BLANKS_AT_ONCE, *column.shape), column.dtype) for column in columns]
    obs, actions, next_obs, dones, rewards = arrays
    matrices = (*dones.shape, -1)  # Stable-Baselines3 gives even a scalar an axis
    shown = (obs, actions.reshape(matrices), next_obs, dones.reshape(matrices), rewards.reshape(matrices))
    samples = map(ReplayBufferSamples, *(map(from_numpy, each) for each in shown))
    return list(zip(samples, *arrays))
