"""What the datasets promise beyond Reverb's: fresh batches, one request each, nothing lost, no hang."""

import gc
import threading

import numpy as np
import pytest
import tensorflow as tf

import replay_core as rc
import replay_reverb as reverb
from replay_reverb._datasets import reader
from tests.reverb.oracle.support import drain, serving, table
from tests.reverb.support import SCALAR, dataset, fill, graph_of, keep, queue, threaded_ops


def in_interleave(client):
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    interleaved = tf.data.Dataset.range(3).interleave(lambda _: dataset(client, "t").batch(8), cycle_length=3)
    return interleaved.with_options(options)


PIPELINES = {
    "batch": lambda client: dataset(client, "t").batch(8),
    "map, batch, map": lambda client: dataset(client, "t").map(keep).batch(8, drop_remainder=True).map(keep),
    "interleave": in_interleave,
    "filter, batch": lambda client: dataset(client, "t").filter(lambda sample: True).batch(8),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_the_very_next_batch_reflects_an_update(pipeline):
    prioritized = table(reverb, sampler=reverb.selectors.Prioritized(1), signature=SCALAR)
    with serving(reverb, prioritized) as client, rc.connect(client.server_address) as native:
        fill(client, "t", [1, 0])
        keys = native.keys("t").tolist()
        built = PIPELINES[pipeline](client)
        assert not threaded_ops(built)
        batches = built.as_numpy_iterator()
        for wanted in (0, 1, 0, 1):
            client.mutate_priorities("t", {keys[wanted]: 1.0, keys[1 - wanted]: 0.0})
            assert next(batches).data.tolist() == [wanted] * 8
        assert native.info("t").num_sampled == 32


@pytest.mark.parametrize("make", [PIPELINES["batch"], PIPELINES["map, batch, map"], in_interleave])
def test_a_batch_is_one_request(make, requests):
    with serving(reverb, table(reverb, signature=SCALAR)) as client:
        fill(client, "t", [1] * 5)
        batches = iter(make(client))
        gc.collect()  # the pipeline's Python functions must outlive the objects that built it
        assert [next(batches).data.shape for _ in range(4)] == [(8,)] * 4
    assert requests == [8] * 4


def test_a_batch_of_timesteps_is_one_request_once_the_length_is_known(requests):
    with serving(reverb, table(reverb, signature=SCALAR)) as client:
        with client.writer(4) as writer:
            writer.append_sequence(np.arange(4))
            writer.create_item("t", 4, 1.0)
        batches = iter(reverb.TimestepDataset.from_table_signature(client.server_address, "t", 1).batch(12))
        assert [next(batches).data.numpy().tolist() for _ in range(3)] == [[0, 1, 2, 3] * 3] * 3
    assert requests == [1, 2, 3, 3]


def test_a_queue_keeps_all_that_was_not_handed_over():
    with serving(reverb, queue()) as client:
        fill(client, "q", [1] * 100)
        batches = iter(dataset(client, "q").batch(8))
        assert np.concatenate([next(batches).data for _ in range(3)]).tolist() == list(range(24))
        del batches
        assert np.ravel(drain(client)).tolist() == list(range(24, 100))


@pytest.mark.parametrize("end", [{"rate_limiter_timeout_ms": 50}, {"max_samples": 10}])
def test_a_dropped_remainder_stays_in_its_queue(end):
    with serving(reverb, queue()) as client:
        fill(client, "q", [1] * 10)
        assert len(list(dataset(client, "q", **end).batch(4, drop_remainder=True))) == 2
        assert np.ravel(drain(client)).tolist() == [8, 9]


def test_a_batch_beyond_the_limiters_range_comes_in_pieces():
    limiter = reverb.rate_limiters.SampleToInsertRatio(3, 2, 4)
    with serving(reverb, table(reverb, limiter=limiter, signature=SCALAR)) as client:
        producer = threading.Thread(target=fill, args=(client, "t", [1] * 12))
        producer.start()
        assert [len(batch.data) for batch in dataset(client, "t", max_samples=32).batch(8)] == [8] * 4
        producer.join()


def test_a_map_may_make_ragged_items_equal():
    with serving(reverb) as client:
        for size in (1, 2, 3):
            client.insert(np.ones(size, np.int64), {"q": 1.0})
        ragged = reverb.TrajectoryDataset(client.server_address, "q", tf.int64, tf.TensorShape([1, None]), 1)
        assert next(iter(ragged.map(lambda sample: tf.reduce_sum(sample.data)).batch(3))).numpy().tolist() == [1, 2, 3]


def test_a_batch_of_ragged_items_names_their_shapes():
    with serving(reverb) as client:
        for size in (1, 2):
            client.insert(np.ones(size, np.int64), {"q": 1.0})
        ragged = reverb.TrajectoryDataset(client.server_address, "q", tf.int64, tf.TensorShape([1, None]), 1)
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"shapes \[\(1, 1\)\] and \[\(1, 2\)\]"):
            next(iter(ragged.batch(2)))


@pytest.mark.timeout(120)
@pytest.mark.filterwarnings("ignore:a parallel interleave")
def test_an_iterator_whose_threads_wait_can_be_dropped():
    with serving(reverb, queue()) as client:
        fill(client, "q", [1] * 4)
        before = set(reader.readers)
        parallel = tf.data.Dataset.range(3).interleave(lambda _: dataset(client, "q").batch(4), 3, None, 3, False)
        batches = iter(parallel.prefetch(2))
        assert next(batches).data.numpy().tolist() == [0, 1, 2, 3]
        assert set(reader.readers) - before
        del batches
        gc.collect()
        assert not set(reader.readers) - before


def test_dtypes_and_shapes_may_differ_in_their_sequences_but_not_in_their_names():
    with serving(reverb) as client:
        rows = reverb.TrajectoryDataset(client.server_address, "q", [tf.int8], (tf.TensorShape([2]),), 1)
        assert rows.element_spec.data == (tf.TensorSpec([2], tf.int8),)
        with pytest.raises(ValueError, match="same nested structure"):
            reverb.TrajectoryDataset(client.server_address, "q", {"a": tf.int8}, {"b": tf.TensorShape([])}, 1)


def test_an_unknown_table_is_named():
    with serving(reverb) as client, pytest.raises(tf.errors.NotFoundError, match="replay_table/absent does not exist"):
        next(iter(reverb.TrajectoryDataset(client.server_address, "absent", tf.int64, tf.TensorShape([]), 1)))


ROW_MAPS = {
    "repeat": (
        lambda sample: (tf.repeat(sample.info.key, [2]), tf.repeat(sample.info.priority, [2])),
        True,
    ),
    "constant and nest": (lambda sample: {"a": tf.stack([sample.data * 2, 7]), "b": (), "c": tf.constant(1.5)}, True),
    "slice by value": (lambda sample: tf.constant([5, 6, 7, 8, 9])[sample.data], None),
    "reduction": (lambda sample: tf.reduce_sum(tf.stack([sample.data, sample.data])), False),
}


@pytest.mark.parametrize("name", ROW_MAPS)
def test_a_map_gives_the_same_whether_it_runs_on_rows_or_on_their_batch(name):
    function, runs_on_batches = ROW_MAPS[name]
    with serving(reverb, queue()) as client:
        fill(client, "q", [1, 2, 3, 4, 5])
        pipeline = dataset(client, "q", max_samples=5).map(lambda sample: (sample, function(sample))).batch(3)
        ops = {node.op for each in graph_of(pipeline).library.function for node in each.node_def}
        ops |= {node.op for node in graph_of(pipeline).node}
        assert runs_on_batches in (None, "UnbatchDataset" not in ops)
        batches = list(pipeline)
    assert [batch[0].data.numpy().tolist() for batch in batches] == [[0, 1, 2], [3, 4]]
    for batch in batches:
        for row in range(len(batch[0].data)):
            sample, result = tf.nest.map_structure(lambda column, row=row: column[row], batch)
            tf.nest.map_structure(np.testing.assert_array_equal, result, function(sample))
