"""`use_replay`, and what it adds to DQN or SAC. Checkpoints name this module, its classes and `attach_on_init`."""

import copy
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ray.rllib.algorithms import Algorithm
from ray.rllib.algorithms.dqn import DQN
from ray.rllib.algorithms.sac import SAC
from ray.rllib.utils import force_list

import replay_core as rc
from replay_ray._rllib.buffer import EpisodeBuffer
from replay_ray._rllib.building import make_buffer, spaces_of
from replay_ray._rllib.connectors import takes_columns
from replay_ray._rllib.preloading import preload_tables
from replay_ray._rllib.runners import write_from_runner
from replay_ray._rllib.samples import SampledEpisodes
from replay_ray._rllib.saving import restore_tables, save_tables
from replay_ray._rllib.support import check_supported
from replay_ray._service import Service

Config = TypeVar("Config")


@dataclass(frozen=True, eq=False)
class ReplaySettings:
    """The arguments of `use_replay`. They travel in the config, as its attribute `replay_core`."""

    client: rc.Client | None  # never used itself: each buffer connects a copy
    table: str
    preload: Any = field(repr=False)
    save_items: bool
    timeout: float | None
    frame_stack: int | None = None  # the oldest pickles lack it

    def __deepcopy__(self, memo: Any) -> "ReplaySettings":
        return self  # RLlib copies configs freely, and `preload` may be large


Settings = ReplaySettings  # as released checkpoints name it


def use_replay(
    config: Config,
    address: Any = None,
    *,
    table: str = "replay",
    preload: Any = None,
    save_items: bool = True,
    timeout: float | None = 300.0,
    from_runners: bool = False,
    frame_stack: int | None = None,
) -> Config:
    """Make a `DQNConfig` or `SACConfig` keep its experience in replay-core. Changes the config, and returns it.

    Args:
        address: What `rc.connect` takes, a remote client (for a token or TLS), or a `Service`. By default the table
            is embedded in the algorithm, with the `capacity` and `alpha` of `replay_buffer_config`.
        table: With several agents, each module has the table `{table}/{module id}`.
        preload: Offline data, as `rc.load` takes it, for a table that is empty when the algorithm is built. With
            several agents, a dict of them by module id.
        save_items: Whether the algorithm's checkpoints hold the table's items.
        timeout: For each call on the table.
        from_runners: Remote env runners write straight to the service, and send the algorithm no episodes.
        frame_stack: The frames in each image observation, if they are not to be guessed from its channels.

    Raises:
        InvalidInputError: The config has a recurrent module, several learners, an offline `input_`, another buffer type
            or the old API stack.
    """
    check_supported(config)
    if from_runners and address is None:
        raise rc.InvalidInputError("from_runners=True needs an address: env runners cannot reach an embedded table")
    rc.Steps(frame_stack=frame_stack)  # refuses a bad value
    if isinstance(preload, (str, os.PathLike)) and os.path.exists(preload):
        preload = os.path.abspath(preload)  # Tune runs each trial in a folder of its own
    if isinstance(address, Service):
        address = address.connect()
    client = copy.copy(address) if address is None or isinstance(address, rc.Client) else rc.connect(address)
    changed: Any = config
    changed.replay_core = ReplaySettings(client, table, preload, save_items, timeout, frame_stack)
    changed.algo_class = with_replay(changed.algo_class)
    on_init = [each for each in force_list(changed.callbacks_on_algorithm_init) if each is not attach_on_init]
    on_sample_end = [each for each in force_list(changed.callbacks_on_sample_end) if each is not write_from_runner]
    if from_runners:
        on_sample_end.append(write_from_runner)  # last, so that the others still see the episodes
    changed.callbacks(on_algorithm_init=[attach_on_init, *on_init], on_sample_end=on_sample_end or None)
    return config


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
        """Make and fill the buffer, and let the learner take its samples."""
        stock = self.local_replay_buffer
        if isinstance(stock, EpisodeBuffer):
            return
        try:
            check_supported(self.config)
            if self._ask_learner(lambda learner: learner.module.is_stateful()):
                raise rc.InvalidInputError("use_replay does not support recurrent modules")
            spaces = self.spaces
            if self.config.is_multi_agent:
                spaces = self._ask_learner(lambda learner: spaces_of(learner.module))
            self.local_replay_buffer = make_buffer(self.config, spaces)
            preload_tables(self)
        except BaseException:
            self.cleanup()
            raise
        if stock is not None:  # a callback class runs before `attach_on_init`, and may have filled it
            self.local_replay_buffer.add(list(stock.episodes))
        self._takes_columns = self._ask_learner(takes_columns)
        self.learner_group.update = functools.partial(self._update_learner, self.learner_group.update)

    def _update_learner(self, update: Callable[..., Any], *, episodes: Any = None, **options: Any) -> Any:
        """The learner group's `update`, which gets a sample as columns if nothing needs its episodes."""
        if not isinstance(episodes, SampledEpisodes):
            return update(episodes=episodes, **options)
        if self._takes_columns and not episodes.was_read:
            return update(batch=episodes.train_batch(), **options)
        return update(episodes=list(episodes), **options)

    def _ask_learner(self, question: Callable[[Any], Any]) -> Any:
        (result,) = self.learner_group.foreach_learner(question)
        return result.get()

    def step(self) -> Any:
        self._takes_columns = self._ask_learner(takes_columns)  # its pipeline may be changed at any time
        return super().step()

    def save_to_path(self, path: Any = None, *, filesystem: Any = None, **options: Any) -> str:
        saved: str = super().save_to_path(path, filesystem=filesystem, **options)
        if self.config.replay_core.save_items:
            save_tables(self.local_replay_buffer, path or saved, filesystem)
        return saved

    def restore_from_path(self, path: Any, *args: Any, **options: Any) -> None:
        super().restore_from_path(path, *args, **options)
        if options.get("component") is None:
            restore_tables(self.local_replay_buffer, self.config, path, options.get("filesystem"))

    def cleanup(self) -> None:
        if isinstance(self.local_replay_buffer, EpisodeBuffer):
            # As after an error: all steps are stored, and the ends of open episodes are not worth a wait for a server.
            self.local_replay_buffer.client.__exit__(rc.ClosedError, None, None)
        super().cleanup()


@functools.cache
def with_replay(base: type) -> type:
    """The subclass of an algorithm's class that trains from the buffer."""
    if issubclass(base, WithReplay):
        return base
    return type(f"Replay{base.__name__}", (WithReplay, base), {"__module__": __name__})


ReplayDQN = with_replay(DQN)
ReplaySAC = with_replay(SAC)


def attach_on_init(*, algorithm: Any, **others: Any) -> None:
    """The callback that gives the buffer to an algorithm of the stock class, as `Tuner("DQN", ...)` builds."""
    algorithm.__class__ = with_replay(algorithm.__class__)
    algorithm.attach_replay()
