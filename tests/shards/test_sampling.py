"""Sampling over shards is proportional and fresh."""

import numpy as np
import pytest
from scipy import stats

import replay_core as rc


def prioritized(name="t", size=1000, **options):
    return rc.Table(name, size, sampler=rc.Prioritized(1), **options)


def test_mass_decides_a_shards_share_and_the_info_is_global(shards):
    service = shards(prioritized(), count=3)
    priorities = np.array([0.25, 0.75, 9])
    service.parts[0].insert("t", np.arange(2), priorities=priorities[:2])
    service.parts[2].insert("t", np.array([2]), priorities=9)
    info, data = service.client.sample("t", 20_000, beta=1)
    assert stats.chisquare(np.bincount(data), 2000 * priorities).pvalue > 1e-4
    assert stats.chisquare(np.bincount(data[:1000]), 100 * priorities).pvalue > 1e-4  # rows are not grouped by shard
    np.testing.assert_allclose(info.probability, priorities[data] / 10)
    np.testing.assert_allclose(info.weight, 0.25 / priorities[data], rtol=1e-6)
    assert (info.table_size == 3).all()
    for _ in range(5):
        info, data = service.client.sample("t", 1, beta=1, normalize="table")
        np.testing.assert_allclose(info.weight, 0.25 / priorities[data], rtol=1e-6)


@pytest.mark.parametrize("table", [rc.Table("t", 100), prioritized()], ids=["uniform", "all zero"])
def test_without_mass_size_decides(shards, table):
    service = shards(table)
    service.parts[0].insert("t", np.arange(1), priorities=0)
    service.parts[1].insert("t", np.arange(1, 8), priorities=0)
    info, data = service.client.sample("t", 8000, normalize="table")
    assert stats.chisquare(np.bincount(data)).pvalue > 1e-4
    np.testing.assert_allclose(info.probability, 1 / 8)
    np.testing.assert_allclose(info.weight, 1, rtol=1e-6)


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("by", ["loader", "another client"])
def test_the_batch_after_an_update_reflects_it(shards, prefetch, by):
    service = shards(prioritized())
    keys, other = service.client.insert("t", np.arange(2), priorities=[1, 0]), service.connect()
    assert service.sizes() == [1, 1]
    with service.client.loader("t", 32, prefetch=prefetch) as loader:
        for step in range(6):
            info, data = next(loader)
            assert (data == step % 2).all() and (info.key == keys[step % 2]).all() and (info.probability == 1).all()
            if by == "loader":
                loader.update_priorities(keys, [step % 2, 1 - step % 2])
            else:
                other.update_priorities("t", keys, [step % 2, 1 - step % 2])
    assert service.client.info("t").num_sampled == 6 * 32


def test_read_ahead_is_exact_in_a_closed_loop(shards):
    """Priorities depend on what was drawn, mass swings between the shards, and items are evicted."""
    client, random, rows = shards(prioritized(size=8), count=3).client, np.random.default_rng(0), 48
    keys = client.insert("t", np.arange(24), priorities=1)
    live, values, quantiles = dict.fromkeys(keys.tolist(), 1.0), dict(zip(keys.tolist(), range(24))), []
    with client.loader("t", rows, prefetch=True) as loader:
        for step in range(400):
            info, data = next(loader)
            order = sorted(live)  # by shard, so that a wrong split shows as a trend
            chances = np.array([live[key] for key in order]) / sum(live.values())
            at = np.searchsorted(order, info.key)
            assert data.tolist() == [values[key] for key in info.key.tolist()]
            np.testing.assert_allclose(info.probability, chances[at])
            quantiles.append(chances.cumsum()[at] - chances[at] * random.random(rows))  # uniform, if exact
            changed = [info.key[0], info.key[1], order[step % 3 * 8]]
            updates = dict(zip(map(int, changed), [0.2, 1.0, 20.0]))
            loader.update_priorities(list(updates), list(updates.values()))
            live.update(updates)
            if step % 4 == 0:
                (key,) = client.insert("t", np.array([24 + step]), priorities=2).tolist()
                del live[min(old for old in live if old >> 56 == key >> 56)]
                live[key], values[key] = 2.0, 24 + step
        assert 0.15 < loader.hit_rate < 0.9
    quantiles = np.array(quantiles)
    for part in (quantiles, quantiles[0::3], quantiles[1::3], quantiles[2::3], quantiles[:, :4]):
        assert stats.chisquare(np.histogram(part, 12, (0, 1))[0]).pvalue > 1e-4


def test_a_seeded_run_repeats(shards):
    def run():
        client = shards(prioritized(), rc.Table("few", 100, max_times_sampled=2), count=3).client
        for table in ("t", "few"):
            client.insert(table, np.arange(60), priorities=np.arange(60))
        with client.loader("t", 8, prefetch=True, num_batches=5) as loader:
            return [batch.data.tolist() for batch in loader] + [client.sample("few", 9).data.tolist() for _ in range(5)]

    assert run() == run()


@pytest.mark.parametrize("prefetch", [False, True])
def test_mixes_and_minibatches(shards, prefetch):
    client = shards(prioritized("a"), rc.Table("b", 100), rc.Table.queue("q", 100)).client
    keys = np.concatenate([client.insert(table, np.arange(40) + 40 * i) for i, table in enumerate("abq")])
    queued = []
    with client.loader({"a": 0.5, "b": 0.25, "q": 0.25}, (2, 8), prefetch=prefetch, num_batches=5) as loader:
        for info, data in loader:
            assert (data // 40 == info.table).all() and (keys[data] == info.key).all()
            assert np.bincount(info.table[1]).tolist() == [4, 2, 2]
            loader.update_priorities(info.key, data + 1.0)
            queued += data[info.table == 2].tolist()
    assert len(set(queued)) == 20 == client.info("q").size
    seen = info.table == 0
    assert (client.get("a", info.key[seen]).info.priority == data[seen] + 1).all()


def test_epochs_cover_every_shard_once(shards):
    client = shards(rc.Table("t", 100), count=3).client
    client.insert("t", np.arange(50))
    with client.loader("t", 8, epochs=2) as loader:
        assert np.bincount(np.concatenate([batch.data for batch in loader])).tolist() == [2] * 50


@pytest.mark.parametrize("prefetch", [False, True])
def test_items_of_different_lengths_are_padded_to_the_batchs_longest(shards, prefetch):
    service = shards(rc.Table("t", 100, signature=rc.Field((None,), np.int64)))
    for length in (1, 2, 3, 9):
        service.client.insert("t", np.full((1, length), length))
    with service.client.loader("t", 3, prefetch=prefetch, num_batches=30) as loader:
        for _, data in loader:
            assert (data == data[:, :1] * (np.arange(data[:, 0].max()) < data[:, :1])).all()
