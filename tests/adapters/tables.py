"""Small tables for the adapters' tests. Imports no framework."""

import collections

import ml_dtypes
import numpy as np

import replay_core as rc
from tests.core.support import LONG

Pair = collections.namedtuple("Pair", "left right")
TEXTS = ["", "naïve", "a\0"]
BLOBS = [b"\0\xff\0", b"", b"x"]


def prioritized(name="t", max_size=1000, **options):
    return rc.Table(name, max_size, sampler=rc.Prioritized(1.0), seed=0, **options)


def numbered(client, count, *, table="t", start=0, priorities=None):
    """Inserts items whose `x` counts from `start`, and returns their keys."""
    return client.insert(table, {"x": np.arange(start, start + count, dtype=np.int32)}, priorities=priorities)


def every_kind():
    """Three items. Field `id` tells which one a row is."""
    ids = np.arange(3)
    return {
        "id": ids,
        "pair": Pair(ids.astype(np.uint8), ids > 0),
        "halves": [ids.astype(np.float16) / 2, (ids / 2).astype(ml_dtypes.bfloat16)],
        "deep": {"pixels": np.arange(12, dtype=np.float32).reshape(3, 2, 2), "nothing": None},
        "text": np.array(TEXTS, object),
        "blob": np.array(BLOBS, object),
    }


def ragged_table():
    return rc.Table.queue("t", 100, signature={"steps": rc.Field((None,), "float32")})


def insert_ragged(client, lengths):
    for length in lengths:
        client.insert("t", {"steps": np.ones((1, length), np.float32)})


def settle(client):
    """Wait until this client's loaders have read ahead."""
    for loader in list(client._state.loaders.values()):
        if task := getattr(loader._source, "_read_ahead", None):
            assert task.done.wait(LONG)
