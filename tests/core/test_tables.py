"""The client's calls, on examples."""

import gc
import math
import pickle
import weakref

import numpy as np
import pytest
from scipy import stats

import replay_core as rc
from tests.core.support import LONG, contents, in_thread, numbers, priorities


def prioritized(max_size=100, exponent=1.0, **options):
    return rc.Table("t", max_size, sampler=rc.Prioritized(exponent), **options)


@pytest.mark.parametrize("way", ["evicted", "deleted", "cleared", "used up"])
def test_an_update_to_a_dead_key_changes_nothing(serve, way):
    client = serve(prioritized(4, max_times_sampled=1 if way == "used up" else None))
    client.insert("t", numbers(1))
    dead = client.sample("t", 1).info.key
    if way == "deleted":
        client.delete("t", dead)
    elif way == "cleared":
        client.clear("t")
    live = client.insert("t", numbers(1, 5), priorities=[1, 2, 3, 4])
    assert client.update_priorities("t", dead, [1e6]) == 0
    assert priorities(client, live) == [1, 2, 3, 4]
    assert live.min() > dead[0] >= 2**32
    with pytest.raises(KeyError, match=f"no item with key {dead[0]}"):
        client.get("t", [live[0], dead[0]])


def test_a_key_of_another_table_is_dead(serve):
    client = serve(prioritized(), rc.Table("other", 10))
    keys, others = client.insert("t", numbers(3)), client.insert("other", numbers(3))
    assert client.update_priorities("t", others, 9) == client.delete("t", others) == 0
    assert priorities(client, keys) == [1, 1, 1]


def test_probabilities_do_not_drift_over_a_million_updates(serve):
    client, random = serve(prioritized(64)), np.random.default_rng(0)
    keys = client.insert("t", numbers(64))
    for _ in range(200):
        client.update_priorities("t", random.choice(keys, 5000), 10 ** random.uniform(-8, 8, 5000))
        client.sample("t", 1)
    client.update_priorities("t", keys, 1)
    np.testing.assert_allclose(client.get("t", keys).info.probability, 1 / 64, rtol=0, atol=1e-15)
    assert set(client.sample("t", 4096).info.key) == set(keys)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, -1, 1e300])
def test_a_bad_priority_is_named_and_nothing_changes(serve, bad):
    client = serve(prioritized())
    keys = client.insert("t", numbers(3))
    with pytest.raises(ValueError, match=r"priorities\[1\] is"):
        client.update_priorities("t", keys, [2, bad, 3])
    with pytest.raises(ValueError, match=r"priorities\[1\] is"):
        client.insert("t", numbers(3), priorities=[2, bad, 3])
    with pytest.raises(ValueError, match=r"priorities\[1\] is"), client.loader("t", 1) as loader:
        loader.update_priorities(keys, [2, bad, 3])
    assert priorities(client, client.keys("t")) == [1, 1, 1]


def test_a_bad_priority_late_in_a_long_insert_keeps_all_of_it_out(serve):
    client, given = serve(prioritized(10**6)), np.ones(100_000)
    given[-1] = math.nan
    with pytest.raises(rc.InvalidInputError, match=r"priorities\[99999\]"):
        client.insert("t", numbers(100_000), priorities=given)
    assert (client.info("t").size, client.info("t").signature) == (0, None)


def test_updates_take_the_last_value_and_any_shape(serve):
    client = serve(prioritized())
    a, b = keys = client.insert("t", numbers(2))
    assert client.update_priorities("t", [[a, b], [a, a]], [[5, 6], [7, 8]]) == 4
    assert priorities(client, keys) == [8, 6]
    client.update_priorities("t", keys, np.array([[2], [3]], np.float16))
    assert priorities(client, keys) == [2, 3]
    assert client.update_priorities("t", [], []) == 0
    with pytest.raises(ValueError, match=r"3 priorities .* for 2 items"):
        client.update_priorities("t", keys, [1, 2, 3])
    with pytest.raises(ValueError, match="real numbers"):
        client.update_priorities("t", keys, ["1", "2"])


def test_keys_come_whole_or_as_two_words(serve):
    client = serve(prioritized())
    keys = client.insert("t", numbers(3))
    words = np.stack([keys >> 32, keys], axis=-1).astype(np.uint32)
    assert keys.dtype == np.int64 and client.update_priorities("t", words, [4, 5, 6]) == 3
    assert priorities(client, keys.astype(np.uint64)) == [4, 5, 6]
    for cut in (keys.astype(np.int32), keys.astype(np.uint32), keys & 0xFFFFFFFF):
        with pytest.raises(ValueError, match="truncated"):
            client.update_priorities("t", cut, 1)
    with pytest.raises(ValueError, match="must be integers"):
        client.delete("t", keys.astype(float))


def test_weights_by_table_hold_even_in_a_batch_of_one(serve):
    client = serve(prioritized(seed=0))
    client.insert("t", numbers(2), priorities=[1, 3])
    seen = set()
    for _ in range(40):
        info, data = client.sample("t", 1, beta=1, normalize="table")
        seen.add((data["x"][0], info.probability[0], info.weight[0]))
        assert client.sample("t", 1, beta=1).info.weight[0] == 1
    assert seen == {(0, 0.25, 1), (1, 0.75, np.float32(1 / 3))}
    assert [column.dtype for column in info] == ["int64", "float64", "float32", "float64", "int64", "int64"]


@pytest.mark.parametrize("exponent", [0.0, 0.6, 1.0, 3.0])
def test_priority_zero_is_drawn_only_when_all_are(serve, exponent):
    client = serve(prioritized(exponent=exponent, seed=0))
    keys = client.insert("t", numbers(20), priorities=0)
    info = client.sample("t", 2000).info
    assert set(info.key) == set(keys) and set(info.probability) == {1 / 20} and set(info.weight) == {1}
    client.update_priorities("t", keys[7], 1e-200)
    assert set(client.sample("t", 2000).data["x"]) == {7}


def test_the_default_priority_is_the_largest_live_one(serve):
    client = serve(prioritized())
    assert priorities(client, client.insert("t", numbers(1))) == [1]
    high, low = client.insert("t", numbers(2), priorities=[50, 3])
    client.delete("t", high)
    later = client.insert("t", numbers(1))
    assert priorities(client, later) == [3]
    client.update_priorities("t", client.keys("t"), 0.25)
    client.update_priorities("t", low, 0.5)
    assert priorities(client, client.insert("t", numbers(1))) == [0.5]


@pytest.mark.parametrize("kept", [40, 6], ids=["few holes", "mostly holes"])
@pytest.mark.parametrize("sampler", [rc.Uniform(), rc.Prioritized(0.5)], ids=repr)
def test_draws_have_the_stated_distribution(serve, sampler, kept):
    client = serve(rc.Table("t", 100, sampler=sampler, seed=0))
    keys = client.insert("t", numbers(60), priorities=np.arange(1, 61))
    live = np.sort(np.random.default_rng(0).permutation(60)[:kept])
    client.delete("t", np.delete(keys, live))
    weights = (live + 1.0) ** getattr(sampler, "exponent", 0)
    counts = np.bincount(client.sample("t", 100_000).data["x"], minlength=60)[live]
    assert stats.chisquare(counts, 100_000 * weights / weights.sum()).pvalue > 1e-3


@pytest.mark.parametrize("remover", [rc.Uniform(), rc.Prioritized(1.0)], ids=repr)
def test_evictions_have_the_stated_distribution(remover):
    counts, weights = np.zeros(4), np.arange(1.0, 5) ** getattr(remover, "exponent", 0)
    with rc.local([rc.Table("t", 3, remover=remover, seed=0)]) as client:
        for _ in range(2000):
            counts += ~np.isin(client.insert("t", numbers(4), priorities=[1, 2, 3, 4]), client.keys("t"))
            client.clear("t")
    assert stats.chisquare(counts, 2000 * weights / weights.sum()).pvalue > 1e-3


@pytest.mark.parametrize("prefetch", [None, False, True])
def test_the_same_seed_and_calls_give_the_same_batches(serve, prefetch):
    def run(client):
        first_key = client.insert("t", numbers(50), priorities=np.arange(50))[0]
        seen = [client.sample("t", 8)]
        with client.loader("t", 8, prefetch=prefetch, num_batches=20) as loader:
            for batch in loader:
                loader.update_priorities(batch.info.key, batch.data["x"] % 7)
                client.insert("t", numbers(2))
                seen.append(batch)
        return [[column.tolist() for column in (info.key - first_key, *info[1:], data["x"])] for info, data in seen]

    def table(seed):
        return prioritized(60, remover=rc.Uniform(), seed=seed)

    with rc.local([table(7)]) as embedded:
        assert run(serve(table(7))) == run(embedded) != run(serve(table(8)))
    assert [batch[-1] for batch in run(serve(table(None)))] != [batch[-1] for batch in run(serve(table(None)))]


def test_no_row_mixes_values_while_a_small_table_wraps(serve):
    client = serve(prioritized(16))

    def items(values):
        wide = np.repeat(values[:, None], 400, axis=1)
        return {"x": values, "narrow": wide[:, :3].astype(np.float32), "wide": wide, "text": values.astype(str)}

    def write(writer, start):
        for first in range(start, start + 1500, 5):
            writer.insert("t", items(np.arange(first, first + 5)))

    def read(reader, prefetch):
        value_of = {}
        with reader.loader("t", 32, prefetch=prefetch, timeout=LONG) as loader:
            for info, data in loader:
                for name, expected in items(data["x"]).items():
                    assert (data[name] == expected).all()
                assert all(value_of.setdefault(key, x) == x for key, x in zip(info.key, data["x"]))
                loader.update_priorities(info.key, 1 + data["x"] % 3)
                if all(writer.done() for writer in writers):
                    return

    writers = [in_thread(write, serve.another(client), start) for start in (0, 10_000)]
    readers = [in_thread(read, serve.another(client), prefetch) for prefetch in (False, True)]
    for each in writers + readers:
        each.result(5 * LONG)
    assert client.info("t").num_inserted == 3000


@pytest.mark.parametrize("width", [4, 40_000], ids=["small", "large"])
def test_inputs_are_copied_and_batches_are_the_callers(serve, width):
    client, data = serve(rc.Table("t", 10)), np.arange(4.0)[:, None].repeat(width, axis=1)
    keys = client.insert("t", data)
    data[:] = -1
    first = client.get("t", keys).data[1:]  # a view alone must keep the memory from being reused
    client.get("t", keys).data[:] = -2
    for _ in range(5):
        assert (client.sample("t", 4).data >= 0).all()
    assert (first.T == [1, 2, 3]).all()


def test_get_and_scan_move_no_counter(serve):
    client = serve(rc.Table.queue("t", 10))
    keys = client.insert("t", numbers(5))
    assert client.get("t", keys[[3, 0, 3]]).data["x"].tolist() == [3, 0, 3]
    assert [len(batch.info.key) for batch in client.scan("t", batch_size=2)] == [2, 2, 1]
    assert client.get("t", []).data["x"].shape == (0,)
    assert (client.info("t").num_sampled, contents(client)) == (0, [0, 1, 2, 3, 4])


def test_a_scan_leaves_out_what_came_or_went_meanwhile(serve):
    client = serve(rc.Table("t", 6))
    client.insert("t", numbers(6))
    batches = client.scan("t", batch_size=2)
    assert next(batches).data["x"].tolist() == [0, 1]
    client.insert("t", numbers(6, 11))
    assert [batch.data["x"].tolist() for batch in batches] == [[5]]


def test_info_gives_the_settings_back(serve):
    settings = {"max_bytes": 999, "max_times_sampled": 2, "metadata": "é\n<b>", "remover": rc.MinHeap()}
    table = prioritized(50, 0.6, limiter=rc.SampleToInsertRatio(0.1, 3, 7.7), **settings)
    client = serve(table, rc.Table.stack("s", 3))
    assert list(client.info()) == ["t", "s"]
    for name in ("name", "max_size", "sampler", "limiter", *settings):
        assert getattr(client.info("t"), name) == getattr(table, name)
    assert pickle.loads(pickle.dumps(table)) == table


@pytest.mark.filterwarnings("ignore:.*will not fit in memory")
def test_a_huge_max_size_costs_nothing_until_it_is_used(serve):
    client = serve(prioritized(2e9, remover=rc.MinHeap()))
    client.insert("t", numbers(3))
    assert contents(client) == [0, 1, 2]


def test_an_item_above_max_bytes_is_refused_and_evicts_nothing(serve):
    client = serve(rc.Table("t", 10**5, max_bytes=100))
    client.insert("t", ["kept"])
    for texts in (["a", "b" * 100], ["a"] * 5000 + ["b" * 100]):
        with pytest.raises(rc.InvalidInputError, match="an item takes 104 bytes"):
            client.insert("t", texts)
    assert client.get("t", client.keys("t")).data.tolist() == ["kept"]


def test_closing_an_embedded_client_frees_its_tables():
    with rc.local([prioritized()]) as client:
        client.insert("t", numbers(3))
        store = weakref.ref(client._backend._engine.store)
    gc.collect()
    assert store() is None


CALLS = [
    lambda client, table: client.insert(table, numbers(1)),
    lambda client, table: client.sample(table, 1),
    lambda client, table: client.update_priorities(table, [2**40], [1]),
    lambda client, table: client.get(table, [2**40]),
    lambda client, table: client.scan(table),
    lambda client, table: client.delete(table, [2**40]),
    lambda client, table: client.clear(table),
    lambda client, table: client.can_sample(table, 1),
    lambda client, table: client.can_insert(table, 1),
    lambda client, table: client.info(table),
    lambda client, table: next(client.loader(table, 1)),
]


def test_every_call_refuses_an_unknown_table_and_a_closed_client(serve):
    client = serve(prioritized())
    for call in CALLS:
        with pytest.raises(KeyError, match=r"no table 'u'; the tables are \['t'\]"):
            call(client, "u")
        with pytest.raises(rc.InvalidInputError, match="named by a string"):
            call(client, 3)
    client.close()
    for call in CALLS:
        with pytest.raises(rc.ClosedError):
            call(client, "t")


@pytest.mark.parametrize(
    "name, value",
    [("batch_size", 0), ("batch_size", 2.5), ("batch_size", True), ("batch_size", 2**24 + 1), ("beta", -1),
     ("beta", math.nan), ("normalize", "none"), ("timeout", -1), ("timeout", "1")],
)  # fmt: skip
def test_sample_names_a_bad_argument(name, value):
    with rc.local([prioritized()]) as client, pytest.raises(rc.InvalidInputError, match=f"{name} must be .*{value}"):
        client.sample("t", **{"batch_size": 1, name: value})


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: rc.Table("", 1), "name"),
        (lambda: rc.Table("a\nb", 1), "printable"),
        (lambda: rc.Table("t", 0), "max_size"),
        (lambda: rc.Table("t", 2**31), "max_size"),
        (lambda: rc.Table("t", 1, sampler=rc.Uniform), "sampler must be a selector"),
        (lambda: rc.Table("t", 1, limiter=rc.Limiter()), "limiter must be"),
        (lambda: rc.Table("t", 1, max_times_sampled=0), "max_times_sampled"),
        (lambda: rc.Table("t", 5, limiter=rc.MinSize(6)), "needs 6 items, but max_size is 5"),
        (lambda: rc.Table("t", 5, flexible=True, signature=((), "int8")), "no signature"),
        (lambda: rc.Prioritized(-1), "exponent"),
        (lambda: rc.SampleToInsertRatio(8, 10, 4), "could both wait for ever"),
        (lambda: rc.RateLimiter(1, 1, 5, 4), "must not be above"),
        (lambda: rc.RateLimiter(1, 1, None, 4), "min_diff must be a number"),
        (lambda: rc.local([]), "one or more"),
        (lambda: rc.local([rc.Table("t", 1), rc.Table("t", 2)]), "2 tables are named 't'"),
    ],
)
def test_bad_settings_are_refused_with_the_reason(make, message):
    with pytest.raises(rc.InvalidInputError, match=message):
        make()


def test_transposed_priorities_are_refused(serve):
    client = serve(rc.Table("t", 10))
    keys, priorities = client.insert("t", np.arange(6)).reshape(2, 3), np.arange(6.0).reshape(2, 3)
    with client.loader("t", (2, 3)) as loader:
        for update in (loader.update_priorities, lambda *pair: client.update_priorities("t", *pair)):
            with pytest.raises(rc.InvalidInputError, match=r"shape \(3, 2\), but the keys \(2, 3\)"):
                update(keys, priorities.T)
            update(keys, priorities[..., None])
    assert client.get("t", keys).info.priority.tolist() == [0, 1, 2, 3, 4, 5]


def test_a_client_takes_over_the_tables_of_another_embedded_one():
    with rc.local([rc.Table("old", 10)]) as client, rc.local([rc.Table("new", 10)]) as other:
        loader = client.loader("old", 1)
        other.insert("new", [7])
        client.take_over(other)
        assert list(client.info()) == ["new"] and client.sample("new", 1).data == [7] and client.token is None
        for closed in (other.info, loader.__next__, lambda: client.take_over(other)):
            with pytest.raises(rc.ClosedError):
                closed()
        with rc.connect("127.0.0.1:1", token="s3cret") as remote:
            assert remote.token == "s3cret"
            for refused in (client, remote, None):
                with pytest.raises(rc.InvalidInputError, match="two embedded clients"):
                    client.take_over(refused)
