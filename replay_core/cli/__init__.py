"""The `replay-core` command."""

from replay_core.cli.command import main

__all__ = ["main"]
