"""Keeps RLlib's multi-agent runner from dropping the last move of a turn-based game.

An env need not give a last observation to an agent whose game is over. RLlib then closes the agent's move with the
observation before it. But it forgets that observation when it cuts an episode into chunks, and so drops the move.

Importing this module mends `MultiAgentEpisode.cut`. A remote runner imports it as it unpickles the config.
"""

import functools
from typing import Any

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

LAST_ADDED = ("_last_added_observation", "_last_added_infos")  # as the env gave them, before any connector
_stock_cut = MultiAgentEpisode.cut


@functools.wraps(_stock_cut)
def _cut(self: MultiAgentEpisode, *arguments: Any, **options: Any) -> MultiAgentEpisode:
    successor = _stock_cut(self, *arguments, **options)
    for agent_id, own in successor.agent_episodes.items():
        for name in LAST_ADDED:
            setattr(own, name, getattr(self.agent_episodes[agent_id], name))
    return successor


if all(hasattr(SingleAgentEpisode, name) for name in LAST_ADDED):  # or else `use_replay` refuses this release of RLlib
    MultiAgentEpisode.cut = _cut  # type: ignore[method-assign]
