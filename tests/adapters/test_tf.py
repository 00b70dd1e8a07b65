import gc

import numpy as np
import pytest
import tensorflow as tf

import replay_core as rc
import replay_tf
from tests.adapters.tables import (
    BLOBS,
    TEXTS,
    Pair,
    every_kind,
    insert_ragged,
    numbered,
    prioritized,
    ragged_table,
)

READERS = {
    "dataset": lambda *arguments, **options: next(iter(replay_tf.replay_dataset(*arguments, **options))),
    "op": replay_tf.sample,
    "graph": lambda *arguments, **options: tf.function(lambda: replay_tf.sample(*arguments, **options))(),
}


@pytest.fixture
def client():
    with rc.local([prioritized()]) as client:
        yield client


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_fields_keep_their_dtype_and_nesting(serve, read):
    client = serve(rc.Table.queue("t", 3))
    keys = client.insert("t", every_kind())
    info, data = read(client, "t", 3)
    assert type(info) is rc.SampleInfo and info.key.numpy().tolist() == keys.tolist()
    assert type(data["pair"]) is Pair and [each.dtype for each in data["pair"]] == [tf.uint8, tf.bool]
    assert [each.dtype for each in data["halves"]] == [tf.float16, tf.bfloat16]
    assert [each.numpy().tolist() for each in data["halves"]] == [[0, 0.5, 1]] * 2
    assert data["deep"]["nothing"] is None and data["deep"]["pixels"].numpy().ravel().tolist() == list(range(12))
    assert [text.decode() for text in data["text"].numpy()] == TEXTS and data["blob"].numpy().tolist() == BLOBS


def test_epochs_carry_every_kind_of_field(client):
    client.insert("t", every_kind())
    ((_, data),) = replay_tf.replay_dataset(client, "t", 3, epochs=1)
    order = data["id"].numpy()
    assert [text.decode() for text in data["text"].numpy()] == [TEXTS[i] for i in order]
    assert data["blob"].numpy().tolist() == [BLOBS[i] for i in order]
    assert data["halves"][1].numpy().tolist() == (order / 2).tolist()


def test_items_of_different_lengths_are_padded():
    with rc.local([ragged_table()]) as client:
        dataset = replay_tf.replay_dataset(client, "t", 2, num_batches=2)
        insert_ragged(client, [1, 3, 2, 1])
        assert dataset.element_spec.data["steps"] == tf.TensorSpec((2, None), tf.float32)
        assert [data["steps"].numpy().tolist() for _, data in dataset] == [[[1, 0, 0], [1, 1, 1]], [[1, 1], [1, 0]]]


@pytest.mark.parametrize(
    ("size", "options", "shape"),
    [(4, {}, [4]), ((2, 4), {}, [2, 4]), (4, {"epochs": 1}, [None]), (4, {"epochs": 1, "drop_last": True}, [4])],
)
def test_static_shapes(client, size, options, shape):
    numbered(client, 10)
    info, data = replay_tf.replay_dataset(client, "t", size, **options).element_spec
    assert info.key == tf.TensorSpec(shape, tf.int64) and data == {"x": tf.TensorSpec(shape, tf.int32)}


def test_an_empty_table_needs_a_signature(client):
    with pytest.raises(rc.SignatureError, match="signature="):
        replay_tf.replay_dataset(client, "t", 2)
    dataset = replay_tf.replay_dataset(client, "t", 2, signature={"x": tf.TensorSpec((), tf.int32)})
    numbered(client, 1, start=4)
    assert next(dataset.as_numpy_iterator()).data["x"].tolist() == [4, 4]


@pytest.mark.parametrize("reader", ["dataset", "graph"])
@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ({"x": ((3,), "int32")}, r"data/x is int32 of shape \(2,\)"),
        ({"x": ((), "float32")}, "makes it float32"),
        ({"y": ((), "int32")}, "data/y is missing from the table"),
    ],
)
def test_a_wrong_signature_is_named(client, reader, signature, message):
    numbered(client, 1)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        READERS[reader](client, "t", 2, signature=signature)


@pytest.mark.parametrize("source", ["iterator", "op", "unrolled op"])
def test_steps_within_one_graph_are_fresh(serve, source):
    client = serve(prioritized())
    numbered(client, 8)
    iterator = iter(replay_tf.replay_dataset(client, "t", 1))

    @tf.function
    def train():
        seen = tf.zeros(8, tf.int32)
        for _ in range(8) if source == "unrolled op" else tf.range(8):
            info, data = next(iterator) if source == "iterator" else replay_tf.sample(client, "t", 1)
            replay_tf.update_priorities(client, "t", info.key, 0.0)
            seen += tf.one_hot(data["x"][0], 8, dtype=tf.int32)
        return seen

    assert train().numpy().tolist() == [1] * 8


@pytest.mark.parametrize("jit_compile", [False, True])
def test_keras_fit_reads_nothing_ahead(jit_compile):
    with rc.local([rc.Table.queue("t", 100)]) as client:
        client.insert("t", {"x": np.ones((100, 1), np.float32)})
        dataset = replay_tf.replay_dataset(client, "t", 4).map(lambda b: (b.data["x"], b.data["x"], b.info.weight))
        model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=jit_compile)
        model.fit(dataset, steps_per_epoch=3, shuffle=False, verbose=0)
        assert client.info("t").size == 88


def over(count=1):
    return tf.data.Dataset.range(count)


def in_version_1(dataset):
    return tf.compat.v1.data.Dataset.range(1).flat_map(lambda _: dataset)


NESTED = {
    "flat_map": lambda make, made: over().flat_map(lambda _: made),
    "interleave": lambda make, made: over(2).interleave(lambda _: made, cycle_length=2).map(tf.identity),
    "made inside": lambda make, made: over(9).flat_map(map_func=lambda _: make().take(2)),
    "twice": lambda make, made: over().flat_map(lambda _: over().interleave(lambda _: made)),
    "version 1, twice": lambda make, made: in_version_1(in_version_1(made)),
    "elements": lambda make, made: tf.data.Dataset.from_tensor_slices([made, make()]).interleave(lambda each: each),
    "element": lambda make, made: tf.data.Dataset.from_tensors(made).flat_map(lambda each: each),
}


@pytest.mark.parametrize("nest", NESTED.values(), ids=NESTED)
def test_a_nested_dataset_takes_only_the_items_that_are_asked_for(nest):
    with rc.local([rc.Table.queue("t", 20)]) as client:
        numbered(client, 20)

        def make():
            return replay_tf.replay_dataset(client, "t", 1).map(lambda batch: batch.data["x"][0])

        dataset = nest(make, make())
        assert dataset.options().experimental_optimization.inject_prefetch is False
        gc.collect()
        items = dataset.as_numpy_iterator()
        assert [next(items) for _ in range(3)] == [0, 1, 2]
        del items  # which waits for a read that is under way
        assert client.info("t").size == 17


def test_other_pipelines_keep_their_options_and_autograph():
    def inner(number):
        count = tf.constant(1, tf.int64)
        if number > 0:  # on a tensor, which needs AutoGraph
            count += 1
        return over(count)

    dataset = over(2).flat_map(inner)
    assert dataset.options() == tf.data.Options() and list(dataset.as_numpy_iterator()) == [0, 0, 1]


def test_eager_draws_follow_their_own_arguments():
    with rc.local([prioritized("a"), prioritized("b")]) as client:
        numbered(client, 1, table="a")
        numbered(client, 1, table="b", start=1)
        mix = {"a": 1, "b": 1}
        assert replay_tf.sample(client, mix).data["x"].numpy().tolist() == [0, 1]
        assert replay_tf.sample(client, {"b": 1, "a": 1}).data["x"].numpy().tolist() == [1, 0]
        mix["a"] = 2
        assert replay_tf.sample(client, mix).data["x"].numpy().tolist() == [0, 0, 1]
        for name in ("epochs", "veiw"):
            with pytest.raises(TypeError, match=name):
                replay_tf.sample(client, mix, **{name: 1})


def test_an_op_under_xla_is_refused_with_a_cure_that_works(client):
    numbered(client, 4)
    dataset = replay_tf.replay_dataset(client, "t", 64).map(lambda batch: batch.info.key)

    class Learner(tf.keras.Model):
        def call(self, keys):
            return tf.cast(keys, tf.float32)

        def train_step(self, keys):
            compiled = tf.function(lambda: tf.fill([64], 3.0), jit_compile=True)
            return {"live": replay_tf.update_priorities(client, "t", keys, compiled())}

    def fit(jit_compile):
        model = Learner()
        model.compile(jit_compile=jit_compile)
        model.fit(dataset, steps_per_epoch=1, shuffle=False, verbose=0)

    with pytest.raises(rc.InvalidInputError, match=r"replay_tf\.update_priorities .* jit_compile=False"):
        fit(jit_compile=True)
    fit(jit_compile=False)
    assert client.get("t", client.keys("t")).info.priority.tolist() == [3] * 4
    with pytest.raises(Exception, match=r"replay_tf\.sample calls Python"):  # AutoGraph wraps it in a class of its own
        tf.function(lambda: replay_tf.sample(client, "t", 1), jit_compile=True)()


@pytest.mark.parametrize("reader", READERS)
def test_leased_items_stay_until_they_are_acknowledged(serve, reader):
    client = serve(rc.Table.queue("t", 10))
    numbered(client, 6)
    wrap = tf.function if reader == "graph" else lambda function: function
    first = READERS[reader](client, "t", 4, lease=600)
    assert client.info("t").leased == 4
    assert wrap(lambda keys: replay_tf.ack(client, "t", keys))(first.info.key[:3]) == 3
    assert wrap(lambda keys: replay_tf.renew(client, "t", keys, lease=900))(first.info.key) == 1
    assert wrap(lambda keys: replay_tf.nack(client, "t", keys))(first.info.key) == 1
    assert client.sample("t", 3).data["x"].tolist() == [3, 4, 5]
    assert client.info("t").size == 0


def test_a_batch_that_fails_its_signature_stays_in_its_queue(serve):
    client = serve(rc.Table.queue("t", 10))
    numbered(client, 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="makes it float32"):
        READERS["dataset"](client, "t", 2, signature={"x": ((), "float32")})
    assert client.sample("t", 2, timeout=0).data["x"].tolist() == [0, 1]


def test_beta_may_be_a_variable(client):
    numbered(client, 2, priorities=[1, 4])
    beta = tf.Variable(1.0)

    def least_weight():
        return tf.reduce_min(replay_tf.sample(client, "t", 64, beta=beta, normalize="table").info.weight)

    graph = tf.function(least_weight)
    assert float(graph()) == pytest.approx(0.25)
    beta.assign(0.5)
    assert float(graph()) == float(least_weight()) == pytest.approx(0.5)
    with pytest.raises(rc.InvalidInputError, match="variable"):
        replay_tf.sample(client, "t", 1, beta=lambda step: 1.0)


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "graph"])
def test_an_update_counts_live_keys_and_keeps_python_numbers_exact(client, wrap):
    keys = numbered(client, 3)
    client.delete("t", keys[:1])
    assert wrap(lambda: replay_tf.update_priorities(client, "t", keys.tolist(), [0.1, 0.2, 0.3]))() == 2
    assert client.get("t", keys[1:]).info.priority.tolist() == [0.2, 0.3]
    with pytest.raises((rc.InvalidInputError, tf.errors.InvalidArgumentError), match=r"priorities\[1\] is nan"):
        wrap(lambda: replay_tf.update_priorities(client, "t", keys, tf.constant([1, np.nan, 1])))()


def test_each_iterator_makes_its_own_pass(client):
    numbered(client, 10)
    dataset = replay_tf.replay_dataset(client, "t", 5, epochs=1, seed=3)
    first, second = np.concatenate([[a.data["x"], b.data["x"]] for a, b in zip(dataset, dataset)], axis=1).tolist()
    assert first != second and sorted(first) == sorted(second) == list(range(10))


def test_kept_batches_are_never_overwritten():
    with rc.local([rc.Table.queue("t", 40)]) as client:
        client.insert("t", np.arange(40, dtype=np.float32)[:, None].repeat(2**16, axis=1))
        kept = [data for _, data in replay_tf.replay_dataset(client, "t", 1, num_batches=40, prefetch=True)]
    assert [np.unique(data).tolist() for data in kept] == [[i] for i in range(40)]
