"""The parts of RLlib that the adapter replaces or reads, though RLlib does not promise them."""

import inspect
from typing import Any

import ray
from ray.rllib.algorithms import Algorithm
from ray.rllib.algorithms.dqn import DQN
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

import replay_core as rc
from replay_ray._rllib.turns import LAST_ADDED

TESTED = "2.60 and 2.61"
_OF_CONFIGS = ("callbacks_on_algorithm_init", "callbacks_on_sample_end")
_REPLACED = ("_create_local_replay_buffer_if_necessary", "_set_up_metrics")
_USED = {
    DQN: ("local_replay_buffer", "learner_group", "update_priorities_in_episode_replay_buffer"),
    Learner: ("_learner_connector",),
    MultiAgentEpisode: LAST_ADDED,
    SingleAgentEnvRunner: ("_env_to_module",),
}


def check_internals(config: Any) -> None:
    """Refuse a release of RLlib that lacks one of these parts.

    Without this, a new RLlib might train on its own buffer, or never send a priority, and say nothing.
    """
    missing = [f"{type(config).__name__}.{name}" for name in _OF_CONFIGS if not hasattr(config, name)]
    missing += [f"Algorithm.{name}" for name in _REPLACED if not hasattr(Algorithm, name)]
    parameters = inspect.signature(LearnerGroup.update).parameters
    missing += [f"LearnerGroup.update({name}=)" for name in ("episodes", "batch") if name not in parameters]
    for owner, names in _USED.items():
        used = _names_used_by(owner)
        missing += [f"{owner.__name__}'s use of {name}" for name in names if name not in used]
    if missing:
        raise rc.InvalidInputError(
            f"use_replay cannot work with Ray {ray.__version__}, which lacks {', '.join(missing)}. It is tested with "
            f"Ray {TESTED}: install one of those, or a newer replay-core"
        )


def _names_used_by(cls: type) -> set[str]:
    methods = [inspect.unwrap(each) for each in vars(cls).values() if inspect.isfunction(each)]
    return {name for method in methods for name in method.__code__.co_names}
