"""`use_replay`."""

import copy
import os
from typing import Any, TypeVar

from ray.rllib.utils import force_list

import replay_core as rc
from replay_ray._rllib.algorithm import Settings, attach_on_init, check_supported, with_replay
from replay_ray._service import Service

Config = TypeVar("Config")


def use_replay(
    config: Config,
    address: Any = None,
    *,
    table: str = "replay",
    preload: Any = None,
    save_items: bool = True,
    timeout: float | None = 300.0,
) -> Config:
    """Make a `DQNConfig` or `SACConfig` keep its experience in replay-core. Changes the config, and returns it.

    Args:
        address: What `rc.connect` takes, a remote client (for a token or TLS), or a `Service`. By default the table
            is embedded in the algorithm, with the `capacity` and `alpha` of `replay_buffer_config`.
        preload: Offline data, as `rc.load` takes it, for a table that is empty when the algorithm is built.
        save_items: Whether the algorithm's checkpoints hold the table's items.
        timeout: For each call on the table.
    """
    check_supported(config)
    if isinstance(preload, (str, os.PathLike)) and os.path.exists(preload):
        preload = os.path.abspath(preload)  # Tune runs each trial in a folder of its own
    changed: Any = config
    changed.replay_core = Settings(_client_of(address), table, preload, save_items, timeout)
    changed.algo_class = with_replay(changed.algo_class)
    others = [each for each in force_list(changed.callbacks_on_algorithm_init) if each is not attach_on_init]
    changed.callbacks(on_algorithm_init=[attach_on_init, *others])
    return config


def _client_of(address: Any) -> rc.Client | None:
    if address is None:
        return None
    if isinstance(address, Service):
        return address.connect()
    return copy.copy(address) if isinstance(address, rc.Client) else rc.connect(address)
