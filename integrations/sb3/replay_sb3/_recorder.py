"""Transitions as Stable-Baselines3 adds them, written as steps, so that each observation is stored once."""

import json
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

import replay_core as rc
from replay_sb3 import _spaces


class TransitionRecorder:
    """Writes the transitions of a vector env.

    An env's episode goes on while each `obs` is its last `next_obs`. Nothing else tells of a reset by `learn`.
    """

    def __init__(self, writer: rc.EnvWriter, num_envs: int, observation_space: Any, action_space: Any) -> None:
        self.writer = writer
        self.num_envs = num_envs
        self._observation_space = observation_space
        self._action_space = action_space
        self._expected: list[bytes] | None = None  # each field of the last `next_obs`; None if unknown
        self._no_flags = np.zeros(num_envs, bool)
        self._no_ends = self._no_flags.tobytes()  # flags compare several times quicker as bytes
        self._all_ends = (~self._no_flags).tobytes()
        self._ended = self._no_ends  # at the last step
        obs_form = ((num_envs, *(observation_space.shape or ())), observation_space.dtype)
        action_form = ((num_envs, *action_space.shape), _spaces.action_dtype(action_space))
        self._plain_form = (*obs_form, *action_form, (num_envs,), (num_envs,), np.dtype(bool))

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Sequence[Any]) -> None:
        """Write a transition of each env. `infos` tell which ends are time limits; if they are empty, none is."""
        try:
            form = (next_obs.shape, next_obs.dtype, action.shape, action.dtype, reward.shape, done.shape, done.dtype)
            given = [obs.tobytes()]
        except AttributeError:  # dicts and lists
            form = None
        if form == self._plain_form:
            following = [next_obs.tobytes()]
        else:
            obs = _spaces.as_rows(obs, self._observation_space)
            next_obs = _spaces.as_rows(next_obs, self._observation_space)
            action = _spaces.as_rows(action, self._action_space, _spaces.action_dtype(self._action_space))
            reward = np.asarray(reward, np.float32).ravel()
            done = np.asarray(done, bool).ravel()
            given = _bytes_of(obs)
            following = _bytes_of(next_obs)

        expected = self._expected
        self._expected = None  # so that after an error, or Ctrl-C, every env starts anew
        if given != expected or self._ended != self._no_ends:
            self._start_episodes(obs, expected)
        self._ended = done.tobytes()
        terminated = done
        truncated = self._no_flags
        if self._ended != self._no_ends:
            time_limits = [info.get("TimeLimit.truncated", False) for info in infos]
            if any(time_limits):
                truncated = done & np.array(time_limits, bool)
                terminated = done ^ truncated
        self.writer.step(action, next_obs, reward, terminated, truncated)
        self._expected = following

    def state_dict(self) -> dict[str, Any]:
        """What a new recorder needs to go on with the running episodes, in a table that is saved next."""
        return {
            "num_envs": self.num_envs,
            "writer": zlib.compress(json.dumps(self.writer.state_dict()).encode()),  # it has each env's last images
            "expected": self._expected and list(map(zlib.compress, self._expected)),
            "ended": self._ended,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.writer.load_state_dict(json.loads(zlib.decompress(state["writer"])))
        self._expected = state["expected"] and list(map(zlib.decompress, state["expected"]))
        self._ended = state["ended"]

    def _start_episodes(self, obs: Any, expected: list[bytes] | None) -> None:
        """Reset the envs whose episodes have ended, or do not go on with `obs`."""
        obs = _spaces.as_rows(obs, self._observation_space)
        if expected is None or self._ended == self._all_ends:
            self.writer.reset(obs)
            return
        starts = np.frombuffer(self._ended, bool)
        for new, old in zip(_bytes_of(obs), expected):
            changed = np.frombuffer(new, np.uint8) != np.frombuffer(old, np.uint8)
            starts = starts | changed.reshape(self.num_envs, -1).any(axis=1)
        self.writer.reset(obs, mask=starts)


def _bytes_of(obs: Any) -> list[bytes]:
    if isinstance(obs, dict):
        return [field.tobytes() for field in obs.values()]
    return [obs.tobytes()]
