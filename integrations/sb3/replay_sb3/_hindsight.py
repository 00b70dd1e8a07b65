"""Hindsight experience replay."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common.vec_env import VecEnv

import replay_core as rc
from replay_sb3 import _saving, _spaces
from replay_sb3._buffer import ReplayBuffer


class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):
    """A `ReplayBuffer` whose transitions may get a goal that their episode reached. A step waits for its episode's end.

    The algorithms pass their env only to a subclass of Stable-Baselines3's own class; none of its storage is used.

    Args:
        n_sampled_goal: Transitions with a new goal for each with its own, on average.
        goal_selection_strategy: "future", "final" or "episode".
    """

    _horizon = "episode"
    _model_settings = (*ReplayBuffer._model_settings, "n_sampled_goal", "her_ratio", "goal_selection_strategy")

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: VecEnv,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: her.GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        *,
        alpha: float | None = None,
        beta: float = 0.4,
        final_beta: float = 1.0,
        address: str | Sequence[str] | rc.Client | None = None,
        table: str = "replay",
        frame_stack: int | Mapping[str, int] | None = None,
        compress: bool = True,
        preload: Any = None,
        timeout: float | None = None,
    ) -> None:
        strategy = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).lower()
        if strategy not in ("future", "final", "episode"):
            raise rc.InvalidInputError(
                f"goal_selection_strategy must be 'future', 'final' or 'episode', got {strategy!r}"
            )
        if copy_info_dict:
            raise rc.InvalidInputError(
                "copy_info_dict=True is not supported: put what compute_reward needs into the achieved goal"
            )
        if not {"achieved_goal", "desired_goal"} <= set(getattr(observation_space, "spaces", ())):
            raise rc.InvalidInputError(
                f"hindsight needs a Dict observation with achieved_goal and desired_goal, got {observation_space}"
            )
        if n_sampled_goal < 0:
            raise rc.InvalidInputError(f"n_sampled_goal must not be negative, got {n_sampled_goal}")
        super().__init__(
            buffer_size, observation_space, action_space, device, n_envs, optimize_memory_usage,
            handle_timeout_termination, alpha=alpha, beta=beta, final_beta=final_beta, address=address, table=table,
            frame_stack=frame_stack, compress=compress, preload=preload, timeout=timeout,
        )  # fmt: skip
        self.env: VecEnv | None = env
        self.n_sampled_goal = n_sampled_goal
        self.her_ratio = n_sampled_goal / (n_sampled_goal + 1)
        self.goal_selection_strategy = her.GoalSelectionStrategy[strategy.upper()]
        self.copy_info_dict = False
        _check_one_step(self.n_steps)

    def _view(self, n_steps: int) -> rc.Hindsight:
        _check_one_step(n_steps)
        reward = functools.partial(_compute_reward, weakref.proxy(self))
        return rc.Hindsight(reward=reward, share=self.her_ratio, strategy=self.goal_selection_strategy.name.lower())

    def _loader_for(self, batch_size: int, is_weighted: bool = False) -> rc.Loader:
        """Refuse a draw that waits for an episode's end, which the waiting model would have to bring about."""
        if not self.client.can_sample(self.table, timeout=self._timeout):
            info = self.client.info(self.table, timeout=self._timeout)
            if not info.size and info.pending_steps >= info.max_size:
                raise rc.InvalidInputError(
                    f"running episodes fill all {info.max_size} steps of the buffer, and hindsight needs whole ones: "
                    f"make buffer_size more than twice the steps of an episode of all {self.n_envs} envs"
                )
            if not info.size and (self._address is None or self._recorder is not None):
                raise rc.InvalidInputError(
                    "no episode has ended yet, and hindsight needs whole ones: make learning_starts longer than an "
                    "episode of all envs"
                )
        return super()._loader_for(batch_size, is_weighted)

    def truncate_last_trajectory(self) -> None:
        """End the running episodes, so that their steps can be drawn. `load_replay_buffer` calls it."""
        self._detach()
        if self._address is None and self.client.info(self.table).pending_steps:
            self._client = _saving.with_episodes_ended(self.client, self._settings)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["attributes"]["env"] = None  # `load_replay_buffer` sets the model's
        return state


def _check_one_step(n_steps: int) -> None:
    if n_steps != 1:
        raise rc.InvalidInputError(f"hindsight gives new goals to single steps, so n_steps must be 1, got {n_steps}")


def _compute_reward(buffer: Any, achieved: np.ndarray, goals: np.ndarray) -> np.ndarray:
    if buffer.env is None:
        raise rc.InvalidInputError("the buffer has no env to compute rewards: call set_env after unpickling it")
    space = buffer.observation_space["desired_goal"]
    achieved = _spaces.as_trained(achieved, space)
    goals = _spaces.as_trained(goals, space)
    infos: list[dict[str, Any]] = [{} for _ in goals]
    return buffer.env.env_method("compute_reward", achieved, goals, infos, indices=[0])[0]
