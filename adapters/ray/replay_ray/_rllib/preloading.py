"""Offline data for tables that are empty when the algorithm is built."""

from collections.abc import Mapping
from typing import Any

import replay_core as rc
from replay_ray._rllib import frames
from replay_ray._rllib.buffer import EpisodeBuffer
from replay_ray._rllib.samples import FIELDS
from replay_ray._rllib.table import ModuleTable


def preload(buffer: EpisodeBuffer, config: Any) -> None:
    tables = buffer._tables
    sources = config.replay_core.preload
    if not config.is_multi_agent:
        sources = dict.fromkeys(tables, sources)
    elif not isinstance(sources, Mapping) or not sources.keys() <= tables.keys():
        raise rc.InvalidInputError(
            f"with several agents, preload must be a dict of datasets by module id, among {list(tables)}"
        )
    for module_id, source in sources.items():
        if not tables[module_id].info().size:
            with rc.open_dataset(source) as dataset:
                _load(buffer.client, tables[module_id], dataset, config)


def _holds_items(dataset: Any) -> bool:
    """Whether it is the export of a table of transitions or of steps."""
    names = set(dataset.fields) if isinstance(dataset.fields, dict) else set()
    return names == set(FIELDS) or (dataset.format == "export" and names >= {*FIELDS, "stream", "position"})


def _load(client: rc.Client, table: ModuleTable, dataset: Any, config: Any) -> None:
    timeout = config.replay_core.timeout
    if _holds_items(dataset):
        rc.load(client, table.name, dataset, timeout=timeout)  # a table's own items, with their connectors applied
        return
    if config._env_to_module_connector is not None:
        raise rc.InvalidInputError(
            "preload= does not go through the config's env_to_module_connector, so the table would mix raw and "
            "processed observations. Process the data as the connector does, and add it with "
            "rc.load(algo.local_replay_buffer.client, table, data, item=rc.Steps()); or do the processing in the env "
            "or the module"
        )
    stacks = table.plan_stacks(frames.shapes_in_space(table.spaces[0]))

    def to_table(steps: dict[str, Any]) -> dict[str, Any]:
        return {**steps, "obs": stacks.to_table(steps["obs"]), "next_obs": stacks.to_table(steps["next_obs"])}

    rc.load(client, table.name, dataset, item=table.item_kind(stacks), transform=to_table, timeout=timeout)
