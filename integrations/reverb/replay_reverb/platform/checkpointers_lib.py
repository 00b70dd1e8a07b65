"""Where a server keeps its checkpoints."""

import abc
import tempfile

from replay_reverb.pybind import Checkpointer


class CheckpointerBase(abc.ABC):
    """What `Server(checkpointer=...)` takes."""

    @abc.abstractmethod
    def internal_checkpointer(self) -> Checkpointer:
        """The folders that the server is to use."""


class DefaultCheckpointer(CheckpointerBase):
    """Saves under `path`, and starts the server from the newest checkpoint there.

    While there is none, the server starts from `fallback_checkpoint_path`: a path that
    `Client.checkpoint` returned. `group` has no effect.
    """

    def __init__(self, path: str, group: str = "", fallback_checkpoint_path: str | None = None) -> None:
        self.path = path
        self.group = group
        self.fallback_checkpoint_path = fallback_checkpoint_path

    def internal_checkpointer(self) -> Checkpointer:
        """The folders that the server is to use."""
        return Checkpointer(self.path, self.fallback_checkpoint_path)


class TempDirCheckpointer(DefaultCheckpointer):
    """Saves in a new temporary folder."""

    def __init__(self) -> None:
        super().__init__(tempfile.mkdtemp(prefix="replay-reverb-"))
