"""RLlib's chunks of episodes, as the steps of env writers."""

import collections
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import tree
from ray.rllib.utils.spaces.space_utils import batch as stack

import replay_core as rc
from replay_ray._rllib import frames
from replay_ray._rllib.table import ModuleTable

_ENVS_PER_WRITER = 64
_MOST_OPEN = 4096  # the episodes of a runner that died never end, so beyond this the stalest are cut off


def take(nest: Any, rows: Any) -> Any:
    """Index each array of a nest, as RLlib makes them of dict and tuple spaces."""
    if isinstance(nest, np.ndarray):
        return nest[rows]
    return tree.map_structure(lambda leaf: leaf[rows], nest)


def columns_of(chunk: Any) -> list[Any]:
    """The observations, actions and rewards of a `SingleAgentEpisode`, and its two end flags for each step."""
    columns = [chunk.get_observations(), chunk.get_actions(), chunk.get_rewards()]
    if not chunk.is_numpy:
        columns = [stack(column) for column in columns]
    ends = np.zeros((2, len(columns[-1])), bool)
    ends[:, -1] = chunk.is_terminated, chunk.is_truncated
    return [*columns, *ends]


class EnvSlot(NamedTuple):
    """One env of a writer. It is lent to one episode at a time."""

    writer: rc.EnvWriter
    number: int
    span: int  # of the writer's transitions
    has_priority: bool  # whether the writer sets one


class ChunkWriter:
    """Joins the chunks of any number of episodes. Where a chunk is missing, the steps before it end as truncated.

    So a call that fails or is interrupted may cut an episode in two, but never joins steps that were not neighbours.

    Attributes:
        open_episodes: For each running episode, its env and its steps so far. The stalest is first.
    """

    def __init__(self, table: ModuleTable) -> None:
        self.open_episodes: dict[Any, tuple[EnvSlot, int]] = {}
        self._table = table
        self._writers: list[rc.EnvWriter] = []
        # By span and `has_priority`. They are taken in turn, since envs spread over shards.
        self._free: dict[tuple[int, bool], collections.deque[EnvSlot]] = collections.defaultdict(collections.deque)
        self._shapes: frames.Shapes = {}  # in the table, from the first chunk on
        self._priority = np.ones(1)
        self._first_obs: Any = None  # of the latest episode to start

    def write(self, episode: Hashable, chunk: Any, priority: float | None) -> None:
        """Store a `SingleAgentEpisode` that has steps. Call `flush` before the next call with another priority."""
        obs, action, reward, terminated, truncated = columns_of(chunk)
        self._shapes = self._shapes or self._table.stored_shapes(frames.shapes_in_batch(obs))
        obs = frames.with_shapes(obs, self._shapes)
        has_priority = priority is not None
        if has_priority:
            self._priority[0] = priority
        if episode in self.open_episodes and self.open_episodes[episode][0].has_priority != has_priority:
            self.abandon(episode)
        env, steps_so_far = self.open_episodes.pop(episode, None) or (self._take_env(has_priority), None)
        try:
            if steps_so_far != chunk.t_started:
                self._first_obs = take(obs, slice(1))
                env.writer.reset(self._first_obs, env_ids=[env.number])
            env.writer.steps(
                take(self._table.in_env_units(action), np.s_[:, None]),
                take(obs, np.s_[1:, None]),
                reward[:, None],
                terminated[:, None],
                truncated[:, None],
                env_ids=[env.number],
            )
        except BaseException:
            self._free[env.span, env.has_priority].appendleft(env)
            raise
        if chunk.is_done:
            self._free[env.span, env.has_priority].append(env)
        else:
            self.open_episodes[episode] = (env, chunk.t_started + len(reward))

    def abandon(self, episode: Hashable) -> None:
        """End an open episode as truncated, since no further chunk will come."""
        env, _ = self.open_episodes.pop(episode)
        self._free[env.span, env.has_priority].appendleft(env)
        env.writer.reset(self._first_obs, env_ids=[env.number])  # any will do: no step starts from it

    def _take_env(self, has_priority: bool) -> EnvSlot:
        """A free env for a new episode. If there is none, another writer is opened."""
        if len(self.open_episodes) >= _MOST_OPEN:
            self.abandon(next(iter(self.open_episodes)))
        table = self._table
        span = table.spans[0]
        if len(table.spans) > 1 and not table.holds_steps():
            span = int(table.random.choice(table.spans))
        free = self._free[span, has_priority]
        if not free:
            priority = self._priority  # the writer must not refer to `self`, or a dropped buffer would never close it
            writer = table.client.env_writer(
                {table.name: table.item_kind(self._shapes, span)},
                num_envs=_ENVS_PER_WRITER,
                autoreset="disabled",
                priority=(lambda items: priority.repeat(len(items["reward"]))) if has_priority else None,
                timeout=table.timeout,
            )
            self._writers.append(writer)
            free.extend(EnvSlot(writer, number, span, has_priority) for number in range(_ENVS_PER_WRITER))
        return free.popleft()

    def flush(self) -> None:
        for writer in self._writers:
            writer.flush()

    def close(self) -> None:
        """End the open episodes as truncated. Afterwards, the table may be given other items.

        If it is cut short it can be called again, and `write` still works.
        """
        self.open_episodes = {}
        self._free.clear()
        while self._writers:
            self._writers[-1].close()
            self._writers.pop()
        self._shapes = {}
        self._table.forget_kind()
