"""An embedded table as bytes for a pickle: the files of its checkpoint, in which frames stay shared and compressed."""

import tempfile
from pathlib import Path

import replay_core as rc


def save(client: rc.Client) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        client.checkpoint(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def restore(table: rc.Table, files: dict[str, bytes]) -> rc.Client:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, Path(name).name).write_bytes(content)
        return rc.local([table], restore=folder)


def with_episodes_ended(client: rc.Client, table: rc.Table) -> rc.Client:
    """A copy of a table, in which the running episodes have ended. A file of format 1 has no writer to end them."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "steps.npz")
        rc.export(client, table.name, path, progress=False)
        ended = rc.local([table])
        rc.load(ended, table.name, path, progress=False)
    return ended
