"""Small datasets, written with the formats' own libraries, and ways to compare tables."""

import collections

import h5py
import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import replay_core as rc
from replay_core.datasets.columns import leaves_of

Pair = collections.namedtuple("Pair", "left right")


def local(max_size=10_000, **options):
    return rc.local([rc.Table("t", max_size, **options)])


def contents(client, table="t"):
    return client.get(table, client.keys(table))


def assert_same(actual, expected):
    """Equal in nesting, dtype, shape and value."""
    if isinstance(expected, dict):
        assert type(actual) is dict and actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, (tuple, list)):
        assert type(actual) is type(expected) and len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair)
    elif expected is None or isinstance(expected, (str, bytes)):
        assert actual == expected
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert (
            actual.tolist() == expected.tolist() if actual.dtype == object else actual.tobytes() == expected.tobytes()
        )


def assert_same_tables(one, other):
    batches = [client.get_items("t", client.keys("t")) for client in (one, other)]
    assert_same(batches[0].data, batches[1].data)
    assert_same(batches[0].info.priority, batches[1].info.priority)
    assert one.info("t").signature == other.info("t").signature


def make_episodes(lengths=(3, 1, 5, 2), terminal=(True, False, False, True)):
    """Each has one more observation than steps. Observation 100 * e + t belongs to step t of episode e."""
    episodes = []
    for index, (length, ends) in enumerate(zip(lengths, terminal)):
        obs = 100 * index + np.arange(length + 1, dtype=np.float32)
        last = np.arange(length) == length - 1
        episodes.append(
            {
                "observations": np.stack([obs, -obs], 1),
                "actions": np.arange(length) + 10 * index,
                "rewards": obs[1:] / 4,
                "terminals": last & ends,
                "timeouts": last & (not ends),
            }
        )
    return episodes


def flat(episodes):
    """As D4RL has them."""
    rows = [{**e, "observations": e["observations"][:-1], "next_observations": e["observations"][1:]} for e in episodes]
    return {key: np.concatenate([each[key] for each in rows]) for key in rows[0]}


def without(data, *keys):
    return {key: value for key, value in data.items() if key not in keys}


def online(episodes, kind):
    """A client of the table that an env writer makes of these episodes."""
    client = local()
    with client.env_writer({"t": kind}, num_envs=1, autoreset="disabled") as writer:
        for each in episodes:
            writer.reset(each["observations"][:1])
            for t in range(len(each["actions"])):
                step = [each[key][t : t + 1] for key in ("actions", "rewards", "terminals", "timeouts")]
                writer.step(step[0], each["observations"][t + 1 : t + 2], *step[1:])
    return client


def save(path, data):
    columns = leaves_of(data)
    if path.suffix == ".npz":
        np.savez_compressed(path, **columns)
    elif path.suffix == ".parquet":
        pq.write_table(pa.table({name: _arrow(column) for name, column in columns.items()}), path, row_group_size=4)
    else:
        with h5py.File(path, "w") as file:
            file.update(columns)
    return path


def _arrow(column):
    array = pa.array(column.astype(column.dtype.newbyteorder("=")).reshape(-1))
    for length in reversed(column.shape[1:]):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, length, dtype=np.int32), array)
    return array


def of_every_type():
    """Three items. The fixtures hold these, so they must not change."""
    return {
        "pixels": np.arange(36, dtype=np.uint8).reshape(3, 2, 2, 3),
        "nest": {
            "pair": Pair(np.array([True, False, True]), np.array([0.5, np.nan, -np.inf], np.float16)),
            "list": [np.array([[1.5, 2], [3, 4], [5, 6e30]], ml_dtypes.bfloat16), (np.array([-(2**63), 0, 7]),)],
            "nothing": None,
        },
        "large": np.array([0, 2**64 - 1, 5], np.uint64),
        "complex": np.array([1 + 2j, 3, -1j], np.complex64),
        "empty": np.zeros((3, 0, 2), np.float32),
        "text": np.array(["", "naïve ☃\0", "a\nb"], object),
        "blobs": np.array([[b"\0\xff\0", b""], [b"x", b"yz"], [b"", b"\0"]], object),
        "priority": np.array([7.0, 8.0, 9.0]),
    }
