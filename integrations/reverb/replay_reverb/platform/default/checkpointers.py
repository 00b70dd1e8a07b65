"""The module that is reached as `reverb.checkpointers`."""

from replay_reverb.platform.checkpointers_lib import (
    CheckpointerBase,
    DefaultCheckpointer,
    TempDirCheckpointer,
)

__all__ = ["CheckpointerBase", "DefaultCheckpointer", "TempDirCheckpointer", "default_checkpointer"]


def default_checkpointer(group: str | None = None) -> CheckpointerBase:
    """The checkpointer of a server that was given none. `group` has no effect."""
    return TempDirCheckpointer()
