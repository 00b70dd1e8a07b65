"""Record a release's fixtures: `python -m tests.compat.record SOURCE_TREE NEW_FOLDER`. Never record one again."""

import json
import sys
from pathlib import Path

from tests.compat.processes import Process


def record(tree, folder):
    with Process(tree) as release:
        surface = release.call("tests.compat.surface:snapshot")
        files = release.call("tests.compat.specimens:pickle_all")
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    (folder / "surface.json").write_text(_one_entry_a_line(surface, depth=2) + "\n")


def _one_entry_a_line(value, depth):
    if not depth:
        return json.dumps(value)
    if isinstance(value, list):
        return json.dumps(value, indent=0)
    entries = [f"{json.dumps(key)}: {_one_entry_a_line(part, depth - 1)}" for key, part in value.items()]
    return "{\n" + ",\n".join(entries) + "\n}"


if __name__ == "__main__":
    record(*map(Path, sys.argv[1:]))
