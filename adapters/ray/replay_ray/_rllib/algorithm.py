"""What is added to DQN or SAC so that it uses the buffer."""

import copy
import os
import warnings
from dataclasses import dataclass, field
from typing import Any

import pyarrow.fs
from ray.rllib.algorithms import Algorithm
from ray.rllib.algorithms.dqn import DQN, DQNConfig
from ray.rllib.algorithms.sac import SAC, SACConfig
from ray.rllib.core import DEFAULT_MODULE_ID

import replay_core as rc
from replay_ray._rllib.buffer import EpisodeBuffer
from replay_ray._rllib.samples import FIELDS, Sample
from replay_ray._rllib.saving import restore_items, save_items

ITEMS_FILE = "replay_items.zip"
_PRIORITIZED, _UNIFORM = "PrioritizedEpisodeReplayBuffer", "EpisodeReplayBuffer"


@dataclass(frozen=True, eq=False)
class Settings:
    """The arguments of `use_replay`. They travel in the config, as its attribute `replay_core`."""

    client: rc.Client | None  # never used itself: each algorithm connects a copy
    table: str
    preload: Any = field(repr=False)
    save_items: bool
    timeout: float | None

    def __deepcopy__(self, memo: Any) -> "Settings":
        return self  # RLlib copies configs freely, and `preload` may be large


def check_supported(config: Any) -> None:
    if not isinstance(config, (DQNConfig, SACConfig)):
        raise rc.InvalidInputError(f"use_replay takes a DQNConfig or a SACConfig, got {type(config).__name__}")
    kind = _buffer_kind(config)
    refused = {
        "the old API stack": not (config.enable_rl_module_and_learner and config.enable_env_runner_and_connector_v2),
        "multi-agent training": config.is_multi_agent or kind.startswith("MultiAgent"),
        "recurrent modules": config.model_config.get("use_lstm"),
        f"several learners (num_learners={config.num_learners})": config.num_learners > 1,
        "RLlib's offline input; pass the data as preload=": config.is_offline,
        f"a replay buffer of type {kind}; use {_PRIORITIZED} or {_UNIFORM}": kind not in (_PRIORITIZED, _UNIFORM),
    }
    for what, found in refused.items():
        if found:
            raise rc.InvalidInputError(f"use_replay does not support {what}")


def _buffer_kind(config: Any) -> str:
    kind = config.replay_buffer_config.get("type", _PRIORITIZED)
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def _embedded_table(config: Any, name: str) -> rc.Table:
    options = config.replay_buffer_config
    sampler = rc.Prioritized(options.get("alpha", 1.0)) if _buffer_kind(config) == _PRIORITIZED else rc.Uniform()
    return rc.Table(name, int(options.get("capacity", 10_000)), sampler=sampler, seed=config.seed)


def _preload(client: rc.Client, config: Any) -> None:
    settings, n_step = config.replay_core, config.n_step if isinstance(config.n_step, int) else config.n_step[0]
    with rc.open_dataset(settings.preload) as dataset:
        holds_items = isinstance(dataset.fields, dict) and dataset.fields.keys() == set(FIELDS)
        item = None if holds_items else rc.Transitions(n_step, config.gamma)
        rc.load(client, settings.table, dataset, item=item, timeout=settings.timeout)


def _has_default_connectors(config: Any) -> bool:
    """Whether the learner does nothing with episodes but stack them."""
    own_learner = not config.learner_class.__module__.startswith("ray.rllib.algorithms.")
    return config._learner_connector is None and config.add_default_connectors_to_learner_pipeline and not own_learner


class WithReplay(Algorithm):
    """Goes before DQN or SAC among a class's bases."""

    local_replay_buffer: Any

    def setup(self, config: Any) -> None:
        if getattr(config, "replay_core", None) is None:
            raise rc.InvalidInputError(f"{type(self).__name__} needs a config that went through use_replay")
        check_supported(config)  # it may have changed since
        super().setup(config)
        self.attach_replay()  # `attach_on_init` has done so, unless the user's callbacks replaced it

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> None:
        """The buffer needs the spaces, which come later in `setup`."""

    def attach_replay(self) -> None:
        if isinstance(self.local_replay_buffer, EpisodeBuffer):
            return
        try:
            self.local_replay_buffer = self._make_buffer()
        except BaseException:
            self.cleanup()
            raise
        update, as_columns = self.learner_group.update, _has_default_connectors(self.config)

        def update_from_sample(*, episodes: Any = None, **options: Any) -> Any:
            if not isinstance(episodes, Sample):
                return update(episodes=episodes, **options)
            if as_columns:
                return update(batch=episodes.train_batch(), **options)
            return update(episodes=list(episodes), **options)

        self.learner_group.update = update_from_sample

    def _make_buffer(self) -> EpisodeBuffer:
        config, settings = self.config, self.config.replay_core
        check_supported(config)
        if self._is_recurrent():
            raise rc.InvalidInputError("use_replay does not support recurrent modules")
        client = copy.copy(settings.client) or rc.local([_embedded_table(config, settings.table)])
        try:
            observation_space, action_space = self.spaces[DEFAULT_MODULE_ID]
            if settings.preload is not None and not client.info(settings.table, timeout=settings.timeout).size:
                _preload(client, config)
            return EpisodeBuffer(
                client, settings.table, n_step=config.n_step, gamma=config.gamma, seed=config.seed,
                observation_space=observation_space, action_space=action_space,
                normalize_actions=config.normalize_actions, timeout=settings.timeout,
            )  # fmt: skip
        except BaseException:
            client.close()
            raise

    def _is_recurrent(self) -> bool:
        (result,) = self.learner_group.foreach_learner(lambda learner: learner.module[DEFAULT_MODULE_ID].is_stateful())
        return bool(result.get())

    def save_to_path(self, path: Any = None, *, filesystem: Any = None, **options: Any) -> str:
        saved: str = super().save_to_path(path, filesystem=filesystem, **options)
        buffer, settings = self.local_replay_buffer, self.config.replay_core
        if settings.save_items:
            filesystem, name = _locate(saved if path is None else path, filesystem)
            with filesystem.open_output_stream(name, compression=None) as file:
                save_items(buffer.client, buffer.table, file, settings.timeout)
        return saved

    def restore_from_path(self, path: Any, *args: Any, **options: Any) -> None:
        super().restore_from_path(path, *args, **options)
        buffer, settings = self.local_replay_buffer, self.config.replay_core
        if options.get("component") is not None:
            return
        buffer.forget_open_episodes()
        if settings.client is not None and len(buffer):
            return  # a service has outlived the algorithm, and others may use it
        filesystem, name = _locate(path, options.get("filesystem"))
        if filesystem.get_file_info(name).is_file:
            with filesystem.open_input_file(name) as file:
                restore_items(buffer.client, buffer.table, file, name, settings.timeout)
        elif settings.save_items:
            warnings.warn(f"the checkpoint has no replay items: {name} is missing", rc.ReplayWarning, stacklevel=2)

    def cleanup(self) -> None:
        if isinstance(self.local_replay_buffer, EpisodeBuffer):
            self.local_replay_buffer.client.close()
        super().cleanup()


def _locate(folder: Any, filesystem: Any) -> tuple[Any, str]:
    folder = os.fspath(folder)
    if filesystem is None:
        filesystem, folder = pyarrow.fs.FileSystem.from_uri(folder)
    return filesystem, f"{folder.rstrip('/')}/{ITEMS_FILE}"


# Checkpoints name these classes and this module.
class ReplayDQN(WithReplay, DQN):
    pass


class ReplaySAC(WithReplay, SAC):
    pass


def with_replay(base: type) -> type:
    if issubclass(base, WithReplay):
        return base
    return {DQN: ReplayDQN, SAC: ReplaySAC}.get(base) or type(f"Replay{base.__name__}", (WithReplay, base), {})


def attach_on_init(*, algorithm: Any, **others: Any) -> None:
    """A callback. `Tuner("DQN", ...)` builds the stock class, which would silently train on the stock buffer."""
    algorithm.__class__ = with_replay(type(algorithm))
    algorithm.attach_replay()
