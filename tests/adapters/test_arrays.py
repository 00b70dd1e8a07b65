"""The client takes the arrays, dtypes and specs of torch, TensorFlow and JAX."""

import ml_dtypes
import numpy as np
import pytest

import replay_core as rc
from tests.core.support import priorities


def torch_array(values, dtype):
    import torch

    return torch.tensor(values, dtype=getattr(torch, dtype), requires_grad="float" in dtype)


def tf_array(values, dtype):
    import tensorflow as tf

    return tf.constant(values, getattr(tf, dtype))


def jax_array(values, dtype):
    import jax.numpy as jnp

    return jnp.array(values, getattr(jnp, dtype))


each_framework = pytest.mark.parametrize("array", [torch_array, tf_array, jax_array])


@each_framework
def test_arrays_keep_their_dtype(serve, array):
    values = {"bfloat16": [[0.5, 3]] * 2, "float16": [1.5, 2], "uint8": [255, 0], "bool": [True, False]}
    client = serve(rc.Table("t", 10))
    data = {dtype: array(each, dtype) for dtype, each in values.items()}
    info, stored = client.get("t", client.insert("t", data, priorities=array([0.5, 2], "bfloat16")))
    assert {each.dtype.name: each.tolist() for each in stored.values()} == values
    assert info.priority.tolist() == [0.5, 2]


@each_framework
def test_arrays_serve_as_a_signature_and_are_cast_to_one(array):
    signature = {"narrow": array([0, 0], "bfloat16"), "wide": ((), array(0, "float32").dtype)}
    with rc.local([rc.Table("t", 10, signature=signature)]) as client:
        keys = client.insert("t", {"narrow": array([[1, 2]], "float32"), "wide": array([0.5], "bfloat16")})
        data = client.get("t", keys).data
    assert (data["narrow"].dtype, data["narrow"].tolist()) == (ml_dtypes.bfloat16, [[1, 2]])
    assert (data["wide"].dtype, data["wide"].tolist()) == (np.float32, [0.5])


@each_framework
def test_a_loader_takes_priorities_and_keys_of_any_framework(serve, array):
    client = serve(rc.Table("t", 10))
    keys = client.insert("t", np.zeros(2))
    words = np.stack([keys >> 32, keys], axis=-1).astype(np.uint32)
    given = array(words, "uint32") if array is jax_array else array(keys, "int64")
    with client.loader("t", 1) as loader:
        for update, expected in ((array([3, 4], "bfloat16"), [3, 4]), (array(5, "float32"), [5, 5]), (6, [6, 6])):
            loader.update_priorities(given, update)
            loader.flush()
            assert priorities(client, keys) == expected


def test_a_loader_does_not_wait_for_a_jax_array_nor_lose_a_donated_one():
    import jax
    import jax.numpy as jnp

    def slow(x):
        matrix = jax.lax.fori_loop(0, 30, lambda _, m: jnp.tanh(m @ m), jnp.ones((400, 400)) * x[0, 0])
        return x + matrix[0, 0].astype(x.dtype) - 1

    with rc.local([rc.Table("t", 10)]) as client, client.loader("t", 1) as loader:
        keys = client.insert("t", np.zeros(2))
        words = jnp.array(np.stack([keys >> 32, keys], axis=-1).astype(np.uint32))
        loader.update_priorities(jax.jit(slow)(words), 7)
        loader.flush()
        assert priorities(client, keys) == [7, 7]
        values = jax.jit(slow)(jnp.array([[2.0], [3.0]]))
        loader.update_priorities(keys, values)
        jax.jit(lambda x: x * 0, donate_argnums=0)(values)
        loader.flush()
        assert priorities(client, keys) == pytest.approx([2, 3])


def test_tensorflow_text_and_specs(serve):
    import tensorflow as tf

    signature = {"text": tf.TensorSpec((), tf.string), "steps": tf.TensorSpec((None, 1), tf.int32)}
    client = serve(rc.Table("t", 10, signature=signature))
    keys = client.insert("t", {"text": tf.constant([b"a\0", b""]), "steps": tf.Variable([[[1]], [[2]]])})
    data = client.get("t", keys).data
    assert (data["text"].tolist(), data["steps"].tolist()) == ([b"a\0", b""], [[[1]], [[2]]])
