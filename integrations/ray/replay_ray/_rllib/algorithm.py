"""What is added to DQN or SAC so that it uses the buffer."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ray.rllib.algorithms import Algorithm
from ray.rllib.algorithms.dqn import DQN
from ray.rllib.algorithms.sac import SAC
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils import force_list

import replay_core as rc
from replay_ray._rllib.buffer import EpisodeBuffer
from replay_ray._rllib.building import Spaces, check_supported, embedded_tables, make_buffer, spaces_of
from replay_ray._rllib.connectors import takes_columns
from replay_ray._rllib.preloading import preload
from replay_ray._rllib.samples import Sample
from replay_ray._rllib.saving import AlgorithmFolder, restore_tables, save_tables


@dataclass(frozen=True, eq=False)
class Settings:
    """The arguments of `use_replay`. They travel in the config, as its attribute `replay_core`."""

    client: rc.Client | None  # never used itself: each algorithm connects a copy
    table: str
    preload: Any = field(repr=False)
    save_items: bool
    timeout: float | None
    frame_stack: int | None = None  # the oldest pickles lack it

    def __deepcopy__(self, memo: Any) -> "Settings":
        return self  # RLlib copies configs freely, and `preload` may be large


def add_callbacks(config: Any) -> None:
    """Put `attach_on_init` before the user's callbacks."""
    others = [each for each in force_list(config.callbacks_on_algorithm_init) if each is not attach_on_init]
    config.callbacks(on_algorithm_init=[attach_on_init, *others])


class WithReplay(Algorithm):
    """The mixin that trains from the buffer. It goes before DQN or SAC among a class's bases."""

    config: Any
    local_replay_buffer: Any

    def setup(self, config: Any) -> None:
        if getattr(config, "replay_core", None) is None:
            raise rc.InvalidInputError(f"{type(self).__name__} needs a config that went through use_replay")
        check_supported(config)  # it may have changed since
        super().setup(config)

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> None:
        """The buffer needs the spaces, which come later in `setup`."""

    def _set_up_metrics(self) -> None:
        """The last part of `setup` before `on_algorithm_init`, where users fill the buffer."""
        super()._set_up_metrics()
        self.attach_replay()

    def attach_replay(self) -> None:
        """Make the buffer, and let the learner take its samples."""
        stock = self.local_replay_buffer
        if isinstance(stock, EpisodeBuffer):
            return
        try:
            self.local_replay_buffer = self._make_buffer()
        except BaseException:
            self.cleanup()
            raise
        if stock is not None:  # a callback class runs before `attach_on_init`, and may have filled it
            self.local_replay_buffer.add(list(stock.episodes))
        self._takes_columns = self._ask_learner(takes_columns)
        update = self.learner_group.update

        def update_from_sample(*, episodes: Any = None, **options: Any) -> Any:
            if not isinstance(episodes, Sample):
                return update(episodes=episodes, **options)
            if self._takes_columns and not episodes.was_read:
                return update(batch=episodes.train_batch(), **options)
            return update(episodes=list(episodes), **options)

        self.learner_group.update = update_from_sample

    def _ask_learner(self, question: Callable[[Any], Any]) -> Any:
        (result,) = self.learner_group.foreach_learner(question)
        return result.get()

    def step(self) -> Any:
        self._takes_columns = self._ask_learner(takes_columns)  # its pipeline may be changed at any time
        return super().step()

    def _make_buffer(self) -> EpisodeBuffer:
        config = self.config
        check_supported(config)
        spaces, is_recurrent = self._ask_learner(_describe_modules)
        if is_recurrent:
            raise rc.InvalidInputError("use_replay does not support recurrent modules")
        if not config.is_multi_agent:
            spaces = {DEFAULT_MODULE_ID: self.spaces[DEFAULT_MODULE_ID]}
        client = copy.copy(config.replay_core.client) or rc.local(embedded_tables(config, spaces))
        try:
            buffer = make_buffer(client, config, spaces)
            if config.replay_core.preload is not None:
                preload(buffer, self)
        except BaseException:
            client.close()
            raise
        return buffer

    def save_to_path(self, path: Any = None, *, filesystem: Any = None, **options: Any) -> str:
        saved: str = super().save_to_path(path, filesystem=filesystem, **options)
        settings = self.config.replay_core
        if settings.save_items:
            save_tables(self.local_replay_buffer, AlgorithmFolder(path or saved, filesystem), settings.timeout)
        return saved

    def restore_from_path(self, path: Any, *args: Any, **options: Any) -> None:
        super().restore_from_path(path, *args, **options)
        if options.get("component") is not None:
            return
        buffer = self.local_replay_buffer
        settings = self.config.replay_core
        embedded = None
        if settings.client is None:
            embedded = embedded_tables(self.config, buffer._tables)
        restore_tables(buffer, AlgorithmFolder(path, options.get("filesystem")), embedded, settings)

    def cleanup(self) -> None:
        if isinstance(self.local_replay_buffer, EpisodeBuffer):
            # As after an error: all steps are stored, and the ends of open episodes are not worth a wait for a server.
            self.local_replay_buffer.client.__exit__(rc.ClosedError, None, None)
        super().cleanup()


def _describe_modules(learner: Any) -> tuple[dict[str, Spaces], bool]:
    """The spaces of a learner's modules, and whether any is recurrent."""
    return spaces_of(learner.module), bool(learner.module.is_stateful())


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
