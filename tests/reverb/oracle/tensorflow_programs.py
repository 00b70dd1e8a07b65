"""Signatures, datasets and `TFClient`."""

import collections
import threading

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.tensor_spec import BoundedTensorSpec

from tests.reverb.oracle.support import drain, outcome, refusal, serving, table

_Step = collections.namedtuple("Step", "obs extras")
_SIGNATURE = _Step(tf.TensorSpec([2], tf.int64, "obs"), {"text": tf.TensorSpec([], tf.string), "none": ()})


def _fill(client, count, name="q"):
    with client.trajectory_writer(2) as writer:
        writer.append([0, ""])
        for step in range(1, count + 1):
            writer.append([step, "x" * step])
            obs, text = writer.history
            writer.create_item(name, step, [obs[-2:], text[-1]])


def _queue(reverb, size=100):
    return reverb.Table.queue("q", size, signature=_SIGNATURE)


def _dataset(reverb, client, **options):
    return reverb.TrajectoryDataset.from_table_signature(client.server_address, "q", 1, **options)


def _without_keys(samples):
    return [
        [sample.info.key.dtype.name, sample.info.priority, sample.info.times_sampled, sample.data] for sample in samples
    ]


def signatures_come_back(reverb):
    signature = {"step": _SIGNATURE, "more": [tf.TensorSpec(None, tf.bfloat16), tf.TensorSpec([None, 2], tf.bool)]}
    signature["bounded"] = BoundedTensorSpec([2], tf.float32, 0.0, [1.0, 2.0], "bounded")
    signed = reverb.Table.queue("q", 1, signature=signature)
    with serving(reverb, signed) as client:
        found = client.server_info()["q"].signature
        return [found, found == signature, signed.replace().info.signature == signature]


def signatures_are_checked(reverb):
    with serving(reverb, _queue(reverb)) as client, client.trajectory_writer(3) as writer:
        for step in range(3):
            writer.append([step, "text", float(step)])
        obs, text, real = writer.history
        items = [[obs[-2:], text[-1]], [obs[-3:], text[-1]], [real[-2:], text[-1]], [obs[-2:]]]
        results = [refusal(writer.create_item, "q", 1.0, item) for item in items]
        writer.flush()
        # For `insert` and the older writer, a signature describes one step.
        results += [refusal(client.insert, data, {"q": 1.0}) for data in ([np.arange(2), "a"], [1, "a"])]
        with client.trajectory_writer(1, validate_items=False) as unchecked:
            unchecked.append([1.5, 2.5])
            unchecked.create_item("q", 1.0, [column[-1] for column in unchecked.history])
        return [results, drain(client, unpack_as_table_signature=True)]


def inferred_signature_names(reverb):
    s = reverb.structured
    spec = {"a": tf.TensorSpec([3], tf.float32)}
    pattern = s.pattern_from_transform(spec, lambda step: _Step(step["a"][-2:], {"b": step["a"][-1]}))
    return s.infer_signature([s.create_config(pattern, "q")], spec)


def element_specs(reverb):
    shapes = [tf.TensorShape([None]), {"a": [tf.TensorShape([])]}]
    with serving(reverb, _queue(reverb)) as client:
        explicit = reverb.TimestepDataset(client.server_address, "q", [tf.int8, {"a": [tf.bool]}], shapes, 1)
        signed = _dataset(reverb, client)
        datasets = [explicit, signed, signed.batch(4), signed.batch(4, drop_remainder=True)]
        return [[isinstance(each, tf.data.Dataset), each.element_spec] for each in datasets]


def items_batches_and_ends(reverb):
    with serving(reverb, _queue(reverb)) as client:
        _fill(client, 15)
        return [
            _without_keys(_dataset(reverb, client, max_samples=2)),
            _without_keys(_dataset(reverb, client, max_samples=3).batch(2).as_numpy_iterator()),
            _without_keys(_dataset(reverb, client, max_samples=2).batch(tf.constant(2, tf.int64), True)),
            list(_dataset(reverb, client, max_samples=3).map(lambda sample: sample.data.obs[1]).batch(2)),
            _without_keys(_dataset(reverb, client, rate_limiter_timeout_ms=500).batch(3)),
            list(_dataset(reverb, client, rate_limiter_timeout_ms=0)),
        ]


def each_iterator_counts_its_own_samples(reverb):
    with serving(reverb, _queue(reverb)) as client:
        _fill(client, 6)
        dataset = _dataset(reverb, client, max_samples=2).map(lambda sample: sample.info.priority)
        return [list(dataset), list(dataset.repeat(2))]


def batch_larger_than_the_queue(reverb):
    with serving(reverb, _queue(reverb, 3)) as client:
        producer = threading.Thread(target=_fill, args=(client, 16))
        producer.start()
        batches = [batch.info.priority for batch in _dataset(reverb, client, max_samples=16).batch(8)]
        producer.join()
        return batches


def inside_interleave(reverb):
    with serving(reverb, _queue(reverb)) as client:
        _fill(client, 16)

        def interleaved(finish):
            def make(_):
                return finish(_dataset(reverb, client, max_samples=4))

            return tf.data.Dataset.range(2).interleave(make, 2, num_parallel_calls=2, deterministic=False)

        results = []
        for dataset in (interleaved(lambda d: d.batch(2, True)), interleaved(lambda d: d).batch(4)):
            batches = [batch.data.obs.numpy() for batch in dataset]
            results.append([[list(each.shape) for each in batches], np.sort(np.concatenate(batches), axis=0)])
        return results


def addresses_as_tensors_and_ragged_items(reverb):
    with serving(reverb) as client:
        with client.trajectory_writer(4) as writer:
            for step in range(4):
                writer.append(step)
                for _ in range(3):
                    writer.create_item("q", 1.0, writer.history[:])

        def make(address, count):
            return reverb.TrajectoryDataset(
                address, tf.constant("q"), tf.int64, tf.TensorShape([None]), 1, max_samples=count
            )

        addresses = tf.data.Dataset.from_tensors(client.server_address)
        return [
            [sample.data for sample in make(tf.constant(client.server_address), 3).batch(3)],
            [sample.data for sample in addresses.flat_map(lambda address: make(address, 4)).padded_batch(4)],
            refusal(list, make(client.server_address, 4).batch(4)),
        ]


def timesteps(reverb):
    with serving(reverb, reverb.Table.queue("q", 100, signature={"x": tf.TensorSpec([], tf.int64)})) as client:
        with client.writer(3) as writer:
            for step, length in enumerate([0, 0, 3, 2, 1, 3, 3, 2, 1]):
                writer.append(step)
                if length:
                    writer.create_item("q", length, step)

        def make(count):
            return reverb.TimestepDataset.from_table_signature(client.server_address, "q", 1, max_samples=count)

        return [_without_keys(make(2)), _without_keys(make(5).batch(4))]


def refused_datasets(reverb):
    scalar = tf.TensorShape([])
    with serving(reverb, _queue(reverb), table(reverb)) as client:
        address = client.server_address
        client.insert(1, {"t": 1.0})
        options = [
            {"num_workers_per_iterator": 0},
            {"max_samples_per_stream": -2},
            {"rate_limiter_timeout_ms": -2},
            {"max_samples": 0},
        ]

        def read(name, dtypes, shapes, kind=reverb.TrajectoryDataset):
            return refusal(lambda: next(iter(kind(address, name, dtypes, shapes, 1))))

        return [
            [refusal(_dataset, reverb, client, **option) for option in options],
            refusal(reverb.TrajectoryDataset, address, "q", tf.int64, scalar, 0),
            refusal(reverb.TrajectoryDataset, address, "q", (tf.int64,), (scalar, scalar), 1),
            [refusal(reverb.TrajectoryDataset.from_table_signature, address, name, 1) for name in ("t", "absent")],
            read("absent", tf.int64, scalar),
            read("q", tf.int64, scalar),
            read("q", (tf.int64, tf.string), (scalar, scalar)),
            read("t", tf.int64, scalar),
            read("t", tf.int32, tf.TensorShape([1])),
            read("t", (tf.int64, tf.int64), (scalar, scalar), reverb.TimestepDataset),
            read("t", tf.int64, scalar, reverb.TimestepDataset),
        ]


def tf_client(reverb):
    with serving(reverb, table(reverb), reverb.Table.queue("q", 10)) as client:
        ops = reverb.TFClient(client.server_address)
        tables, priorities = tf.constant(["t", "q"]), tf.constant([2.0, 3.0], tf.float64)

        def round_trip():
            ops.insert([tf.constant([1, 2], tf.int8), tf.constant("a")], tables, priorities)
            first = ops.sample("t", {"a": tf.int8, "b": tf.string})
            ops.update_priorities("t", first.info.key[None], tf.constant([5.0], tf.float64))
            return first, ops.sample("t", [tf.int8, tf.string])

        results = []
        for run in (round_trip, tf.function(round_trip)):
            client.reset("t")
            results.append(_without_keys(run()))
        keys = tf.constant([2**40], tf.uint64)
        return [
            results,
            drain(client),
            refusal(ops.sample, "absent", [tf.int8]),
            refusal(tf.function(lambda: ops.sample("absent", [tf.int8]))),
            refusal(ops.sample, "t", [tf.int32, tf.string]),
            refusal(ops.update_priorities, "t", keys, priorities),
            refusal(ops.insert, [tf.constant(1)], tables, priorities[:1]),
            refusal(ops.insert, [tf.constant(1)], tables, tf.cast(priorities, tf.float32)),
            refusal(ops.insert, [tf.constant(1)], tf.constant(["absent"]), priorities[:1]),
        ]


def graph_mode_sessions(reverb):
    with serving(reverb, _queue(reverb)) as client, tf.Graph().as_default():
        _fill(client, 3)
        once = _dataset(reverb, client, max_samples=1).make_one_shot_iterator().get_next()
        batches = _dataset(reverb, client).batch(2).make_initializable_iterator()
        batch = batches.get_next()
        with tf.compat.v1.Session() as session:
            results = [session.run(once).data.obs, refusal(session.run, once)]
            session.run(batches.initializer)
            results.append(session.run(batch).data)
            threading.Timer(0.5, session.close).start()
            return [*results, outcome(session.run, batch)]
