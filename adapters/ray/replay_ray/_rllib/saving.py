"""A table's items and priorities as one file of an RLlib checkpoint.

The file is a zip archive. `manifest.json` holds the format's version, the number of parts and the items' nesting, with
a number in place of each field. Part p is `p/priority.npy` and a `p/<number>.npy` for each field. Nothing is pickled.
"""

import json
import zipfile
from typing import IO, Any

import numpy as np

import replay_core as rc

VERSION = 1
_PART_BYTES = 2**25


def save_items(client: rc.Client, table: str, file: IO[bytes], timeout: float | None) -> None:
    info, nesting, parts = client.info(table, timeout=timeout), None, 0
    rows = int(np.clip(_PART_BYTES // max(_item_bytes(info.signature), 1), 1, 2**16))
    with zipfile.ZipFile(file, "w", zipfile.ZIP_STORED) as archive:
        for batch in client.scan(table, batch_size=rows, timeout=timeout):
            leaves: list[np.ndarray] = []
            nesting = _describe(batch.data, leaves)
            for name, array in [("priority", batch.info.priority), *enumerate(leaves)]:
                with archive.open(f"{parts}/{name}.npy", "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, array, allow_pickle=False)
            parts += 1
        archive.writestr("manifest.json", json.dumps({"version": VERSION, "parts": parts, "nesting": nesting}))


def restore_items(client: rc.Client, table: str, file: IO[bytes], name: str, timeout: float | None) -> None:
    """Replace the table's items. A damaged file is refused before anything changes."""
    try:
        archive = zipfile.ZipFile(file)
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        manifest = json.loads(archive.read("manifest.json"))
    except (zipfile.BadZipFile, KeyError, ValueError, OSError, EOFError) as error:
        raise rc.CheckpointError(f"the replay buffer in {name} is damaged: {error}") from None
    if manifest.get("version") != VERSION:
        raise rc.CheckpointError(f"{name} has format {manifest.get('version')}, and this release reads {VERSION}")

    def read(part: int, leaf: object) -> np.ndarray:
        with archive.open(f"{part}/{leaf}.npy") as entry:
            return np.lib.format.read_array(entry, allow_pickle=False)

    def build(part: int, node: Any) -> Any:
        if isinstance(node, int):
            return read(part, node)
        if isinstance(node, dict):
            return {key: build(part, child) for key, child in node.items()}
        return tuple(build(part, child) for child in node)

    client.clear(table, timeout=timeout)
    for part in range(manifest["parts"]):
        client.insert(table, build(part, manifest["nesting"]), priorities=read(part, "priority"), timeout=timeout)


def _describe(nest: Any, leaves: list[np.ndarray]) -> Any:
    if isinstance(nest, dict):
        return {key: _describe(nest[key], leaves) for key in sorted(nest)}
    if isinstance(nest, (tuple, list)):
        return [_describe(child, leaves) for child in nest]
    leaves.append(nest)
    return len(leaves) - 1


def _item_bytes(signature: Any) -> int:
    if isinstance(signature, rc.Field):
        return int(np.prod([length or 1 for length in signature.shape])) * np.dtype(signature.dtype).itemsize
    children = signature.values() if isinstance(signature, dict) else signature or ()
    return sum(map(_item_bytes, children))
