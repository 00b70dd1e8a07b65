"""A batch in the two forms that an RLlib learner takes."""

from collections.abc import Sequence
from typing import Any

from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from replay_ray._rllib.chunks import take
from replay_ray._rllib.table import Spaces


class SampledEpisodes(Sequence[SingleAgentEpisode]):
    """A batch as each module's columns. Read as a sequence, it is the one-step episodes that RLlib's buffers return.

    Args:
        agents: The agent id for each module's rows, or None in single-agent training.
    """

    def __init__(
        self, columns: dict[str, dict[str, Any]], spaces: dict[str, Spaces], agents: dict[str, Any] | None
    ) -> None:
        self._columns = columns
        self._spaces = spaces
        self._agents = agents
        self._rows = len(next(iter(columns.values()))["weights"])  # of each module
        self._episodes: list[SingleAgentEpisode] | None = None

    @property
    def was_read(self) -> bool:
        """Whether someone has had its episodes, and so may have changed them."""
        return self._episodes is not None

    def __len__(self) -> int:
        return self._rows * len(self._columns)

    def __getitem__(self, index: Any) -> Any:
        if self._episodes is None:
            self._episodes = [self._episode(module_id, row) for module_id in self._columns for row in range(self._rows)]
        return self._episodes[index]

    def _episode(self, module_id: str, row: int) -> SingleAgentEpisode:
        columns = self._columns[module_id]
        observation_space, action_space = self._spaces[module_id]
        name = f"{module_id}-row-{row}"  # connectors group rows by this, so one item drawn twice must have two names
        owner = {}
        if self._agents is not None:
            owner = {"module_id": module_id, "agent_id": self._agents[module_id], "multi_agent_episode_id": name}
        return SingleAgentEpisode(
            name,
            observations=[take(columns["obs"], row), take(columns["new_obs"], row)],
            observation_space=observation_space,
            actions=[take(columns["actions"], row)],
            action_space=action_space,
            rewards=[columns["rewards"][row]],
            terminated=bool(columns["terminateds"][row]),
            truncated=bool(columns["truncateds"][row]),
            extra_model_outputs={"weights": [columns["weights"][row]], "n_step": [columns["n_step"][row]]},
            len_lookback_buffer=0,
            **owner,
        )

    def train_batch(self) -> MultiAgentBatch:
        """What RLlib's default learner connectors would make of the episodes."""
        batches = {module_id: SampleBatch(columns) for module_id, columns in self._columns.items()}
        return MultiAgentBatch(batches, env_steps=len(self))
