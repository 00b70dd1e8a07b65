"""The files in a folder."""

import re
from collections.abc import Iterable
from pathlib import Path


def in_numeric_order(paths: Iterable[Path]) -> list[Path]:
    """So that `part-2` comes before `part-10`."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(24), str(path)))


def find_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """At any depth. As in pyarrow, a file or folder whose name starts with a dot or an underscore is no data."""
    found = []
    for path in folder.rglob("*"):
        is_hidden = any(name.startswith((".", "_")) for name in path.relative_to(folder).parts)
        if path.suffix.lower() in suffixes and not is_hidden and not path.is_dir():
            found.append(path)
    return in_numeric_order(found)
