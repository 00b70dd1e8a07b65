"""What the states of all writers share: their stored form, and the checks that one fits its writer and its tables.

A state is a dict of a `version`, the kind of `writer`, a JSON text as its `content`, and that text's `crc32`. Being
only numbers and strings, it passes unchanged through whatever saves a model. docs/reference/formats.md has the rest.
"""

import base64
import dataclasses
import json
import secrets
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.protocol import calls
from replay_core.spec import arrays
from replay_core.spec.kinds import ItemKind
from replay_core.writers.sender import Sender

Json = dict[str, Any]
_VERSION = 1


def seal(writer: str, content: Json) -> Json:
    """The state that holds this content."""
    text = json.dumps(content, separators=(",", ":"))
    return {"version": _VERSION, "writer": writer, "content": text, "crc32": zlib.crc32(text.encode())}


def describe_writer(sender: Sender, settings: Json, tables: Iterable[str], timeout: float | None) -> Json:
    """Block until a writer has nothing left to send. Returns its settings, and how far it has come in its tables."""
    deadline = sender.settle("the writer's state_dict", timeout)
    inserter = sender.worker.inserter
    tallies = {
        table: sender.client.backend.run_on_each(calls.tally(table, inserter.writer), deadline) for table in tables
    }
    progress = {"name": inserter.writer, "tallies": tallies, "shards": inserter.describe_shards()}
    return {"settings": settings, "progress": progress}


def unseal(writer: str, state: Any, sender: Sender, settings: Json, is_new: bool, timeout: float | None) -> Json:
    """The content of a state, if it fits the writer and its tables. `settings` go by the names that users know."""
    if not isinstance(state, Mapping) or not {"version", "writer"} <= state.keys():
        raise InvalidInputError(f"expected what a writer's state_dict() returns, got {state!r:.200}")
    if state["version"] != _VERSION:
        raise InvalidInputError(f"this release reads version {_VERSION} of a writer's state, not {state['version']!r}")
    if state["writer"] != writer:
        raise InvalidInputError(f"the state is from client.{state['writer']}, and this writer from client.{writer}")
    text = state.get("content")
    if not isinstance(text, str) or zlib.crc32(text.encode(errors="replace")) != state.get("crc32"):
        raise InvalidInputError("the writer's state is damaged: its content does not match its checksum")
    content: Json = json.loads(text)
    deadline = sender.settle("the writer's load_state_dict", timeout)
    if not is_new:
        raise InvalidInputError("this writer has stepped already: load the state into a new one")
    for name, value in content["settings"].items():
        if settings.get(name) != value:
            raise InvalidInputError(
                f"the state does not fit this writer: it was saved with {name}={value!r}, "
                f"and this writer has {settings.get(name)!r}"
            )
    for table, tallies in content["progress"]["tallies"].items():
        now = sender.client.backend.run_on_each(calls.tally(table, content["progress"]["name"]), deadline)
        _check_tallies(table, tallies, now)
    return content


def _check_tallies(table: str, then: list[int], now: list[int]) -> None:
    """Refuse a state unless each shard has had from its writer just what it had when the state was saved."""
    if len(now) != len(then):
        raise InvalidInputError(
            f"the state does not fit this client: it was saved with {len(then)} shards, and there are {len(now)}"
        )
    for shard, (had, has) in enumerate(zip(then, now)):
        if has == had:
            continue
        if has > had:
            fault = (
                "has what the writer sent after the state was saved, such as later steps or the ends that close adds"
            )
        elif has:
            fault = "lacks the last that the writer sent, so its checkpoint is older than the state"
        else:
            fault = (
                "has had nothing from that writer, so it was not restored, or its checkpoint is older or of another run"
            )
        where = f"table {table!r}" + (f" on shard {shard}" if len(now) > 1 else "")
        raise InvalidInputError(
            f"the state does not fit {where}: it {fault}. Restore the checkpoint that was made with the state, as in "
            "restore=path, or call reset in place of load_state_dict"
        )


def give_name(sender: Sender) -> None:
    """Have the tables count what a new writer sends them, under a random name."""
    sender.worker.inserter.resume(secrets.randbits(63) | 1, None)


def resume(sender: Sender, content: Json) -> None:
    """Take the saved writer's name, and its places among the shards."""
    sender.worker.inserter.resume(content["progress"]["name"], content["progress"]["shards"])


def describe_kinds(items: Mapping[str, ItemKind]) -> Json:
    """Each table's kind and options, as settings. A priority function is left out."""
    described: Json = {"tables": sorted(items)}
    for table, kind in items.items():
        described[f"items[{table!r}]"] = type(kind).__name__
        for field in dataclasses.fields(kind):
            if field.name != "priority":
                described[f"items[{table!r}].{field.name}"] = _describe_option(getattr(kind, field.name))
    return described


def _describe_option(value: Any) -> Any:
    if isinstance(value, ItemKind):  # a default view
        return {name: getattr(value, name) for name in ("n_step", "gamma")}
    if isinstance(value, Mapping):
        return {path: int(depth) for path, depth in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    return list(value) if isinstance(value, tuple) else value


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def describe_array(array: np.ndarray) -> Json:
    """An array of numbers, of `str` or of `bytes`, as JSON."""
    if not array.dtype.hasobject:
        return {"shape": array.shape, "dtype": arrays.dtype_name(array.dtype), "data": _as_text(array.tobytes())}
    if array.size and isinstance(array.flat[0], str):
        return {"shape": array.shape, "texts": list(array.flat)}
    return {"shape": array.shape, "blobs": [_as_text(cell or b"") for cell in array.flat]}


def make_array(described: Json) -> np.ndarray:
    """The inverse of `describe_array`."""
    if "data" in described:
        flat = np.frombuffer(bytearray(base64.b64decode(described["data"])), arrays.dtype_from_name(described["dtype"]))
    elif "texts" in described:
        flat = np.array(described["texts"], object)
    else:
        flat = np.array(list(map(base64.b64decode, described["blobs"])), object)
    return flat.reshape(described["shape"])
