"""RLlib's connector pipelines: whether they hold pieces of the user's, and running one on recorded steps."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from ray.rllib.connectors import learner as pieces
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

import replay_core as rc
from replay_ray._rllib.chunks import columns_of, take
from replay_ray._rllib.table import ModuleTable

StepColumns = dict[str, Any]  # consecutive steps, as `rc.load` gives them to a transform

# RLlib's own pieces, which only gather what episodes hold into a batch.
_GATHERING = {
    pieces.AddObservationsFromEpisodesToBatch,
    pieces.AddNextObservationsFromEpisodesToTrainBatch,
    pieces.AddColumnsFromEpisodesToTrainBatch,
    pieces.AddTimeDimToBatchAndZeroPad,
    pieces.AddStatesFromEpisodesToBatch,
    pieces.AgentToModuleMapping,
    pieces.BatchIndividualItems,
    pieces.NumpyToTensor,
}


def only_gathers(pipeline: Any) -> bool:
    """Whether a pipeline is RLlib's own throughout. Its config cannot tell, since a subclass may build any."""
    return type(pipeline).__module__.startswith("ray.rllib.") and {*map(type, pipeline.connectors)} <= _GATHERING


def takes_columns(learner: Any) -> bool:
    """Whether a learner does nothing with episodes but stack them."""
    is_stock = learner.config.learner_class.__module__.startswith("ray.rllib.algorithms.")
    return is_stock and only_gathers(learner._learner_connector)


def through_connector(runner: Any, raw: rc.Client, table: ModuleTable) -> Iterator[StepColumns]:
    """Each episode of `raw`, as a runner would store it in `table` if its env had given it.

    The runner's own pipeline is used, so a piece that keeps statistics counts these steps.
    """
    pipeline = runner._env_to_module
    episode = None

    def connect() -> None:
        pipeline(episodes=[episode], batch={}, rl_module=runner.module, explore=runner.config.explore, shared_data={})

    for info, steps in raw.scan(table.name):
        steps["action"] = table.in_module_units(steps["action"])
        for row in range(len(info.key)):
            step = take(steps, row)
            if episode is None or episode.is_done:
                episode = SingleAgentEpisode(
                    observation_space=pipeline.input_observation_space, action_space=pipeline.input_action_space
                )
                episode.add_env_reset(step["obs"])
                connect()
            ends = {"terminated": bool(step["terminated"]), "truncated": bool(step["truncated"])}
            episode.add_env_step(step["next_obs"], step["action"], step["reward"], **ends)
            connect()
            if episode.is_done:
                obs, action, reward, terminated, truncated = columns_of(episode)
                observed = {"obs": take(obs, np.s_[:-1]), "next_obs": take(obs, np.s_[1:])}
                acted = {"action": table.in_env_units(action), "reward": reward}
                yield {**observed, **acted, "terminated": terminated, "truncated": truncated}
