"""Pipelines as Acme and TF-Agents build them, with and without `install()`."""

import warnings

import numpy as np
import pytest
import tensorflow as tf

import replay_core as rc
import replay_reverb as reverb
from tests.adapters.scripts import run
from tests.reverb.oracle.support import drain, serving, table
from tests.reverb.support import SCALAR, dataset, fill, graph_of, keep, queue, threaded_ops

Dataset = tf.data.Dataset
AUTOTUNE = tf.data.AUTOTUNE


def unordered(make, count=12):
    return Dataset.range(count).interleave(make, cycle_length=count, num_parallel_calls=count, deterministic=False)


def without_determinism(elements):
    options = tf.data.Options()
    options.deterministic = False
    return elements.with_options(options)


def batch_last(rows):
    interleaved = Dataset.range(4).interleave(lambda _: rows().map(keep), 4, num_parallel_calls=AUTOTUNE)
    return without_determinism(interleaved).batch(8, drop_remainder=True)


def in_a_graph(rows):
    return tf.function(lambda: unordered(lambda _: rows().batch(8)).prefetch(4))()


def built_outside(rows):
    batches = rows().batch(8)
    return unordered(lambda _: batches)


def by_index(rows):
    return unordered(lambda index: rows().map(lambda sample: sample._replace(data=sample.data + 0 * index)).batch(8))


# Each takes a function that gives a replay dataset, and gives batches of 8.
PIPELINES = {
    "batch inside": lambda rows: unordered(lambda _: rows().batch(8, drop_remainder=True)),
    "batch inside, prefetch": lambda rows: unordered(lambda _: rows().map(keep).batch(8)).prefetch(4),
    "batch last": batch_last,
    "batch last, prefetch": lambda rows: batch_last(rows).prefetch(AUTOTUNE),
    "endless inputs": lambda rows: Dataset.from_tensors(0).repeat().interleave(lambda _: rows(), 3, 1, 3).batch(8),
    "automatic cycle": lambda rows: Dataset.range(2).interleave(lambda _: rows().batch(8), num_parallel_calls=AUTOTUNE),
    "sequential": lambda rows: Dataset.range(3).interleave(lambda _: rows().batch(8), cycle_length=3),
    "flat_map": lambda rows: Dataset.range(1).flat_map(lambda _: rows()).batch(8),
    "version 1": lambda rows: tf.compat.v1.data.Dataset.range(3).interleave(lambda _: rows(), 3, 1, 3).batch(8),
    "parallel map": lambda rows: unordered(lambda _: rows().batch(8)).map(keep, num_parallel_calls=4),
    "parallel map, batch": lambda rows: rows().map(keep, num_parallel_calls=4).batch(8, num_parallel_calls=2),
    "padded batch": lambda rows: unordered(lambda _: rows()).padded_batch(8).prefetch(2),
    "datasets as elements": lambda rows: Dataset.from_tensors(rows().batch(8)).interleave(keep, 2, 1, 2),
    "built outside": built_outside,
    "by index": by_index,
    "in a graph": in_a_graph,
}


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_each_batch_is_fresh_and_one_request(installed, requests, pipeline):
    prioritized = table(reverb, sampler=reverb.selectors.Prioritized(1), signature=SCALAR)
    with serving(reverb, prioritized) as client, rc.connect(client.server_address) as native:
        fill(client, "t", [1, 0])
        keys = native.keys("t").tolist()
        built = PIPELINES[pipeline](lambda: dataset(client, "t"))
        assert not threaded_ops(built)
        batches = built.as_numpy_iterator()
        for wanted in (0, 1, 0, 1):
            client.mutate_priorities("t", {keys[wanted]: 1.0, keys[1 - wanted]: 0.0})
            assert next(batches).data.tolist() == [wanted] * 8
    assert requests == [8] * 4


def test_without_the_patches_the_same_pipeline_has_threads(uninstalled):
    reverb.install(fresh_pipelines=False)
    with serving(reverb, queue()) as client:
        built = PIPELINES["batch inside, prefetch"](lambda: dataset(client, "q"))
        assert {"ParallelInterleaveDatasetV4", "PrefetchDataset"} <= threaded_ops(built)


@pytest.mark.parametrize("pipeline", ["batch inside, prefetch", "batch last, prefetch", "by index"])
def test_a_queue_loses_nothing(installed, pipeline):
    with serving(reverb, queue()) as client:
        fill(client, "q", [1] * 100)
        batches = PIPELINES[pipeline](lambda: dataset(client, "q")).as_numpy_iterator()
        assert np.concatenate([next(batches).data for _ in range(3)]).tolist() == list(range(24))
        del batches
        assert np.ravel(drain(client)).tolist() == list(range(24, 100))


def test_a_mix_asks_each_table_once_for_its_share(installed, requests):
    with serving(reverb, queue(400, "a"), queue(400, "b")) as client:
        fill(client, "a", [1] * 400)
        fill(client, "b", [1] * 400, start=1000)

        def mix(_):
            members = [dataset(client, "a"), dataset(client, "b")]
            return Dataset.sample_from_datasets(members, weights=[0.75, 0.25], seed=1).map(keep).batch(100)

        built = unordered(mix).prefetch(2)
        assert not threaded_ops(built)
        batches = built.as_numpy_iterator()
        values = np.array([next(batches).data for _ in range(3)])
        assert len(requests) == 6
        from_a = values < 1000
        assert values[from_a].tolist() + np.ravel(drain(client, "a")).tolist() == list(range(400))
        assert values[~from_a].tolist() + np.ravel(drain(client, "b")).tolist() == list(range(1000, 1400))
    assert 190 < from_a.sum() < 260
    assert len({tuple(row) for row in from_a}) == 3


def over_tables(client, names, **options):
    def read(name):
        return reverb.TrajectoryDataset(client.server_address, name, tf.int64, tf.TensorShape([]), 1)

    return Dataset.from_tensor_slices(names).interleave(read, len(names), num_parallel_calls=2, **options)


def test_different_tables_keep_their_turns(installed, requests):
    with serving(reverb, queue(name="a"), queue(name="b")) as client:
        fill(client, "a", [1] * 10)
        fill(client, "b", [1] * 10, start=100)
        batch = next(over_tables(client, ["a", "b"], block_length=2).batch(8).as_numpy_iterator())
    assert batch.data.tolist() == [0, 1, 100, 101, 2, 3, 102, 103]
    assert requests == [4, 4]


@pytest.mark.timeout(120)
@pytest.mark.parametrize("is_batched", [False, True])
def test_an_empty_table_does_not_hold_up_an_unordered_interleave(installed, is_batched):
    with serving(reverb, queue(name="empty"), queue()) as client:
        fill(client, "q", [1] * 10)
        rows = over_tables(client, ["empty", "q"], deterministic=False)
        elements = rows.batch(4).take(2) if is_batched else rows.take(8)
        assert np.ravel([sample.data for sample in elements]).tolist() == list(range(8))
        assert np.ravel(drain(client)).tolist() == [8, 9]


@pytest.mark.parametrize(("end", "count"), [({"max_samples": 2}, 6), ({"rate_limiter_timeout_ms": 50}, 10)])
def test_an_interleave_ends_where_its_datasets_do(installed, end, count):
    with serving(reverb, queue()) as client:
        fill(client, "q", [1] * 10)
        batches = unordered(lambda _: dataset(client, "q", **end), count=3).batch(4)
        assert np.concatenate([batch.data for batch in batches]).tolist() == list(range(count))


def test_items_of_different_lengths_keep_their_shapes_and_order(installed):
    with serving(reverb) as client:
        for size in (1, 2, 2, 3):
            client.insert(np.ones(size, np.int64), {"q": 1.0})

        def sums(_):
            ragged = reverb.TrajectoryDataset(client.server_address, "q", tf.int64, tf.TensorShape([1, None]), 1)
            return ragged.map(lambda sample: tf.reduce_sum(sample.data))

        assert next(unordered(sums).batch(4).as_numpy_iterator()).tolist() == [1, 2, 2, 3]


def test_a_parallel_interleave_whose_inputs_are_samples_keeps_their_order(installed):
    with serving(reverb, queue()) as client:
        fill(client, "q", [1] * 10)
        pairs = dataset(client, "q").interleave(lambda each: Dataset.from_tensors(each.data).repeat(2), 2, 1, 2, False)
        assert not threaded_ops(pairs)
        assert list(pairs.take(4).as_numpy_iterator()) == [0, 1, 0, 1]
        assert np.ravel(drain(client)).tolist() == list(range(2, 10))


def magnitude(sample):
    value = sample.data
    if value < 0:
        value = -value
    return value


@pytest.mark.parametrize("state", ["installed", "uninstalled"])
def test_autograph_converts_a_users_function(request, state):
    request.getfixturevalue(state)
    with serving(reverb, table(reverb, signature=SCALAR)) as client:
        fill(client, "t", [1], start=-3)
        rows = dataset(client, "t")
        pipelines = [
            rows.map(magnitude).batch(2),
            rows.map(magnitude, num_parallel_calls=2).batch(2),
            rows.batch(2).unbatch().map(magnitude).batch(2),
            Dataset.range(2).interleave(lambda _: dataset(client, "t").map(magnitude).batch(2)),
        ]
        assert [next(each.as_numpy_iterator()).tolist() for each in pipelines] == [[3, 3]] * 4


def test_a_map_of_rows_runs_on_one_thread_unless_it_has_state_or_control_flow(installed):
    offset = tf.Variable(1, dtype=tf.int64)
    with serving(reverb, table(reverb, signature=SCALAR)) as client:
        fill(client, "t", [1], start=-3)
        rows = dataset(client, "t").map(magnitude).map(lambda value: tf.repeat(value, [2]))
        batches = rows.map(lambda pair: pair + offset).batch(2)
        assert next(batches.as_numpy_iterator()).tolist() == [[4, 4], [4, 4]]
    maps = [node for node in graph_of(batches).node if node.op == "MapDataset"][-3:]
    assert [node.attr["use_inter_op_parallelism"].b for node in maps] == [True, False, True]


def test_a_map_is_traced_once_with_the_values_of_that_moment(installed):
    with serving(reverb, table(reverb, signature=SCALAR)) as client:
        fill(client, "t", [1])
        rows = dataset(client, "t").map(lambda sample: sample.data)
        for amount in (1, 10):
            rows = rows.map(lambda value: value + amount)  # noqa: B023
        assert next(rows.batch(2).as_numpy_iterator()).tolist() == [11, 11]


def other_pipeline(calls):
    def count_up_to(limit):
        calls.append(limit)
        if limit > 2:
            limit += 1
        return Dataset.range(limit)

    numbers = Dataset.from_tensor_slices(np.array([2, 3], np.int64)).interleave(count_up_to, 2, num_parallel_calls=2)
    numbers = numbers.map(lambda number: 2 * number, num_parallel_calls=2).flat_map(Dataset.from_tensors)
    return numbers.padded_batch(2).batch(3, num_parallel_calls=2).prefetch(4)


def ops_of(pipeline):
    return [node.op for node in graph_of(pipeline).node]


def test_other_pipelines_are_built_as_before(uninstalled):
    calls = []
    before = other_pipeline(calls)
    reverb.install()
    after = other_pipeline(calls)
    assert type(after) is type(before)
    assert ops_of(after) == ops_of(before)
    assert next(after.as_numpy_iterator()).tolist() == [[0, 0], [2, 2], [4, 6]]
    assert len(calls) == 2
    with pytest.raises(KeyError, match="absent"):
        Dataset.range(2).interleave(lambda _: {}["absent"])


def test_the_patches_can_be_turned_off(uninstalled):
    methods = dict(vars(Dataset))
    reverb.install()
    patched = dict(vars(Dataset))
    assert patched != methods
    reverb.install()
    assert dict(vars(Dataset)) == patched
    reverb.install(fresh_pipelines=False)
    reverb.install()  # as a library might
    assert dict(vars(Dataset)) == methods


def test_the_environment_can_turn_them_off(uninstalled, monkeypatch):
    methods = dict(vars(Dataset))
    monkeypatch.setenv("REPLAY_REVERB_FRESH_PIPELINES", "0")
    reverb.install()
    assert dict(vars(Dataset)) == methods


def test_tensorflow_may_be_imported_after_install():
    script = """
        import replay_reverb
        replay_reverb.install()
        import tensorflow as tf
        import reverb
        from tests.reverb.support import threaded_ops

        server = reverb.Server([reverb.Table.queue("q", 9)])
        client = server.localhost_client()
        for number in range(9):
            client.insert(number, {"q": 1.0})
        rows = reverb.TrajectoryDataset(client.server_address, "q", tf.int64, tf.TensorShape([1]), 1)
        batches = tf.data.Dataset.range(2).interleave(lambda _: rows, num_parallel_calls=2).batch(2).prefetch(4)
        assert not threaded_ops(batches)
        next(iter(batches))
        print(client.server_info()["q"].current_size)
    """
    assert run(script).strip() == "7"


def warnings_of(build):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build()
    return [each for each in caught if each.category is rc.ReplayWarning]


@pytest.mark.parametrize(
    ("pipeline", "cause"),
    [
        (PIPELINES["batch inside, prefetch"], "a parallel interleave"),
        (built_outside, "a parallel interleave"),
        (lambda rows: rows().batch(8).prefetch(2), "prefetch"),
    ],
)
def test_without_install_a_stale_pipeline_gets_one_warning(uninstalled, pipeline, cause):
    with serving(reverb, queue()) as client:
        (warning,) = warnings_of(lambda: [pipeline(lambda: dataset(client, "q")) for _ in range(2)])
    assert str(warning.message).startswith(cause)
    assert "replay_reverb.install()" in str(warning.message)
    assert warning.filename == __file__


def test_a_fresh_pipeline_gets_no_warning(uninstalled):
    with serving(reverb, queue()) as client:
        assert not warnings_of(lambda: dataset(client, "q").map(keep).batch(8))
        reverb.install()
        assert not warnings_of(lambda: PIPELINES["batch inside, prefetch"](lambda: dataset(client, "q")))


def test_zipped_tables_take_a_request_each(installed, requests):
    with serving(reverb, queue(name="a"), queue(name="b")) as client:
        fill(client, "a", [1] * 10)
        fill(client, "b", [1] * 10, start=100)
        first, second = next(Dataset.zip((dataset(client, "a"), dataset(client, "b"))).batch(2).as_numpy_iterator())
    assert [*first.data, *second.data] == [0, 1, 100, 101]
    assert requests == [2, 2]
