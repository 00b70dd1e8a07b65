"""Transitions as Stable-Baselines3 adds them, written as steps, so that each observation is stored once."""

from typing import Any

import numpy as np

import replay_core as rc


class Recorder:
    """An env's episode goes on while each `obs` is its last `next_obs`. Nothing else tells of a reset by `learn`."""

    def __init__(self, writer: rc.EnvWriter, num_envs: int) -> None:
        self.writer = writer
        self.num_envs = num_envs
        self._expected: list[bytes] | None = None  # each field of the last `next_obs`; None if unknown
        self._no_flags = np.zeros(num_envs, bool)
        self._ended = self._no_flags

    def add(
        self, obs: Any, action: np.ndarray, reward: Any, next_obs: Any, ends: tuple[np.ndarray, np.ndarray] | None
    ) -> None:
        """`ends` are the envs' terminated and truncated flags, or None if no episode has ended."""
        expected = self._expected
        self._expected = None  # so that after an error, or Ctrl-C, every env starts anew
        given = _bytes_of(obs)
        if expected is None:
            self.writer.reset(obs)
        elif given != expected or self._ended is not self._no_flags:
            self.writer.reset(obs, mask=self._ended | self._differing(given, expected))
        if ends is None:
            self.writer.step(action, next_obs, reward, self._no_flags, self._no_flags)
            self._ended = self._no_flags
        else:
            self.writer.step(action, next_obs, reward, *ends)
            self._ended = ends[0] | ends[1]
        self._expected = _bytes_of(next_obs)

    def _differing(self, given: list[bytes], expected: list[bytes]) -> np.ndarray:
        differs = np.zeros(self.num_envs, bool)
        for new, old in zip(given, expected):
            changed = np.frombuffer(new, np.uint8) != np.frombuffer(old, np.uint8)
            differs |= changed.reshape(self.num_envs, -1).any(axis=1)
        return differs


def _bytes_of(obs: Any) -> list[bytes]:
    if isinstance(obs, dict):
        return [field.tobytes() for field in obs.values()]
    return [obs.tobytes()]
