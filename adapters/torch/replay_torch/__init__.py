"""replay-core for PyTorch: a dataset whose batches stay fresh however far a `DataLoader` reads ahead."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError('replay_torch needs PyTorch: pip install "replay-core[torch]"', name="torch") from None

from replay_torch._batch import LazyBatch
from replay_torch._dataset import ReplayDataset

__all__ = ["LazyBatch", "ReplayDataset"]
