"""Offline data: reading datasets into tables, and writing tables to files."""

from replay_core.datasets.dataset import Dataset, open_dataset
from replay_core.datasets.exporting import export
from replay_core.datasets.loading import load

__all__ = ["Dataset", "export", "load", "open_dataset"]
