"""Offline data for tables that are empty when the algorithm is built."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import tree
from gymnasium.spaces import Box
from ray.rllib.core import COMPONENT_ENV_TO_MODULE_CONNECTOR
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

import replay_core as rc
from replay_ray._rllib import frames
from replay_ray._rllib.connectors import StepColumns, only_gathers, through_connector
from replay_ray._rllib.table import FIELDS, ModuleTable

_CHECKED_ITEMS = 1000  # of an export, against the bounds of a connector
_OBSERVED = ("obs", "next_obs")


def preload_tables(algorithm: Any) -> None:
    tables = algorithm.local_replay_buffer._tables
    sources = algorithm.config.replay_core.preload
    if sources is None:
        return
    if not algorithm.config.is_multi_agent:
        sources = dict.fromkeys(tables, sources)
    elif not isinstance(sources, Mapping) or not sources.keys() <= tables.keys():
        raise rc.InvalidInputError(
            f"with several agents, preload must be a dict of datasets by module id, among {list(tables)}"
        )
    for module_id, source in sources.items():
        if not tables[module_id].info().size:
            with rc.open_dataset(source) as dataset:
                _load(tables[module_id], dataset, algorithm)


def _load(table: ModuleTable, dataset: rc.Dataset, algorithm: Any) -> None:
    """Store a dataset as a runner would have stored its steps. Finished items go in as they are."""
    runner = algorithm.env_runner
    pipeline = algorithm.env_to_module_connector if runner is None else runner._env_to_module
    has_connector = not only_gathers(pipeline)
    names = set(dataset.fields) if isinstance(dataset.fields, dict) else set()
    is_export_of_steps = dataset.format == "export" and names >= {*FIELDS, "stream", "position"}
    if names == FIELDS or is_export_of_steps:  # finished items
        if has_connector:
            _check_processed(table, dataset, pipeline)
        rc.load(table.client, table.name, dataset, timeout=table.timeout)
        return

    is_recording = dataset.layout.startswith("RLlib")  # it has what the module chose, and not what the env was given
    is_scaled = is_recording or algorithm.config.actions_in_input_normalized
    observation_space = pipeline.input_observation_space if has_connector else table.spaces[0]
    shapes = frames.shapes_in_space(observation_space)

    def as_from_env(steps: StepColumns) -> StepColumns:
        observed = {name: _with_floats_of(observation_space, steps[name]) for name in _OBSERVED}
        action = _with_floats_of(table.spaces[1], steps["action"])
        return {**steps, **observed, "action": table.in_env_units(action) if is_scaled else action}

    if not has_connector:
        _store(table, dataset, shapes, as_from_env)
        return
    if is_recording:
        raise _refusal("an RLlib recording does not say which connectors its observations have been through")
    if algorithm.config.is_multi_agent:
        raise _refusal("it works on the steps of all agents together, and a module's dataset names none")
    if runner is None:
        raise _refusal("create_local_env_runner=False leaves the algorithm no runner to run it")
    with rc.local([rc.Table(table.name, table.info().max_size)]) as raw:  # a table finds the episodes, in any layout
        if not rc.load(raw, table.name, dataset, item=rc.Steps(), transform=as_from_env):
            return
        found = frames.shapes_of(raw.info(table.name).signature["obs"])
        if found != shapes:
            raise _refusal(f"the data's observations have the shapes {found}, and the env's have {shapes}")
        episodes = through_connector(runner, raw, table)
        try:
            first = next(episodes)
        except Exception as error:
            raise _refusal(f"the connector fails on recorded steps, which have no infos: {error!r}") from error
        _store(table, itertools.chain([first], episodes), frames.shapes_in_batch(first["obs"]))
    state = runner.get_state(components=COMPONENT_ENV_TO_MODULE_CONNECTOR)  # all runners start from its statistics
    algorithm.env_runner_group.foreach_env_runner(lambda each: each.set_state(state), local_env_runner=False)


def _store(
    table: ModuleTable, source: Any, shapes: frames.Shapes, convert: Callable[[StepColumns], StepColumns] = dict
) -> None:
    """Load steps whose observations have these `shapes` once `convert` has had them."""
    stored = table.stored_shapes(shapes)

    def to_table(given: StepColumns) -> StepColumns:
        steps = convert(given)
        return steps | {name: frames.with_shapes(steps[name], stored) for name in _OBSERVED}

    item = table.item_kind(stored, table.spans[0])
    rc.load(table.client, table.name, source, item=item, transform=to_table, timeout=table.timeout)


def _boxes_in(space: Any) -> dict[tuple[Any, ...], Box]:
    leaves = tree.flatten_with_path(get_base_struct_from_space(space))
    return {path: leaf for path, leaf in leaves if isinstance(leaf, Box)}


def _with_floats_of(space: Any, nest: Any) -> Any:
    """The nest in the space's float dtypes.

    A table keeps its first dtypes, so a file's float16 or integers would spoil the env's later steps.
    """
    dtypes = {path: box.dtype for path, box in _boxes_in(space).items() if box.dtype.kind == "f"}
    return tree.map_structure_with_path(lambda path, leaf: leaf.astype(dtypes.get(path, leaf.dtype), copy=False), nest)


def _check_processed(table: ModuleTable, dataset: rc.Dataset, pipeline: Any) -> None:
    """Refuse finished items, which cannot go through a connector, unless they may have been through it already.

    Only an export may have. It does not say so, but raw observations may lie outside bounds that the connector has set.
    """
    if dataset.format != "export":
        raise _refusal("the data holds finished transitions, and not the steps of episodes")
    with rc.local([rc.Table(table.name, _CHECKED_ITEMS)]) as newest:
        rc.load(newest, table.name, dataset, evict=True, progress=False)
        leaves = dict(tree.flatten_with_path(newest.get(table.name, newest.keys(table.name)).data["obs"]))
    of_env = list(_boxes_in(pipeline.input_observation_space).values())
    for path, box in _boxes_in(table.spaces[0]).items():
        if path in leaves and box not in of_env:
            low, high = box.low.min(), box.high.max()
            if (leaves[path] < low).any() or (leaves[path] > high).any():
                raise _refusal(f"the export's observations exceed its range of {low} to {high}, so they are raw")


def _refusal(cause: str) -> rc.InvalidInputError:
    return rc.InvalidInputError(
        f"preload= cannot go through the config's env_to_module_connector: {cause}. Process the data as the connector "
        "does, and add it with rc.load(algo.local_replay_buffer.client, table, data, item=rc.Steps()); or do the "
        "processing in the env or the module"
    )
