"""Tables behind the interface of RLlib's prioritized episode buffer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils import metrics as names
from ray.rllib.utils.replay_buffers.prioritized_episode_buffer import PrioritizedEpisodeReplayBuffer

import replay_core as rc
from replay_ray._rllib import turns  # noqa: F401 (it mends the runners of this process)
from replay_ray._rllib.chunks import ChunkWriter
from replay_ray._rllib.samples import SampledEpisodes
from replay_ray._rllib.table import ModuleTable, spans_of

_UNSUPPORTED_OPTIONS = ("include_infos", "include_extra_model_outputs", "modules_to_sample", "replay_mode")


def table_of(table: str, module_id: str) -> str:
    """The name of a module's table in multi-agent training."""
    return f"{table}/{module_id}"


class EpisodeBuffer(PrioritizedEpisodeReplayBuffer):  # RLlib sends priorities to no other class
    """The `local_replay_buffer` of an algorithm set up by `use_replay`. `client` and `table` say where its items are.

    Args:
        n_step: For a `sample` that names none. A pair is a range to draw each row's n from. A step can be drawn once
            the longest span from it on, or its episode's end, has arrived.
        gamma: For a `sample` that names none.
        normalize_actions: RLlib's actions are scaled to [-1, 1]; the table holds them in `action_space`'s units.
        timeout: For each call on a table.
        modules: For multi-agent episodes, the observation and action space of each module. Its steps go to the table
            `{table}/{module id}`. A module that is given None is not trained, and its steps are dropped.
        frame_stack: The frames in each image observation, if they are not to be guessed from its channels.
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
        modules: Mapping[str, tuple[Any, Any] | None] | None = None,
        frame_stack: int | None = None,
    ) -> None:
        super().__init__(capacity=1)  # its own storage stays empty
        self.client = client
        self.table = table
        self._timeout = timeout
        self._is_multi_agent = modules is not None
        if modules is None:
            modules = {DEFAULT_MODULE_ID: (observation_space, action_space)}
        self._module_ids = set(modules)
        spans = spans_of(n_step)
        random = np.random.default_rng(seed)
        self._tables: dict[str, ModuleTable] = {}
        for module_id, spaces in modules.items():
            if spaces is not None:
                name = table_of(table, module_id) if self._is_multi_agent else table
                self._tables[module_id] = ModuleTable(
                    client, name, spaces, spans, gamma, normalize_actions, frame_stack, random, timeout
                )
        self._writers = {module_id: ChunkWriter(each) for module_id, each in self._tables.items()}
        self.capacity = sum(each.info().max_size for each in self._tables.values())
        # A table does not know which agent took a step. So a module that several share goes by its own id.
        self._agent_of: dict[str, Any] = {}
        self._game_steps: dict[str, int] = {}  # of each running game that lacks no chunk
        self._added = 0
        self._added_reported = 0
        self._sampled_reported = 0

    def add(self, episodes: Any, weight: float | None = None) -> None:
        """Store chunks of episodes, at priority `weight` or else the largest live one.

        Raises:
            WaitTimeoutError: A limiter has held it for longer than the buffer's `timeout`.
            ReplayError: A runner in another process has dropped a game's last move. All that it gave is stored.
        """
        if not isinstance(episodes, (list, tuple)):
            episodes = [episodes]
        if weight is not None and not 0 <= weight < math.inf:
            raise rc.InvalidInputError(f"weight must be a finite number of at least 0, got {weight!r}")
        for episode in episodes:
            self._check_episode(episode)
        cut_short = []
        for episode in episodes:
            if self._is_multi_agent:
                cut_short += self._add_game(episode, weight)
            elif len(episode):
                self._writers[DEFAULT_MODULE_ID].write(episode.id_, episode, weight)
            self._added += episode.env_steps()
        for writer in self._writers.values():
            writer.flush()
        if cut_short:
            raise rc.ReplayError(
                f"a game has ended without the last move of agent {cut_short[0]!r}, which RLlib's env runner has "
                "dropped with its reward. Make the runner from a config that went through use_replay, or let the env "
                "give every agent a last observation"
            )

    def _check_episode(self, episode: Any) -> None:
        if not self._is_multi_agent:
            if not isinstance(episode, SingleAgentEpisode):
                raise rc.InvalidInputError(f"the buffer takes single-agent episodes, got a {type(episode).__name__}")
            return
        if not isinstance(episode, MultiAgentEpisode):
            raise rc.InvalidInputError(f"the buffer takes multi-agent episodes, got a {type(episode).__name__}")
        for agent_id in episode.agent_episodes:
            if (module_id := episode.module_for(agent_id)) not in self._module_ids:
                raise rc.InvalidInputError(
                    f"agent {agent_id!r} acts for the module {module_id!r}, which the buffer was not built with: "
                    "name every module in the config's policies"
                )

    def _add_game(self, game: MultiAgentEpisode, weight: float | None) -> list[Any]:
        """Store a chunk of a multi-agent episode. Returns the agents whose last move its runner has dropped."""
        has_all_chunks = self._game_steps.pop(game.id_, 0) == game.env_t_started
        for agent_id, own in game.agent_episodes.items():
            module_id = game.module_for(agent_id)
            if module_id in self._tables and len(own):
                if self._agent_of.setdefault(module_id, agent_id) != agent_id:
                    self._agent_of[module_id] = module_id
                self._writers[module_id].write((game.id_, agent_id), own, weight)
        if not game.is_done:
            if has_all_chunks:
                self._game_steps[game.id_] = game.env_t
            return []
        unfinished = []
        for writer in self._writers.values():
            for game_id, agent_id in list(writer.open_episodes):
                if game_id == game.id_:
                    writer.abandon((game_id, agent_id))
                    unfinished.append(agent_id)
        if not has_all_chunks or not game.is_terminated:
            return []
        return [agent_id for agent_id in unfinished if not game.agent_episodes.get(agent_id)]

    def sample(
        self,
        num_items: int | None = None,
        *,
        batch_size_B: int | None = None,
        batch_length_T: int | None = None,
        n_step: int | Sequence[int] | None = None,
        beta: float | None = 0.0,
        gamma: float | None = None,
        **others: Any,
    ) -> SampledEpisodes:
        """A sequence of one-step episodes, with `weights` and `n_step` among their extra model outputs.

        It has `num_items` for each module that has begun to act. It waits for a limiter, up to the buffer's `timeout`.

        Raises:
            InvalidInputError: For sequences, infos, model outputs, a choice of modules, or synchronized agents.
        """
        asked = [name for name in _UNSUPPORTED_OPTIONS if others.get(name) not in (None, False, "independent")]
        if asked:
            raise rc.InvalidInputError(f"the buffer cannot sample with {asked[0]}={others[asked[0]]!r}")
        if (batch_length_T or 1) > 1:
            raise rc.InvalidInputError(f"the buffer gives transitions, not sequences of {batch_length_T} steps")
        rows = num_items or batch_size_B or self.batch_size_B
        ready = self._ready_tables(rows)
        if not ready:
            self.flush()  # RLlib counts the waiting steps as stored, and adds no more until this call returns
            ready = self._ready_tables(rows) or self._tables
        columns = {key: table.sample(rows, n_step, gamma, beta or 0.0) for key, table in ready.items()}
        self.sampled_timesteps += rows
        agents = {key: self._agent_of.get(key, key) for key in ready} if self._is_multi_agent else None
        return SampledEpisodes(columns, {module_id: table.spaces for module_id, table in ready.items()}, agents)

    def _ready_tables(self, rows: int) -> dict[str, ModuleTable]:
        """The tables of the modules that have begun to act."""
        return {key: table for key, table in self._tables.items() if table.can_sample(rows)}

    def update_priorities(self, priorities: Any, module_id: Any = None) -> None:
        """Set the priorities of the last sample's rows."""
        self._table_for(module_id).update_priorities(priorities)

    def _table_for(self, module_id: Any) -> ModuleTable:
        if not self._is_multi_agent:
            return self._tables[DEFAULT_MODULE_ID]
        if module_id not in self._tables:
            raise rc.InvalidInputError(f"module_id must be one of {list(self._tables)}, got {module_id!r}")
        return self._tables[module_id]

    def flush(self) -> None:
        """End the open episodes as truncated, so that their last steps can be drawn now."""
        for writer in self._writers.values():
            writer.close()

    def forget_open_episodes(self) -> None:
        """Join no later chunk to the episodes that are open now."""
        self.flush()

    def get_num_timesteps(self, module_id: Any = None) -> int:
        """The steps that can be drawn now, for one module or for all. It asks the service."""
        tables = self._tables.values() if module_id is None else [self._table_for(module_id)]
        return sum(table.info().size for table in tables)

    def get_added_timesteps(self, module_id: Any = None) -> int:
        """The steps that were given to `add` so far, for all modules."""
        return self._added

    def __len__(self) -> int:
        return self.get_num_timesteps()

    def get_metrics(self) -> dict[str, Any]:
        """The counts since the last call. RLlib asks at every step, so none of them costs a call on the table."""
        added = self._added - self._added_reported
        sampled = self.sampled_timesteps - self._sampled_reported
        self._added_reported = self._added
        self._sampled_reported = self.sampled_timesteps
        self.metrics.log_value(names.NUM_ENV_STEPS_ADDED_LIFETIME, added, reduce="lifetime_sum")
        self.metrics.log_value(names.NUM_ENV_STEPS_SAMPLED_LIFETIME, sampled, reduce="lifetime_sum")
        return dict(self.metrics.reduce())

    def get_state(self) -> dict[str, Any]:
        """Raises `InvalidInputError`: the buffer is saved with its algorithm, by `algo.save`."""
        raise rc.InvalidInputError("the buffer is saved with its algorithm: use algo.save(path)")

    def set_state(self, state: dict[str, Any]) -> None:
        """Raises `InvalidInputError`: the buffer is restored with its algorithm, by `algo.restore`."""
        raise rc.InvalidInputError("the buffer is restored with its algorithm: use algo.restore(path)")
