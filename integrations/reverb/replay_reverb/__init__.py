"""Reverb's Python interface on the replay-core engine: `import replay_reverb as reverb`."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if importlib.util.find_spec("tree") is None:
    raise ModuleNotFoundError(
        'replay_reverb needs dm-tree, as Reverb does: pip install "replay-core[reverb]"', name="tree"
    )

from replay_reverb import errors, item_selectors, platform, rate_limiters, reverb_types, structured_writer
from replay_reverb._install import install
from replay_reverb._load_checkpoint import load_checkpoint
from replay_reverb.client import Client, Writer
from replay_reverb.errors import DeadlineExceededError, ReverbError
from replay_reverb.platform.default import checkpointers
from replay_reverb.replay_sample import ReplaySample, SampleInfo
from replay_reverb.server import Server, Table
from replay_reverb.trajectory_writer import TrajectoryColumn, TrajectoryWriter

if TYPE_CHECKING:
    from replay_reverb.tf_client import TFClient as TFClient
    from replay_reverb.timestep_dataset import TimestepDataset as TimestepDataset
    from replay_reverb.trajectory_dataset import TrajectoryDataset as TrajectoryDataset

selectors = item_selectors
structured = structured_writer

# These import TensorFlow, so they wait for their first use, and `import *` leaves them out.
_NEED_TENSORFLOW = {
    "TFClient": "tf_client",
    "TimestepDataset": "timestep_dataset",
    "TrajectoryDataset": "trajectory_dataset",
}

__all__ = [
    "Client",
    "DeadlineExceededError",
    "ReplaySample",
    "ReverbError",
    "SampleInfo",
    "Server",
    "Table",
    "TrajectoryColumn",
    "TrajectoryWriter",
    "Writer",
    "checkpointers",
    "errors",
    "install",
    "load_checkpoint",
    "platform",
    "rate_limiters",
    "reverb_types",
    "selectors",
    "structured",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _NEED_TENSORFLOW:
            return getattr(importlib.import_module(f"{__name__}.{_NEED_TENSORFLOW[name]}"), name)
        if name in _NEED_TENSORFLOW.values():
            return importlib.import_module(f"{__name__}.{name}")
        advice = ": write the steps through a StructuredWriter instead" if name == "PatternDataset" else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice}")
