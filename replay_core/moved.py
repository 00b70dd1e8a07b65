"""Where the classes and functions that a release's pickles name are today.

A pickle names a class by its module, so moving a module would break the pickles that users hold. Importing a module of
`MOVED` that no longer exists gives a stand-in, which forwards just the names that are listed for it.
"""

import functools
import importlib.abc
import importlib.machinery
import pkgutil
from types import ModuleType
from typing import Any

# "released module:name" and "today's module:name". A public name is reached through its package, and so needs no
# further change when its module moves. Never remove an entry.
MOVED = {
    "replay_core.api:Client": "replay_core:Client",
    "replay_core.api:connect": "replay_core:connect",
    "replay_core.api:local": "replay_core:local",
    "replay_core.api:open_checkpoint": "replay_core:open_checkpoint",
    "replay_core.batch:Batch": "replay_core:Batch",
    "replay_core.batch:MixedInfo": "replay_core:MixedInfo",
    "replay_core.batch:SampleInfo": "replay_core:SampleInfo",
    "replay_core.datasets.dataset:Dataset": "replay_core:Dataset",
    "replay_core.datasets.dataset:open_dataset": "replay_core:open_dataset",
    "replay_core.datasets.exporting:export": "replay_core:export",
    "replay_core.datasets.loading:load": "replay_core:load",
    "replay_core.engine.config:Table": "replay_core:Table",
    "replay_core.engine.config:TableInfo": "replay_core:TableInfo",
    "replay_core.engine.limiters:Limiter": "replay_core:Limiter",
    "replay_core.engine.limiters:MinSize": "replay_core:MinSize",
    "replay_core.engine.limiters:Queue": "replay_core:Queue",
    "replay_core.engine.limiters:RateLimiter": "replay_core:RateLimiter",
    "replay_core.engine.limiters:SampleToInsertRatio": "replay_core:SampleToInsertRatio",
    "replay_core.engine.selectors:Fifo": "replay_core:Fifo",
    "replay_core.engine.selectors:Lifo": "replay_core:Lifo",
    "replay_core.engine.selectors:MaxHeap": "replay_core:MaxHeap",
    "replay_core.engine.selectors:MinHeap": "replay_core:MinHeap",
    "replay_core.engine.selectors:Prioritized": "replay_core:Prioritized",
    "replay_core.engine.selectors:Selector": "replay_core:Selector",
    "replay_core.engine.selectors:Uniform": "replay_core:Uniform",
    "replay_core.errors:AuthenticationError": "replay_core:AuthenticationError",
    "replay_core.errors:CheckpointError": "replay_core:CheckpointError",
    "replay_core.errors:ClosedError": "replay_core:ClosedError",
    "replay_core.errors:InvalidInputError": "replay_core:InvalidInputError",
    "replay_core.errors:NotFoundError": "replay_core:NotFoundError",
    "replay_core.errors:OutOfMemoryError": "replay_core:OutOfMemoryError",
    "replay_core.errors:ReplayError": "replay_core:ReplayError",
    "replay_core.errors:ReplayWarning": "replay_core:ReplayWarning",
    "replay_core.errors:SignatureError": "replay_core:SignatureError",
    "replay_core.errors:UnavailableError": "replay_core:UnavailableError",
    "replay_core.errors:WaitTimeoutError": "replay_core:WaitTimeoutError",
    "replay_core.loader.loader:Loader": "replay_core:Loader",
    "replay_core.structure.signature:Field": "replay_core:Field",
    "replay_core.transport.server:Server": "replay_core:Server",
    "replay_core.writers.env_writer:EnvWriter": "replay_core:EnvWriter",
    "replay_core.writers.kinds:Episodes": "replay_core:Episodes",
    "replay_core.writers.kinds:ItemKind": "replay_core:ItemKind",
    "replay_core.writers.kinds:Sequences": "replay_core:Sequences",
    "replay_core.writers.kinds:Transitions": "replay_core:Transitions",
    "replay_core.writers.trajectory:TrajectoryWriter": "replay_core:TrajectoryWriter",
    "replay_core.writers.trajectory_history:TrajectoryColumn": "replay_core:TrajectoryColumn",
    # These are not public, but a user's pickle may hold them. When one moves or is renamed, change its second half.
    "replay_core.datasets.faults:MissingFileError": "replay_core.datasets.faults:MissingFileError",
    "replay_core.datasets.faults:MissingLibraryError": "replay_core.datasets.faults:MissingLibraryError",
    "replay_core.structure.tree:_rebuild_stand_in": "replay_core.spec.tree:_rebuild_stand_in",
    "replay_core.writers.trajectory_history:ExpiredStepError": (
        "replay_core.writers.trajectory.history:ExpiredStepError"
    ),
}


def find(module: str, name: str) -> Any:
    """What `module` had under `name` in a release.

    A module that still exists, but has lost such a name, sets `__getattr__ = functools.partial(find, __name__)`.
    """
    released = f"{module}:{name}"
    today = MOVED.get(released, released)
    if today == released:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(today)


class StandInFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Goes last in `sys.meta_path`, so it is asked only for modules that do not exist."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        is_module = any(released.startswith(f"{fullname}:") for released in MOVED)
        is_package = any(released.startswith(f"{fullname}.") for released in MOVED)
        if not is_module and not is_package:
            return None
        return importlib.machinery.ModuleSpec(fullname, self, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(find, module.__name__)
