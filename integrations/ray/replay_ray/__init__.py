"""replay-core on Ray: shards as actors, and a replay buffer for RLlib."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from replay_ray._rllib.algorithm import use_replay
    from replay_ray._rllib.buffer import EpisodeBuffer
    from replay_ray._service import Service, serve

__all__ = ["EpisodeBuffer", "Service", "serve", "use_replay"]

# A shard needs no RLlib or torch, and a process that only unpickles a client needs no Ray.
_LAZY = {
    "EpisodeBuffer": "_rllib.buffer",
    "use_replay": "_rllib.algorithm",
    "Service": "_service",
    "serve": "_service",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'replay_ray' has no attribute {name!r}")
        try:
            module = importlib.import_module(f"replay_ray.{_LAZY[name]}")
        except ImportError as error:
            if (error.name or "").startswith("ray."):
                raise ImportError(
                    f"replay_ray.{name} cannot work with this release of Ray ({error}): install an earlier one, or a "
                    "newer replay-core"
                ) from error
            if not isinstance(error, ModuleNotFoundError):
                raise
            raise ModuleNotFoundError(
                f"replay_ray.{name} needs {error.name}: pip install 'replay-core[ray]'", name=error.name
            ) from error
        value = globals()[name] = getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return __all__
