"""Reading a buffer of Stable-Baselines3's own classes."""

from typing import Any

from stable_baselines3.common.preprocessing import get_obs_shape

import replay_core as rc
from replay_sb3._recorder import TransitionRecorder
from replay_sb3._spaces import take


def check_spaces(buffer: Any, observation_space: Any, action_space: Any) -> None:
    """Refuse a buffer whose steps are of another env."""
    if buffer.obs_shape != get_obs_shape(observation_space) or buffer.action_space.shape != action_space.shape:
        raise rc.SignatureError(
            f"the buffer was made for observations of {buffer.observation_space} and actions of "
            f"{buffer.action_space}, not for {observation_space} and {action_space}"
        )


def record_all(buffer: Any, recorder: TransitionRecorder) -> int:
    """Record the transitions that the buffer still holds, oldest first, and return their number."""
    size = buffer.buffer_size
    rows = [*range(buffer.pos, size if buffer.full else 0), *range(buffer.pos)]
    if buffer.optimize_memory_usage and buffer.full:
        del rows[0]  # the newest `next_obs` has overwritten its observation
    for row in rows:
        obs = take(buffer.observations, row)
        if buffer.optimize_memory_usage:
            next_obs = take(buffer.observations, (row + 1) % size)
        else:
            next_obs = take(buffer.next_observations, row)
        infos = [{"TimeLimit.truncated": each} for each in buffer.timeouts[row].tolist()]
        recorder.add(obs, next_obs, buffer.actions[row], buffer.rewards[row], buffer.dones[row], infos)
    return len(rows) * buffer.n_envs
