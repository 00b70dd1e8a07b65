"""An object of every kind that a program may have pickled. This runs on a release too, to record its pickles."""

import collections
import pickle
import pkgutil
import subprocess
import sys

import numpy as np

import replay_core as rc
import replay_reverb as reverb

TOKEN = "the-token-of-the-specimens"
Step = collections.namedtuple("Step", "obs reward")


class Warmup(rc.MinSize):
    def __init__(self):
        super().__init__(3)


def settings():
    signature = {"x": rc.Field((), "int64"), "text": rc.Field((None,), str), "half": rc.Field((2,), "bfloat16")}
    return {
        "selectors": [rc.Uniform(), rc.Prioritized(0.7), rc.Fifo(), rc.Lifo(), rc.MinHeap(), rc.MaxHeap()],
        "limiters": [
            rc.MinSize(2),
            rc.Queue(5),
            rc.RateLimiter(2, 3, -10, 20, exact=True),
            rc.SampleToInsertRatio(4, 2, 16),
            Warmup(),
        ],
        "tables": [
            rc.Table("plain", 10),
            rc.Table("flexible", 10, flexible=True, max_bytes=1000, metadata="notes"),
            rc.Table("prioritized", 10, sampler=rc.Prioritized(1.0), remover=rc.MinHeap(), seed=7),
            rc.Table("limited", 10, limiter=rc.SampleToInsertRatio(4, 2, 16), max_times_sampled=8),
            rc.Table.queue("queue", 10, signature={"x": ((), "int64")}),
            rc.Table.stack("stack", 10),
        ],
        "signature": signature,
        "kinds": [
            rc.Transitions(3, 0.5, frame_stack=2, stack_padding="zeros"),
            rc.Sequences(2, stride=1, burn_in=1, first_only="action"),
            rc.Episodes(),
        ],
    }


def results():
    with rc.local([rc.Table.queue("a", 10), rc.Table.queue("b", 10)]) as client:
        for table in "ab":
            client.insert(table, Step(np.arange(4), np.ones(4)))
        batch = client.sample("a", 2)
        mixed = next(client.loader({"a": 1, "b": 2}))
        return {"batch": batch, "mixed": mixed, "info": client.info("a")}


def errors():
    made = {name: getattr(rc, name)("the cause") for name in rc.__all__ if name.endswith(("Error", "Warning"))}
    made["WaitTimeoutError"].inserted = 3
    with rc.local([rc.Table("t", 10)]) as client, client.trajectory_writer(1) as writer:
        made["missing file"] = _error_of(rc.load, client, "t", "absent.npz")
        writer.append({"x": 1})
        column = writer.history["x"][-1]
        writer.append({"x": 2})
        made["expired step"] = _error_of(column.numpy)
    return made


def _error_of(function, *arguments):
    try:
        function(*arguments)
    except rc.ReplayError as error:
        return error
    raise AssertionError(f"{function} did not fail")


def names():
    """The classes and functions themselves, as in a `functools.partial` or a config."""
    return {name: getattr(rc, name) for name in rc.__all__}


def clients(address):
    return {
        "single": rc.connect(address, token=TOKEN, same_host=False, connect_timeout=20),
        "sharded": rc.connect([address], token=TOKEN, on_shard_down="raise"),
    }


def of_reverb(address):
    step = reverb.structured.create_reference_step({"x": None})
    selectors = reverb.selectors
    limiters = reverb.rate_limiters
    table = reverb.Table("t", selectors.Prioritized(0.5), selectors.Fifo(), 10, limiters.MinSize(2))
    return {
        "selectors": [
            selectors.Uniform(),
            selectors.Prioritized(0.5),
            selectors.Fifo(),
            selectors.Lifo(),
            selectors.MinHeap(),
            selectors.MaxHeap(),
        ],
        "limiters": [limiters.MinSize(1), limiters.SampleToInsertRatio(2, 1, 8), limiters.Queue(5), limiters.Stack(5)],
        "table": table,
        "info": table.info,
        "client": reverb.Client(address),
        "sample": reverb.ReplaySample(reverb.SampleInfo(2**32, 0.5, 2, 1.0, 1), [np.arange(2)]),
        "config": reverb.structured.create_config({"x": step["x"][-1]}, "t"),
        "checkpointer": reverb.checkpointers.DefaultCheckpointer("folder", fallback_checkpoint_path="older"),
        "errors": [reverb.ReverbError("the cause"), reverb.DeadlineExceededError("the cause")],
    }


def of_torch(address):
    from replay_torch import ReplayDataset

    return {
        "sampled": ReplayDataset(rc.connect(address, token=TOKEN), "t", 2, num_batches=3, device="cpu", beta=1.0),
        "shuffled": ReplayDataset(rc.connect(address, token=TOKEN), "t", 3, epochs=1, seed=1),
        "batch": next(iter(ReplayDataset(rc.connect(address, token=TOKEN), "t", 2))),
    }


def of_rllib(address):
    """What `use_replay` adds to a config, and so to the pickles in RLlib's checkpoints."""
    from ray.rllib.algorithms.dqn import DQNConfig
    from ray.rllib.algorithms.sac import SACConfig

    import replay_ray

    shard = pkgutil.resolve_name("replay_ray._locating:ShardAddress")("shard-0", address)  # as `Service.connect` has
    configs = {
        "embedded": replay_ray.use_replay(DQNConfig(), timeout=30),
        "served": replay_ray.use_replay(SACConfig(), rc.connect([shard], token=TOKEN), table="t", save_items=False),
    }
    added = ("algo_class", "replay_core", "callbacks_on_algorithm_init")
    return {name: {key: getattr(config, key) for key in added} for name, config in configs.items()}


def pickle_all():
    """The pickles by name. `address.txt` is what their clients connect to."""
    with rc.Server([rc.Table("t", 10)], token=TOKEN) as server:
        with rc.connect(server.address, token=TOKEN) as client:
            client.insert("t", {"x": np.full(4, 7)})
        objects = {"settings": settings(), "results": results(), "errors": errors(), "names": names()}
        objects["stand-in"] = _stand_in()
        for make in (clients, of_reverb, of_torch, of_rllib):
            objects[make.__name__.removeprefix("of_")] = make(server.address)
        files = {f"{name}.pickle": pickle.dumps(value, protocol=4) for name, value in objects.items()}
        return {**files, "address.txt": server.address.encode()}


def _stand_in():
    """An item that another process wrote as a namedtuple whose class this process does not have."""
    script = (
        "import collections, sys, replay_core as rc; Foreign = collections.namedtuple('Foreign', 'left right');"
        "rc.connect(sys.argv[1]).insert('t', Foreign([1], [2]))"
    )
    with rc.Server([rc.Table("t", 1)]) as server, rc.connect(server.address) as client:
        subprocess.run([sys.executable, "-c", script, server.address], check=True)
        return client.sample("t", 1).data
