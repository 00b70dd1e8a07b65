"""Offline data for tables that are empty when the algorithm is built."""

import warnings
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
    shapes = frames.shapes_in_space(table.spaces[0])
    if config._env_to_module_connector is not None:
        shapes = {}  # the space is that of the connector's output
        warnings.warn(
            "preload= does not go through the config's env_to_module_connector. If that changes observations, as "
            "MeanStdFilter does, the table will mix raw and processed ones: process the data first, or do the "
            "processing in the env or the module",
            rc.ReplayWarning,
            stacklevel=1,
        )
    stacks = table.plan_stacks(shapes)

    def to_table(steps: dict[str, Any]) -> dict[str, Any]:
        return {**steps, "obs": stacks.to_table(steps["obs"]), "next_obs": stacks.to_table(steps["next_obs"])}

    rc.load(client, table.name, dataset, item=table.item_kind(stacks), transform=to_table, timeout=timeout)
