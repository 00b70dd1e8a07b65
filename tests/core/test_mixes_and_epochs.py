"""Loaders over several tables, and loaders that make passes."""

import collections
import itertools
import math

import numpy as np
import pytest

import replay_core as rc
from tests.core.support import contents, numbers, priorities


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("shares, shape", [({"a": 1, "b": 3}, None), ({"a": 0.25, "b": 0.75, "c": 0}, (5, 4))])
def test_a_mix_is_fresh_in_every_table(serve, shares, shape, prefetch):
    client = serve(*(rc.Table(name, 10, sampler=rc.Prioritized()) for name in "abc"))
    keys = np.stack([client.insert("a", numbers(2)), client.insert("b", numbers(10, 12))])
    with client.loader(shares, shape, prefetch=prefetch) as loader:
        for a, b in [(0, 0), (0, 0), (1, 0), (1, 1), (0, 0)]:
            loader.update_priorities(keys, [[1 - a, a], [1 - b, b]])
            info, data = next(loader)
            assert data["x"].shape == (shape or (4,))
            assert (data["x"] == [a, 10 + b, 10 + b, 10 + b]).all() and (info.table == [0, 1, 1, 1]).all()
            assert (info.key == keys[info.table, data["x"] % 10]).all()
        assert (loader.hit_rate > 0) == prefetch


def test_a_mix_is_read_anew_from_a_mapping_whose_repr_hides_its_shares():
    class Shares(collections.UserDict):
        def __repr__(self):
            return "<shares>"

    with rc.local([rc.Table(name, 10) for name in "ab"]) as client:
        for name in "ab":
            client.insert(name, numbers(2))
        assert client.sample(Shares(a=1, b=2)).info.table.tolist() == [0, 1, 1]
        assert client.sample(Shares(a=2, b=1)).info.table.tolist() == [0, 0, 1]


def test_a_mix_takes_from_all_its_tables_or_from_none(serve):
    client = serve(rc.Table.queue("a", 10), rc.Table("b", 10, max_times_sampled=1))
    client.insert("a", numbers(8))
    with client.loader({"a": 2, "b": 1}, prefetch=True, timeout=0.5) as loader:
        with pytest.raises(rc.WaitTimeoutError):
            next(loader)
        for step in range(3):
            client.insert("b", {"x": [100 + step]})
            assert next(loader).data["x"].tolist() == [2 * step, 2 * step + 1, 100 + step]
    assert contents(client, "a") == [6, 7]


def test_tables_that_do_not_match_are_refused_before_anything_is_drawn(serve):
    client = serve(rc.Table.queue("a", 10), rc.Table("b", 10))
    client.insert("a", numbers(2))
    client.insert("b", {"x": [0.5]})
    with client.loader({"a": 1, "b": 1}) as loader, pytest.raises(rc.SignatureError, match="cannot be mixed"):
        next(loader)
    assert contents(client, "a") == [0, 1]


def passes(client, *arguments, **options):
    with client.loader("t", *arguments, **options) as loader:
        return [batch.data["x"].tolist() for batch in itertools.islice(loader, 50)]


def test_an_epoch_gives_each_item_once(serve):
    client = serve(rc.Table("t", 100))
    client.insert("t", numbers(10))
    batches = passes(client, 4, epochs=2, seed=0)
    first, second = np.concatenate(batches).reshape(2, 10).tolist()
    assert list(map(len, batches)) == [4, 4, 2] * 2
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert batches == passes(client, 4, epochs=2, seed=0) != passes(client, 4, epochs=2, seed=1)
    assert np.shape(passes(client, 4, epochs=3, drop_last=True)) == (6, 4)
    assert np.shape(passes(client, (2, 2), epochs=1)) == (2, 2, 2)
    assert len(passes(client, 4, epochs=math.inf)) == 50
    assert client.info("t").num_sampled == 0


def test_an_epoch_skips_the_dead_and_leaves_newcomers_to_the_next(serve):
    client = serve(rc.Table("t", 100))
    keys = client.insert("t", numbers(20))
    with client.loader("t", 4, epochs=2) as loader:
        seen = next(loader).data["x"].tolist()
        unseen = sorted(set(range(20)) - set(seen))
        client.delete("t", keys[unseen[:8]])
        client.insert("t", numbers(20, 24))
        loader.update_priorities(keys, 3)
        rest = list(loader)
    assert sorted(x for batch in rest[:2] for x in batch.data["x"]) == unseen[8:]
    assert set(rest[0].info.priority) == set(priorities(client, keys[seen])) == {3}
    assert sorted(x for batch in rest[2:] for x in batch.data["x"]) == contents(client)


def test_an_epoch_over_too_few_items_is_an_error(serve):
    client = serve(rc.Table("t", 100))
    with pytest.raises(rc.InvalidInputError, match="holds 0 items"):
        passes(client, 4, epochs=math.inf)
    client.insert("t", numbers(3))
    with pytest.raises(rc.InvalidInputError, match="an epoch needs 4"):
        passes(client, 4, epochs=math.inf, drop_last=True)


def test_a_table_without_a_share_must_agree_though_the_same_rows_were_drawn_before():
    with rc.local([rc.Table("a", 10), rc.Table("b", 10)]) as client:
        client.insert("a", {"x": np.zeros(2)})
        client.insert("b", {"y": np.zeros(2)})
        for _ in range(3):
            client.sample("a", 2)
        with pytest.raises(rc.SignatureError, match="cannot be mixed"):
            client.sample({"a": 2, "b": 0})


def test_a_draws_own_sampler_counts_as_reading_priorities_after_plain_draws(recwarn):
    with rc.local([rc.Table("t", 10)]) as client:
        with client.env_writer({"t": rc.Steps()}, num_envs=1, autoreset="next_step") as writer:
            writer.reset(np.zeros(1))
            writer.step([0], np.ones(1), [1.0], [True], [False])
        for _ in range(3):
            client.sample("t", 2)
        client.update_priorities("t", client.sample("t", 2, sampler=rc.Prioritized()).info.key, 2.0)
    assert not recwarn.list
