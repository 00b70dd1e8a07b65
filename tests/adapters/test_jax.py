import concurrent.futures
import gc
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import replay_core as rc
from replay_jax import ReplayIterator
from tests.adapters.scripts import run
from tests.adapters.tables import BLOBS, TEXTS, Pair, every_kind, insert_ragged, numbered, prioritized, ragged_table
from tests.steps.support import Counting


@pytest.fixture
def client():
    with rc.local([prioritized()]) as client:
        yield client


def test_fields_keep_their_dtype_and_nesting(serve):
    client = serve(rc.Table.queue("t", 3))
    client.insert("t", every_kind())
    info, data = next(ReplayIterator(client, "t", 3))
    assert all(isinstance(each, jax.Array) for each in (*info, data["id"], *data["pair"], *data["halves"]))
    assert type(data["pair"]) is Pair and [each.dtype for each in data["pair"]] == [jnp.uint8, jnp.bool_]
    assert [each.dtype for each in data["halves"]] == [jnp.float16, jnp.bfloat16]
    assert [each.tolist() for each in data["halves"]] == [[0, 0.5, 1]] * 2
    assert data["deep"]["nothing"] is None and data["deep"]["pixels"].ravel().tolist() == list(range(12))
    assert data["text"].tolist() == TEXTS and data["blob"].tolist() == BLOBS


def test_integers_keep_bits_that_would_be_odd_floats(client):
    words = np.array([[1, 0x7F800001, 0x80000000, 0xFFFFFFFF]], np.uint32)  # a denormal, NaNs and a negative zero
    client.insert("t", words)
    with jax.debug_nans():
        assert next(ReplayIterator(client, "t", 1)).data.tolist() == words.tolist()


def test_keys_come_through_jit_whole(client):
    (key,) = numbered(client, 1).tolist()
    keys = jax.jit(lambda batch: batch.info.key)(next(ReplayIterator(client, "t", 2)))
    assert keys.dtype == jnp.uint32 and keys.tolist() == [[key >> 32, key & 0xFFFFFFFF]] * 2
    assert client.update_priorities("t", keys[:1], jnp.ones(1)) == 1


@pytest.mark.parametrize("value", [np.int64(2**40 + 1), np.int64(-(2**31) - 1), np.uint64(2**32)])
def test_an_integer_that_jax_would_cut_is_refused(client, value):
    client.insert("t", {"id": np.array([value])})
    with pytest.raises(rc.InvalidInputError, match=rf"data\['id'\] holds {value}.*jax_enable_x64"):
        next(ReplayIterator(client, "t", 1))
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64():
        assert next(ReplayIterator(client, "t", 1)).data["id"].tolist() == [value]


def test_transform_runs_on_the_host(client):
    client.insert("t", {"text": np.array(["abc"], object)})

    def lengths(batch):
        return batch._replace(data=np.vectorize(len)(batch.data["text"]))

    assert jax.jit(lambda batch: batch.data.sum())(next(ReplayIterator(client, "t", 2, transform=lengths))) == 6
    with pytest.raises(rc.InvalidInputError, match="must return a Batch"):
        next(ReplayIterator(client, "t", 2, transform=lambda batch: batch.data))


def test_new_lengths_compile_nothing(caplog):
    with rc.local([ragged_table()]) as client, ReplayIterator(client, "t", 1) as batches:
        insert_ragged(client, range(1, 13))
        assert [next(batches).data["steps"].shape for _ in range(2)] == [(1, 1), (1, 2)]
        with jax.log_compiles():
            assert [next(batches).data["steps"].tolist() for _ in range(10)] == [[[1] * n] for n in range(3, 13)]
            assert "Compiling" not in caplog.text
            jax.jit(lambda: 1)()
            assert "Compiling" in caplog.text


@pytest.mark.parametrize("width", [16, 2**15, 2**16])
def test_kept_batches_are_never_overwritten(width):
    with rc.local([rc.Table.queue("t", 40)]) as client:
        client.insert("t", np.arange(40, dtype=np.float32)[:, None].repeat(width, axis=1))
        kept = [data for _, data in ReplayIterator(client, "t", 1, num_batches=40, prefetch=True)]
    gc.collect()
    assert [np.unique(data).tolist() for data in kept] == [[i] for i in range(40)]


def test_many_updates_in_one_scan(client):
    keys = numbered(client, 5)

    @jax.jit
    def train(batch):
        return jax.lax.scan(lambda steps, minibatch: (steps + 1, minibatch.data["x"] + 1.0), 0, batch)

    with ReplayIterator(client, "t", (20, 256)) as batches:
        batch = next(batches)
        steps, priorities = train(batch)
        batches.update_priorities(batch.info.key, priorities)
    assert steps == 20 and batch.info.key.shape == (20, 256, 2)
    assert client.get("t", keys).info.priority.tolist() == [1, 2, 3, 4, 5]


def test_max_lag_skips_only_the_last_updates(client):
    numbered(client, 1)
    seen = []
    with ReplayIterator(client, "t", 1, max_lag=2) as batches:
        for step in range(2, 8):
            info, _ = next(batches)
            seen.append(int(info.priority[0]))
            batches.update_priorities(info.key, jnp.full(1, step, jnp.float32))
    assert seen == [1, 1, 1, 2, 3, 4]
    assert client.sample("t", 1).info.priority == 7


def test_a_batch_and_its_priorities_may_be_donated(client):
    keys = numbered(client, 1)
    with ReplayIterator(client, "t", 4) as batches:
        batch, priorities = next(batches), jnp.full(4, 3.0)
        batches.update_priorities(batch.info.key, priorities)
        jax.block_until_ready(
            jax.jit(lambda *all: jax.tree.map(jnp.zeros_like, all), donate_argnums=(0, 1))(batch, priorities)
        )
    assert client.get("t", keys).info.priority == 3


@pytest.mark.parametrize("setting", [jax.disable_jit, lambda: jax.transfer_guard("disallow")])
def test_debugging_settings_change_nothing(client, setting):
    keys = numbered(client, 1, start=2)
    with setting(), ReplayIterator(client, "t", 2) as batches:
        batch = next(batches)
        batches.update_priorities(batch.info.key, batch.data["x"])
    assert client.get("t", keys).info.priority == 2
    assert isinstance(batch.data["x"], jax.Array) and batch.data["x"].tolist() == [2, 2]


def test_a_resumed_iterator_keeps_its_place(client):
    numbered(client, 10)
    first, second = (ReplayIterator(client, "t", 4, epochs=2) for _ in range(2))
    next(first)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.step == 1
    assert [batch.data["x"].tolist() for batch in second] == [batch.data["x"].tolist() for batch in first]


@pytest.mark.parametrize("device", jax.local_devices()[:2], ids=str)
def test_an_update_that_the_device_still_computes_arrives_before_the_next_batch(client, device):
    """It runs on JAX's default platform, so on a GPU or TPU where there is one."""
    numbered(client, 1)
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, y: y @ y / 256, jnp.ones((256, 256)))[0, :1] + x)
    with ReplayIterator(client, "t", 1, sharding=device) as batches, jax.transfer_guard("disallow"):
        infos = []
        for info, _ in itertools.islice(batches, 4):
            infos.append(info)
            batches.update_priorities(info.key, slow(info.priority))
    assert [info.priority.tolist() for info in infos] == [[1], [2], [3], [4]]
    assert infos[0].key.devices() == {device}


def test_a_slow_step_is_not_waited_for(client):
    keys = numbered(client, 1)
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, y: y @ y / 512, x)[0, :1] * 3)
    with ReplayIterator(client, "t", 1) as batches:
        batch, priorities = next(batches), slow(jnp.ones((512, 512)))
        was_ready = priorities.is_ready()  # JAX 0.4 computes it during the call
        batches.update_priorities(batch.info.key, priorities)
        assert priorities.is_ready() == was_ready
        assert client.get("t", keys).info.priority == 3


def test_batches_of_steps_are_whole_and_their_own_on_any_thread(client):
    """These are drawn into one set of arrays, again and again."""
    Counting(client).step(500)
    batches = ReplayIterator(client, "t", 64)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        kept = list(pool.map(lambda _: next(batches), range(200)))
    assert len({np.asarray(data["action"]).tobytes() for _, data in kept}) == batches.step == 200
    for info, data in kept:
        assert client.get("t", info.key).data["action"].tolist() == data["action"].tolist()


def test_a_short_last_batch_and_a_change_of_x64_arrive_whole(client):
    client.insert("t", {"x": np.arange(5)})
    batches = ReplayIterator(client, "t", 2, epochs=2)
    seen = [next(batches).data["x"] for _ in range(4)]
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64():
        seen += [data["x"] for _, data in batches]
    assert [(len(x), x.dtype.itemsize) for x in seen] == [(2, 4), (2, 4), (1, 4), (2, 4), (2, 8), (1, 8)]
    assert sorted(np.concatenate(seen)) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


def test_sharding_over_several_devices():
    run(
        """
        import jax, numpy as np, pytest, replay_core as rc
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        from replay_core.loader.updates import _start_jax_copy
        from replay_jax import ReplayIterator
        from tests.adapters.tables import prioritized, settle

        mesh = Mesh(np.array(jax.devices()), ("rows",))
        rows, minibatches = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["rows"], [None, "rows"]))
        with rc.local([prioritized()]) as embedded, rc.Server([prioritized()]) as server:
            remote, other = (rc.connect(server.address, same_host=False) for _ in range(2))
            for client, updater in ((embedded, embedded), (remote, other)):
                keys = client.insert("t", {"x": np.arange(2), "big": np.arange(2.0)[:, None].repeat(2**13, 1)})
                for size, sharding, part in ((8, rows, (2,)), ((3, 8), minibatches, (3, 2))):
                    updater.update_priorities("t", keys, [1, 0])
                    with ReplayIterator(client, "t", size, sharding=sharding, prefetch=True) as batches:
                        for wanted in (0, 1, 0):
                            batch = next(batches)
                            for leaf in jax.tree.leaves(batch):
                                assert [s.data.shape[: len(part)] for s in leaf.addressable_shards] == [part] * 4
                            assert all((np.asarray(leaf) == wanted).all() for leaf in batch.data.values())
                            settle(client)
                            updater.update_priorities("t", keys, [wanted, 1 - wanted])
                        batches.update_priorities(batch.info.key, batch.info.weight * 5)
                    assert client.get("t", keys).info.priority.tolist() == [5, 1]

            half = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("rows",)), PartitionSpec("rows"))
            with getattr(jax, "set_mesh", lambda mesh: mesh)(mesh), jax.transfer_guard("disallow"):
                with ReplayIterator(embedded, "t", 8, sharding=half) as batches:
                    info, data = next(batches)
                    assert info.key.sharding == data["big"].sharding == half
                    batches.update_priorities(info.key, info.weight)
                    _start_jax_copy(info.weight)  # as for an update that is still being computed

            last = jax.devices()[3]
            batch = next(ReplayIterator(embedded, "t", 8, sharding=last))
            assert all(leaf.devices() == {last} for leaf in jax.tree.leaves(batch))
            with pytest.raises(rc.InvalidInputError, match=r"shape \\(6,\\)"):
                ReplayIterator(embedded, "t", 6, sharding=rows)
            with pytest.raises(rc.InvalidInputError, match="drop_last"):
                next(ReplayIterator(embedded, "t", 4, sharding=rows, epochs=1))
            with pytest.raises(rc.InvalidInputError, match="sharding must be"):
                ReplayIterator(embedded, "t", 4, sharding="rows")
        """,
        XLA_FLAGS="--xla_force_host_platform_device_count=4",
        JAX_PLATFORMS="cpu",
        PYTHONWARNINGS="error::DeprecationWarning:replay_jax._transfer",
    )
