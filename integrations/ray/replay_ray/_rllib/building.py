"""The tables and the buffer that follow from a config."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from ray.rllib.core import DEFAULT_MODULE_ID

import replay_core as rc
from replay_ray._rllib.buffer import EpisodeBuffer, table_of
from replay_ray._rllib.support import PRIORITIZED, buffer_type
from replay_ray._rllib.table import Spaces


def _is_trained(config: Any, module_id: str) -> bool:
    """Whether a module may be trained. A function decides anew for each batch, so then any may."""
    chosen = config.policies_to_train
    return chosen is None or callable(chosen) or module_id in chosen


def spaces_of(modules: Any) -> dict[str, Spaces]:
    """The spaces of each module of a `MultiRLModule`."""
    return {key: (modules[key].observation_space, modules[key].action_space) for key in sorted(modules.keys())}


def embedded_tables(config: Any, module_ids: Iterable[str]) -> list[rc.Table]:
    """A table for each module that is trained, with the size and sampler of `replay_buffer_config`."""
    options = config.replay_buffer_config
    sampler = rc.Prioritized(options.get("alpha", 1.0)) if buffer_type(config) in PRIORITIZED else rc.Uniform()
    names = [config.replay_core.table]
    if config.is_multi_agent:
        names = [table_of(config.replay_core.table, key) for key in module_ids if _is_trained(config, key)]
    return [rc.Table(name, int(options.get("capacity", 10_000)), sampler=sampler, seed=config.seed) for name in names]


def make_buffer(config: Any, spaces: Mapping[str, Spaces]) -> EpisodeBuffer:
    """The buffer that a config asks for, with a client of its own. `spaces` has an entry for each module."""
    settings = config.replay_core
    options: dict[str, Any] = {name: getattr(config, name) for name in ("n_step", "gamma", "normalize_actions", "seed")}
    if config.is_multi_agent:
        options["modules"] = {key: pair if _is_trained(config, key) else None for key, pair in spaces.items()}
    else:
        options["observation_space"], options["action_space"] = spaces[DEFAULT_MODULE_ID]
    client = copy.copy(settings.client) or rc.local(embedded_tables(config, spaces))
    try:
        buffer = EpisodeBuffer(
            client, settings.table, timeout=settings.timeout, frame_stack=settings.frame_stack, **options
        )
        if buffer_type(config) not in PRIORITIZED:  # RLlib sends priorities all the same, which a table would warn of
            for table in buffer._tables.values():
                info = table.info()
                table.takes_priorities = info.sampler.uses_priorities or info.remover.uses_priorities
    except BaseException:
        client.close()
        raise
    return buffer
