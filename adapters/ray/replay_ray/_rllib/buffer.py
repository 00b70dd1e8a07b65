"""A table behind the interface of RLlib's prioritized episode buffer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils import metrics as names
from ray.rllib.utils.replay_buffers.prioritized_episode_buffer import PrioritizedEpisodeReplayBuffer

import replay_core as rc
from replay_ray._rllib.samples import FIELDS, Sample
from replay_ray._rllib.transitions import Cutter

_LEAST_PRIORITY = 1e-12  # RLlib's own floor


class EpisodeBuffer(PrioritizedEpisodeReplayBuffer):  # RLlib sends priorities to no other class
    """The `local_replay_buffer` of an algorithm set up by `use_replay`. `client` and `table` say where its items are.

    Args:
        n_step, gamma: Returns are summed as steps are added. A pair is a range to draw each item's n from.
        normalize_actions: RLlib's actions are scaled to [-1, 1]; the table holds them in `action_space`'s units.
        timeout: For each call on the table.
    """

    def __init__(
        self,
        client: rc.Client,
        table: str = "replay",
        *,
        n_step: int | Sequence[int] = 1,
        gamma: float = 0.99,
        observation_space: Any = None,
        action_space: Any = None,
        normalize_actions: bool = False,
        seed: int | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(capacity=1)  # its own storage stays empty
        info = client.info(table, timeout=timeout)
        self.client, self.table, self.capacity = client, table, info.max_size
        self._n_step, self._gamma, self._timeout = n_step, gamma, timeout
        self._cutter = Cutter(n_step, gamma, seed)
        self._spaces = observation_space, action_space
        self._scale = _scale_of(action_space) if normalize_actions else None
        self._keys: np.ndarray | None = None  # of the last sample
        self._added_reported = self._sampled_reported = 0
        self._check_fields(info.signature)

    def _check_fields(self, nest: Any) -> None:
        if nest is not None and not (isinstance(nest, dict) and nest.keys() == set(FIELDS)):
            found = f"the fields {sorted(nest)}" if isinstance(nest, dict) else "items that are not dicts"
            raise rc.SignatureError(f"table {self.table!r} has {found}, but RLlib's buffer uses {sorted(FIELDS)}")

    def add(self, episodes: Any, weight: float | None = None) -> None:
        """Store chunks of episodes, at priority `weight` or else the largest live one."""
        chunks = episodes if isinstance(episodes, (list, tuple)) else [episodes]
        for chunk in chunks:
            if not isinstance(chunk, SingleAgentEpisode):
                raise rc.InvalidInputError(f"the buffer takes single-agent episodes, got a {type(chunk).__name__}")
        self._insert(self._cutter.cut(chunks), weight)

    def _insert(self, items: dict[str, Any] | None, weight: float | None = None) -> None:
        if items is not None:
            count = len(items["reward"])
            if self._scale is not None:
                middle, half = self._scale
                items["action"] = (middle + half * items["action"]).astype(middle.dtype)
            priorities = None if weight is None else np.full(count, weight)
            self.client.insert(self.table, items, priorities=priorities, timeout=self._timeout)
            self._num_timesteps_added += count

    def sample(
        self,
        num_items: int | None = None,
        *,
        batch_size_B: int | None = None,
        batch_length_T: int | None = None,
        n_step: int | Sequence[int] | None = None,
        beta: float | None = 0.0,
        gamma: float | None = None,
        **ignored: Any,
    ) -> Sample:
        """A sequence of one-step episodes, with `weights` and `n_step` among their extra model outputs."""
        if (batch_length_T or 1) > 1:
            raise rc.InvalidInputError(f"the buffer gives transitions, not sequences of {batch_length_T} steps")
        if n_step not in (None, self._n_step) or gamma not in (None, self._gamma):
            raise rc.InvalidInputError(
                f"the buffer sums returns with n_step={self._n_step} and gamma={self._gamma} as steps are added, "
                f"so it cannot sample with n_step={n_step} and gamma={gamma}"
            )
        rows = num_items or batch_size_B or self.batch_size_B
        if not self.sampled_timesteps and not self.client.can_sample(self.table, rows, timeout=self._timeout):
            self.flush()  # RLlib counts the waiting steps as stored, and adds no more until this call returns
        info, data = self.client.sample(self.table, rows, beta=beta or 0.0, normalize="table", timeout=self._timeout)
        self._check_fields(data)
        if self._scale is not None:
            middle, half = self._scale
            data["action"] = ((data["action"] - middle) / half).astype(np.float32)
        self._keys = info.key
        self.sampled_timesteps += rows
        return Sample(data, info.weight, self._gamma, self._spaces)

    def update_priorities(self, priorities: Any, module_id: Any = None) -> None:
        """Set the priorities of the last sample's rows."""
        if self._keys is None:
            raise rc.InvalidInputError("there is no sample whose priorities could be updated")
        floored = np.maximum(np.abs(np.asarray(priorities, np.float64)), _LEAST_PRIORITY)
        self.client.update_priorities(self.table, self._keys, floored, timeout=self._timeout)

    def flush(self) -> None:
        """Store the last steps of open episodes now, as items that span fewer than `n_step` steps."""
        self._insert(self._cutter.drain())

    def forget_open_episodes(self) -> None:
        """Drop the steps that wait for their successors."""
        self._cutter.drain()

    def get_num_timesteps(self, module_id: Any = None) -> int:
        return self.client.info(self.table, timeout=self._timeout).size

    def __len__(self) -> int:
        return self.get_num_timesteps()

    def get_metrics(self) -> dict[str, Any]:
        """The counts since the last call. RLlib asks at every step, so none of them costs a call on the table."""
        added, sampled = (
            self._num_timesteps_added - self._added_reported,
            self.sampled_timesteps - self._sampled_reported,
        )
        self._added_reported, self._sampled_reported = self._num_timesteps_added, self.sampled_timesteps
        self.metrics.log_value(names.NUM_ENV_STEPS_ADDED_LIFETIME, added, reduce="lifetime_sum")
        self.metrics.log_value(names.NUM_ENV_STEPS_SAMPLED_LIFETIME, sampled, reduce="lifetime_sum")
        return dict(self.metrics.reduce())

    def get_state(self) -> dict[str, Any]:
        raise rc.InvalidInputError("the buffer is saved with its algorithm: use algo.save(path)")

    def set_state(self, state: dict[str, Any]) -> None:
        raise rc.InvalidInputError("the buffer is restored with its algorithm: use algo.restore(path)")


def _scale_of(space: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The middle and half width of the actions that RLlib normalises."""
    if not (isinstance(space, Box) and space.is_bounded() and space.dtype in (np.float32, np.float64)):
        return None
    half = (space.high - space.low) / 2
    return space.low + half, np.where(half > 0, half, 1).astype(half.dtype)
