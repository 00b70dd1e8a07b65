"""The configs that `use_replay` accepts, and the parts of RLlib that it needs though RLlib does not promise them."""

import inspect
from typing import Any

import ray
from ray.rllib.algorithms import Algorithm
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.dqn import DQN, DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

import replay_core as rc
from replay_ray._rllib.turns import LAST_ADDED

_TESTED = "2.60 and 2.61"
_OF_CONFIGS = ("callbacks_on_algorithm_init", "callbacks_on_sample_end")
_REPLACED = ("_create_local_replay_buffer_if_necessary", "_set_up_metrics")
_USED = {
    DQN: ("local_replay_buffer", "learner_group", "update_priorities_in_episode_replay_buffer"),
    Learner: ("_learner_connector",),
    MultiAgentEpisode: LAST_ADDED,
    SingleAgentEnvRunner: ("_env_to_module",),
}
PRIORITIZED = ("PrioritizedEpisodeReplayBuffer", "MultiAgentPrioritizedEpisodeReplayBuffer")
_BUFFERS = (*PRIORITIZED, "EpisodeReplayBuffer", "MultiAgentEpisodeReplayBuffer")


def buffer_type(config: Any) -> str:
    """The name of the class of RLlib's buffer that a config asks for."""
    kind = config.replay_buffer_config.get("type", PRIORITIZED[0])
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def check_supported(config: Any) -> None:
    if not isinstance(config, (DQNConfig, SACConfig)):
        raise rc.InvalidInputError(f"use_replay takes a DQNConfig or a SACConfig, got {type(config).__name__}")
    if isinstance(config, CQLConfig):
        raise rc.InvalidInputError(
            "use_replay does not support CQL, which reads its offline input through Ray Data and never draws from a "
            "replay buffer. To start SAC from offline data, pass it as preload="
        )
    _check_release(config)
    kind = buffer_type(config)
    refused = {
        "the old API stack": not (config.enable_rl_module_and_learner and config.enable_env_runner_and_connector_v2),
        "recurrent modules": config.model_config.get("use_lstm"),
        f"several learners (num_learners={config.num_learners})": config.num_learners > 1,
        "RLlib's offline input; pass the data as preload=": config.is_offline,
        f"a replay buffer of type {kind}; use one of {', '.join(_BUFFERS)}": kind not in _BUFFERS,
    }
    for what, found in refused.items():
        if found:
            raise rc.InvalidInputError(f"use_replay does not support {what}")


def _check_release(config: Any) -> None:
    """Refuse an RLlib that lacks a part. It might silently train on its own buffer, or never send a priority."""
    missing = [f"{type(config).__name__}.{name}" for name in _OF_CONFIGS if not hasattr(config, name)]
    missing += [f"Algorithm.{name}" for name in _REPLACED if not hasattr(Algorithm, name)]
    parameters = inspect.signature(LearnerGroup.update).parameters
    missing += [f"LearnerGroup.update({name}=)" for name in ("episodes", "batch") if name not in parameters]
    for owner, names in _USED.items():
        methods = [inspect.unwrap(each) for each in vars(owner).values() if inspect.isfunction(each)]
        used = {name for method in methods for name in method.__code__.co_names}
        missing += [f"{owner.__name__}'s use of {name}" for name in names if name not in used]
    if missing:
        raise rc.InvalidInputError(
            f"use_replay cannot work with Ray {ray.__version__}, which lacks {', '.join(missing)}. It is tested with "
            f"Ray {_TESTED}: install one of those, or a newer replay-core"
        )
