"""A draw's own sampler, `Recent`, and keys by place, on tables of inserted items."""

import pickle

import numpy as np
import pytest
from scipy import stats

import replay_core as rc
from tests.core.chances import chances_under, points_within, random_sampler

SAMPLERS = [rc.Uniform(), rc.Prioritized(1.0), rc.Recent(newest=90), rc.Recent(half_life=40)]


@pytest.mark.filterwarnings("ignore:update_priorities changes no draw")
@pytest.mark.parametrize("seed", range(12))
def test_draws_follow_the_model_whatever_the_tables_own_selectors(seed):
    rng = np.random.default_rng(seed)
    own = [rc.Uniform(), rc.Prioritized(), rc.Fifo(), rc.MaxHeap(), rc.Recent(newest=9), rc.Recent(half_life=7)][
        seed % 6
    ]
    remover = [rc.Fifo(), rc.Uniform(), rc.MinHeap(), rc.Lifo()][seed % 4]
    with rc.local([rc.Table("t", 700, sampler=own, remover=remover, seed=seed)]) as client:
        for _ in range(120):
            count = int(rng.choice([1, 5, 200, 3000], p=[0.4, 0.4, 0.17, 0.03]))
            if rng.random() < 0.02:
                client.clear("t")
            client.insert("t", np.zeros(count), priorities=rng.integers(0, 5, count))
            keys = client.keys("t")
            if rng.random() < 0.3:
                client.delete("t", keys[1:][rng.random(len(keys) - 1) < rng.random() ** 3])
            client.update_priorities("t", rng.choice(keys, 3), rng.integers(0, 5, 3))
            keys, live = client.keys("t"), client.get("t", client.keys("t")).info
            at = rng.integers(-len(keys), len(keys), (2, 3))
            assert (client.keys("t", at=at) == keys[at]).all()
            sampler = random_sampler(rng)
            chances = chances_under(sampler, live.priority)
            info = client.sample("t", 50, sampler=sampler, normalize="table", beta=0.01).info
            drawn = chances[np.searchsorted(keys, info.key)]
            np.testing.assert_allclose(info.probability, drawn, rtol=1e-9)
            np.testing.assert_allclose(info.weight, (chances[chances > 0].min() / drawn) ** 0.01, rtol=1e-5)
            assert (info.table_size == len(keys)).all()
            if not own.is_ordered:
                np.testing.assert_allclose(live.probability, chances_under(own, live.priority), rtol=1e-9)


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
def test_a_draws_sampler_is_exact_in_a_closed_loop(serve, sampler, prefetch):
    client = serve(rc.Table("t", 200, sampler=rc.Prioritized(), remover=rc.Uniform(), seed=0))
    rng = np.random.default_rng(0)
    client.insert("t", np.zeros(200))
    points = []
    with client.loader("t", 32, sampler=sampler, prefetch=prefetch) as loader:
        for _ in range(200):
            keys = next(loader).info.key
            live = client.get("t", client.keys("t")).info
            points.append(points_within(chances_under(sampler, live.priority), np.searchsorted(live.key, keys), rng))
            loader.update_priorities(keys, rng.lognormal(0, 1.5, 32))
            client.insert("t", np.zeros(10))
        assert (loader.hit_rate > 0.1) == (prefetch and not isinstance(sampler, rc.Recent))
    assert stats.chisquare(np.histogram(points, 25, (0, 1))[0]).pvalue > 1e-3


def test_a_loaders_sampler_may_be_a_function_of_the_batch_count(serve):
    client = serve(rc.Table("t", 100))
    rc.load(client, "t", {"obs": np.arange(101.0), "action": np.arange(100), "reward": np.ones(100)}, item=rc.Steps())
    asked = []

    def schedule(step):
        asked.append(step)
        return rc.Recent(newest=step + 1) if step % 3 else None

    with client.loader("t", 2000, sampler=schedule, num_batches=8) as loader:
        assert [100 - batch.data["action"].min() for batch in loader] == [100, 2, 3, 100, 5, 6, 100, 8]
    assert asked == list(range(8))


@pytest.mark.filterwarnings("error")
def test_priorities_count_in_a_uniform_table_once_a_draw_reads_them(serve):
    client = serve(rc.Table("t", 100))
    keys = client.insert("t", np.arange(3))
    with client.loader("t", 20, sampler=rc.Prioritized()) as loader:
        next(loader)
        loader.update_priorities(keys, [0, 1, 0])
        assert set(next(loader).data) == {1}


def test_recent_is_a_tables_own_sampler_also_after_a_restore(serve, tmp_path):
    client = serve(rc.Table("t", 100, sampler=rc.Recent(newest=3)))
    client.insert("t", np.arange(10))
    assert client.info("t").sampler == rc.Recent(newest=3)
    assert set(client.sample("t", 200).data) == {7, 8, 9}
    with rc.local([rc.Table("t", 100, sampler=rc.Recent(half_life=2.5))]) as saved:
        saved.insert("t", np.arange(10))
        saved.checkpoint(tmp_path)
    with rc.open_checkpoint(tmp_path) as restored:
        assert restored.info("t").sampler == rc.Recent(half_life=2.5)


def test_recent_uses_items_up_and_leases_them_in_their_places(serve):
    client = serve(rc.Table("t", 100, sampler=rc.Recent(newest=1), max_times_sampled=1))
    keys = client.insert("t", np.arange(6))
    leased = client.sample("t", 2, lease=60)
    assert leased.data.tolist() == [5, 4]
    assert (client.keys("t", at=[-1, -3]) == keys[[5, 3]]).all()
    client.insert("t", [6])
    client.nack("t", leased.info.key)
    with client.loader("t", 2) as loader, pytest.raises(ZeroDivisionError):
        loader.draw(lambda batch: 1 / 0)
    assert client.sample("t", 7).data.tolist() == [6, 5, 4, 3, 2, 1, 0]


def test_bad_samplers_and_places_are_refused_by_name(serve):
    client = serve(rc.Table("t", 100), rc.Table.queue("q", 10))
    for table in ("t", "q"):
        client.insert(table, np.arange(5))
    refusals = {
        "its draws use items up": lambda: client.sample("q", 1, sampler=rc.Uniform()),
        "max_times_sampled=1": lambda: next(client.loader("q", 1, sampler=rc.Recent(newest=1))),
        "must be a selector": lambda: client.sample("t", 1, sampler="uniform"),
        "a selector such as": lambda: client.loader("t", 1, sampler=rc.Uniform),
        "only as a table's own": lambda: client.sample("t", 1, sampler=rc.MaxHeap()),
        "sampler= goes with sampling": lambda: client.loader("t", 1, sampler=rc.Uniform(), epochs=1),
        "the place 5, but there are 5 keys": lambda: client.keys("t", at=[0, 5]),
        "the place -6": lambda: client.keys("t", at=-6),
        "takes integers": lambda: client.keys("t", at=[0.5]),
        "one of newest= and half_life=": rc.Recent,
        "newest must be": lambda: rc.Recent(newest=0),
        "cannot be the remover": lambda: rc.Table("t", 1, remover=rc.Recent(newest=1)),
    }
    for message, call in refusals.items():
        with pytest.raises(rc.InvalidInputError, match=message):
            call()
    assert client.info("q").size == 5
    assert client.keys("t", at=[]).shape == (0,)
    assert client.keys("t", at=-1) == client.keys("t")[-1]


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: rc.Steps(n_step=3), r"default_view=rc.Transitions\(n_step=3"),
        (lambda: rc.Prioritized(alpha=0.6), "write exponent="),
        (lambda: rc.Table("t", capacity=5), "write max_size="),
        (lambda: rc.Sequences(4, hole=True), "Did you mean 'whole'"),
        (lambda: rc.Batch(rc.SampleInfo(*range(6)), {})["obs"], r"batch.data\['obs'\]"),
        (lambda: rc.Batch(rc.SampleInfo(*range(6)), {})["weight"], "batch.info.weight"),
    ],
)
def test_a_wrong_name_is_told_what_to_write(call, advice):
    with pytest.raises(TypeError, match=advice) as caught:
        call()
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), rc.InvalidInputError)


def test_priorities_that_overflow_a_draws_exponent_are_refused(serve):
    client = serve(rc.Table("t", 10))
    keys = client.insert("t", np.arange(3), priorities=[1e9, 1e9, 1])
    with pytest.raises(rc.InvalidInputError, match="overflow at exponent=50"):
        client.sample("t", 4, sampler=rc.Prioritized(50))
    client.update_priorities("t", keys, [1, 1e3, 1])
    assert client.sample("t", 4, sampler=rc.Prioritized(50)).data.tolist() == [1] * 4


@pytest.mark.filterwarnings("error::replay_core.ReplayWarning")
def test_a_loader_with_a_prioritized_sampler_may_update_before_its_first_batch():
    with rc.local([rc.Table("t", 10)]) as client, client.loader("t", 8, sampler=rc.Prioritized(1)) as loader:
        keys = client.insert("t", np.arange(2))
        loader.update_priorities(keys, [0, 1])
        assert (next(loader).data == 1).all()
