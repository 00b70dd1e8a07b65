"""Tables, servers and the client's direct calls."""

import pickle
import socket
import tempfile

import numpy as np

from tests.reverb.oracle.support import drain, outcome, refusal, serving, table


def _counters(info):
    stats = info.rate_limiter_info
    return {
        "size": info.current_size,
        "episodes": [info.num_episodes, info.num_deleted_episodes],
        "unique": info.num_unique_samples,
        "completed": [stats.insert_stats.completed, stats.sample_stats.completed],
    }


def _values(client, name, count):
    return [int(steps[0].data[0]) for steps in client.sample(name, count)]


def selector_options(reverb):
    s = reverb.selectors
    results = []
    for selector in (s.Fifo(), s.Lifo(), s.Uniform(), s.Prioritized(0.5), s.MinHeap(), s.MaxHeap()):
        options = table(reverb, sampler=selector).info.sampler_options
        results.append([options.WhichOneof("distribution"), options.SerializeToString().hex()])
    return results


def limiter_settings(reverb):
    r = reverb.rate_limiters
    limiters = [r.MinSize(3), r.Queue(5), r.Stack(6), r.RateLimiter(2.0, 3, -1.0, 40.0)]
    limiters += [r.SampleToInsertRatio(4, 10, buffer) for buffer in (8, 8.5, (30, 50), (0, 20))]
    infos = [table(reverb, limiter=limiter).info.rate_limiter_info for limiter in limiters]
    return [[i.samples_per_insert, i.min_size_to_sample, i.min_diff, i.max_diff] for i in infos]


def refused_settings(reverb):
    ratio = reverb.rate_limiters.SampleToInsertRatio
    return [
        refusal(reverb.rate_limiters.MinSize, 0),
        *[refusal(ratio, *args) for args in [(0, 1, 5), (4, 1, 3), (1, 0, 5), (1, 5, (6, 20))]],
        refusal(table, reverb, name=""),
        refusal(table, reverb, max_size=0),
        refusal(table, reverb, signature={"a": 3}),
        refusal(reverb.Server),
        refusal(reverb.Server, [table(reverb), table(reverb)]),
    ]


def replace_keeps_the_rest(reverb):
    old = table(reverb, sampler=reverb.selectors.MaxHeap(), max_times_sampled=3)
    new = old.replace(name="new", max_size=7).info
    same = [new.sampler_options == old.info.sampler_options, old.replace().info == old.info]
    return [new.name, new.max_size, new.max_times_sampled, new.signature, same]


def ordered_selectors(reverb):
    results = {}
    for name in ("Fifo", "Lifo", "MinHeap", "MaxHeap"):
        selector = getattr(reverb.selectors, name)
        reads = table(reverb, "reads", sampler=selector(), max_times_sampled=2)
        evicts = table(reverb, "evicts", reverb.selectors.Fifo(), selector(), 3, max_times_sampled=1)
        with serving(reverb, reads, evicts) as client:
            for value in (3, 1, 4, 5, 2):
                client.insert(value, {"reads": value, "evicts": value})
            results[name] = [_values(client, "reads", 10), _values(client, "evicts", 3)]
    return results


def stack_and_live_table(reverb):
    stack = reverb.Table.stack("s", 3)
    states = [[stack.can_insert(3), stack.can_insert(4), stack.can_sample(1)]]
    with serving(reverb, stack) as client:
        for value in range(3):
            client.insert(value, {"s": 1.0})
            states.append([stack.can_insert(1), stack.can_insert(2), stack.can_sample(2)])
        return [states, stack.info.current_size, _values(client, "s", 3), stack.info.current_size]


def ratio_limiter_gates(reverb):
    gated = table(reverb, limiter=reverb.rate_limiters.SampleToInsertRatio(2, 2, 3))
    states = []
    with serving(reverb, gated) as client:
        for move in "iiisssis":
            if move == "i":
                client.insert(0, {"t": 1.0})
            else:
                next(client.sample("t"))
            states.append([[gated.can_insert(n), gated.can_sample(n)] for n in (1, 2, 4)])
    return states


def sample_info(reverb):
    with serving(reverb, table(reverb, sampler=reverb.selectors.Prioritized(2))) as client:
        client.insert(7, {"t": 3.0})
        client.insert(8, {"t": 0.0})
        infos = [steps[0].info for steps in client.sample("t", 2)]
        return [[type(value).__name__ for value in infos[0]], [list(info[1:]) for info in infos]]


def mutations(reverb):
    with serving(reverb, table(reverb, sampler=reverb.selectors.MaxHeap())) as client:
        keys = []
        for value in (1, 2, 3):
            client.insert(value, {"t": value})
            keys.append(next(client.sample("t"))[0].info.key)
        client.mutate_priorities("t", {np.uint64(keys[0]): np.float32(9), 2**64 - 1: 50.0, 2**40: 60.0})
        raised = _values(client, "t", 1)
        client.mutate_priorities("t", updates={keys[1]: 20.0}, deletes=[keys[1], keys[0], 2**63 + 5])
        client.mutate_priorities("t")
        return [raised, _values(client, "t", 1), client.server_info()["t"].current_size]


def counters_and_reset(reverb):
    with serving(reverb, table(reverb, sampler=reverb.selectors.Fifo(), max_size=4)) as client:
        with client.trajectory_writer(1) as writer:
            for _ in range(3):
                for step in range(2):
                    writer.append(step)
                    writer.create_item("t", 1.0, writer.history[-1:])
                writer.end_episode()
        client.insert(0, {"t": 1.0})
        list(client.sample("t", 3))
        before = _counters(client.server_info()["t"])
        client.reset("t")
        return [before, _counters(client.server_info()["t"])]


def values_round_trip(reverb):
    values = [1, 1.5, True, 2**63, 1j, "hé", b"raw", np.zeros((0, 3)), np.arange(6).reshape(2, 3).T]
    values += [np.array(["a", "bc"]), np.array([b"a\0b", b""], object)]
    values += [np.ones(2, name) for name in ("f2", "f4", "i1", "i2", "i4", "u1", "u2", "u4", "c8")]
    with serving(reverb) as client:
        for value in values:
            client.insert([value], {"q": 1.0})
        return [steps[0].data for steps in client.sample("q", len(values))]


def nests_flatten_by_sorted_key(reverb):
    with serving(reverb) as client:
        client.insert({"z": [1, (2.0, 3)], "a": {"y": 4, "b": 5}, "m": ()}, {"q": 1.0})
        return drain(client, unpack_as_table_signature=True)


def refused_calls(reverb):
    with serving(reverb) as client:
        return [
            refusal(client.insert, 1, {}),
            refusal(client.insert, 1, {"absent": 1.0}),
            refusal(client.insert, [None], {"q": 1.0}),
            refusal(client.insert, object(), {"q": 1.0}),
            refusal(next, client.sample("absent")),
            refusal(next, client.sample("absent", unpack_as_table_signature=True)),
            refusal(next, client.sample("q", 0)),
            refusal(client.mutate_priorities, "absent", {2**40: 1.0}),
            refusal(client.reset, "absent"),
            refusal(client.trajectory_writer, 0),
            refusal(client.structured_writer, []),
            refusal(client.writer, 0),
            refusal(client.writer, 2, chunk_length=3),
            refusal(client.writer, 2, max_in_flight_items=0),
        ]


def silent_server_times_out(reverb):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        client = reverb.Client(f"127.0.0.1:{reserved.getsockname()[1]}")
        return outcome(client.server_info, timeout=1)


def client_pickles(reverb):
    with serving(reverb) as client:
        copy = pickle.loads(pickle.dumps(client))
        copy.insert(5, {"q": 1.0})
        return [copy.server_address == client.server_address, drain(client)]


def checkpoint_and_fallback(reverb):
    def restored(path, **options):
        checkpointer = reverb.checkpointers.DefaultCheckpointer(path, **options)
        return serving(reverb, checkpointer=checkpointer)

    with tempfile.TemporaryDirectory() as own, tempfile.TemporaryDirectory() as other:
        with restored(own) as client:
            client.insert(1, {"q": 1.0})
            client.insert(np.ones(2, np.float32), {"q": 1.0})
            saved = client.checkpoint()
        with restored(own) as client:
            results = [saved.startswith(own), client.server_info()["q"].num_episodes, drain(client)]
        with restored(other, fallback_checkpoint_path=saved) as client:
            results.append(drain(client))
            client.checkpoint()
        with restored(other, fallback_checkpoint_path=saved) as client:
            return [*results, drain(client)]
