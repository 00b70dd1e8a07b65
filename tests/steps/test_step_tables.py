"""What tables of `Steps` give and refuse, case by case."""

import collections
import threading

import numpy as np
import pytest
from scipy import stats

import replay_core as rc
from tests.steps.support import Counting, actions

MUTABLE = rc.Steps(mutable="extras/state")


def test_the_default_view_is_the_item_that_transitions_would_have_written(serve):
    client = serve(rc.Table("t", 100), rc.Table("cut", 100))
    Counting(client, num_envs=2, length=4).step(9)
    Counting(client, rc.Transitions(), num_envs=2, length=4, table="cut").step(9)
    steps, cut = (client.get(table, client.keys(table)).data for table in ("t", "cut"))
    np.testing.assert_equal(steps, cut)
    assert list(steps) == list(cut) and client.info("t").signature == client.info("cut").signature
    mixed = next(client.loader({"t": 3, "cut": 5}))
    assert mixed.data["obs"].shape == (8, 1)


def test_a_declared_signature_keeps_its_containers(serve):
    names = "obs action reward discount next_obs terminated truncated"
    step = collections.namedtuple("Step", names)
    number, flag = rc.Field((), "float32"), rc.Field((), bool)
    client = serve(rc.Table("t", 9, signature=step(*[number] * 5, flag, flag)))
    with client.env_writer({"t": rc.Steps()}, autoreset="disabled") as writer:
        writer.reset(0.0)
        writer.step(1, 2.0, 3.0, False, False)
    assert client.sample("t", 1).data._fields == tuple(names.split())
    assert client.sample("t", 1, view=rc.Sequences(2)).data["obs"].tolist() == [[0, 2, 0]]


@pytest.mark.parametrize("width", [2, 600], ids=["in rows", "in blobs"])
def test_transitions_that_are_namedtuples_are_inserted_with_their_priorities(serve, width):
    step = collections.namedtuple("Step", "obs action reward discount next_obs terminated truncated")
    obs, number, flag = rc.Field((width,), "float32"), rc.Field((), "float32"), rc.Field((), bool)
    client = serve(rc.Table("t", 9, signature=step(obs, number, number, number, obs, flag, flag)))
    with client.env_writer({"t": rc.Steps(default_view=rc.Transitions())}, autoreset="disabled") as writer:
        writer.reset(np.zeros(width))
        writer.step(1, np.ones(width), 3.0, True, False)
    rows, ones, no = np.ones((2, width)), np.ones(2), np.zeros(2, bool)
    keys = client.insert("t", step(rows, ones, ones, ones, rows, no, no), priorities=[5, 7])
    assert client.get("t", keys).info.priority.tolist() == [5, 7]


def test_a_step_waits_for_its_horizon_and_the_wait_says_so(serve):
    client = serve(rc.Table("t", 100))
    envs = Counting(client, rc.Steps(horizon=3)).step(2)
    with pytest.raises(rc.WaitTimeoutError, match="2 steps wait for their horizon"):
        client.sample("t", 1, timeout=0)
    envs.step()
    assert actions(client) == [0] and client.info("t").pending_steps == 2
    assert client.info("t").steps == rc.Steps(horizon=3)
    envs.writer.close()
    data = client.get("t", client.keys("t"), view=rc.Transitions(n_step=2)).data
    assert data["truncated"].tolist() == [False, True, True]


def test_an_episodes_end_wakes_a_sampler(serve):
    client = serve(rc.Table("t", 100))
    envs = Counting(serve.another(client), rc.Steps(horizon="episode")).step(2)
    envs.writer.flush()
    closer = threading.Timer(0, envs.writer.close)
    closer.start()
    assert client.sample("t", 1, timeout=30).info.table_size == 2
    closer.join()


def test_a_schedule_chooses_each_batchs_view(serve):
    client = serve(rc.Table("t", 100))
    Counting(client, rc.Steps(horizon=9)).step(50)
    loader = client.loader("t", 8, view=lambda step: rc.Transitions(n_step=9 - step // 3, gamma=1), prefetch=True)
    assert [set(next(loader).data["reward"]) for _ in range(9)] == [{9}] * 3 + [{8}] * 3 + [{7}] * 3
    assert loader.hit_rate > 0


def test_epochs_scans_and_items_take_views(serve):
    client = serve(rc.Table("t", 100))
    Counting(client, length=3).step(6)
    view = rc.Window({"action": [0, 1]}, pad="zeros")
    expected = [[0, 1], [1, 2], [2, 0], [3, 4], [4, 5], [5, 0]]
    assert (
        sorted(row for _, data in client.loader("t", 4, epochs=1, view=view) for row in data["action"].tolist())
        == expected
    )
    assert [row for _, data in client.scan("t", batch_size=4, view=view) for row in data["action"].tolist()] == expected
    assert [item["action"].tolist() for item in client.get_items("t", client.keys("t"), view=view).data] == expected
    assert client.sample_items("t", 1, view=view).data[0]["action"].tolist() in expected
    assert client.get("t", [], view=view).data["mask"]["action"].shape == (0, 2)


@pytest.mark.parametrize("prefetch", [False, True])
def test_draws_follow_the_priorities_while_windows_grow_and_are_written(prefetch):
    with rc.local([rc.Table("t", 24, sampler=rc.Prioritized(1), seed=1)]) as client:
        envs = Counting(client, rc.Steps(horizon=2, mutable="extras/state"), num_envs=2, length=7).step(15)
        loader = client.loader("t", 64, view=rc.Sequences(4, burn_in=1), prefetch=prefetch)
        rng = np.random.default_rng(0)
        counts = np.zeros(20)
        expected = np.zeros(20)
        for _ in range(150):
            envs.step()
            keys = client.keys("t")
            priorities = 1.0 + keys % 5
            client.update_priorities("t", keys, priorities)
            client.update("t", rng.choice(keys, 1), {"extras/state": rng.random(1)})
            drawn = np.minimum(np.searchsorted(keys, next(loader).info.key), 19)
            np.add.at(counts, drawn, 1)
            np.add.at(expected, np.minimum(np.arange(len(keys)), 19), 64 * priorities / priorities.sum())
        assert stats.chisquare(counts, expected).pvalue > 1e-3
        assert (loader.hit_rate > 0.1) == prefetch


def test_hindsight_replaces_its_share_with_uniform_future_goals():
    view = rc.Hindsight(achieved="obs/at", desired="obs/goal", reward=lambda at, goal: at == goal, share=0.7)
    with rc.local([rc.Table("t", 500, seed=0)]) as client:
        writer = client.env_writer({"t": rc.Steps(horizon="episode")}, autoreset="disabled")
        for length in (200, 3):
            writer.reset({"at": 0, "goal": -1})
            for time in range(1, length + 1):
                writer.step(0, {"at": time, "goal": -1}, -1.0, False, time == length)
        data = client.get("t", np.repeat(client.keys("t")[9], 20_000), view=view).data
    goals = data["obs"]["goal"]
    replaced = goals[goals > 0]
    assert stats.binomtest(len(replaced), len(goals), 0.7).pvalue > 1e-3
    assert (replaced.min(), replaced.max()) == (10, 200) and stats.chisquare(np.bincount(replaced - 10)).pvalue > 1e-3
    np.testing.assert_equal(data["reward"], np.where(goals > 0, goals == 10, -1))


def test_a_write_back_skips_what_was_padding_when_it_was_drawn(serve):
    client = serve(rc.Table("t", 100))
    envs = Counting(client, MUTABLE).step(1)
    view = rc.Sequences(3)
    loader = client.loader("t", 2, view=view)
    batch = next(loader)
    envs.step(2)
    loader.update(batch.info.key, {"extras": {"state": np.full((2, 3), 7)}})
    loader.update(batch.info.key[:1], {"extras/state": np.full((1, 3), 8)})
    loader.flush()
    assert client.get("t", client.keys("t")).data["extras"]["state"].tolist() == [8, 0, 0]
    client.update("t", batch.info.key, {"extras/state": np.full((2, 3), 9)}, view=view, mask=batch.data["mask"])
    assert client.get("t", client.keys("t")).data["extras"]["state"].tolist() == [9, 0, 0]


def test_a_write_back_of_part_of_a_batch_goes_by_that_batchs_mask():
    with rc.local([rc.Table("t", 100, sampler=rc.Fifo())]) as client:
        envs = Counting(client, MUTABLE).step(1)
        loader = client.loader("t", (2, 2), view=rc.Sequences(3))
        early = next(loader)
        envs.step(2)
        late = next(loader)
        for keys, value, states in [
            (late.info.key[0], 1, [1, 1, 1]),
            (early.info.key[0], 2, [2, 1, 1]),
            (late.info.key[0].copy(), 3, [3, 3, 3]),
        ]:
            loader.update(keys, {"extras/state": np.full((2, 3), value)})
            loader.flush()
            assert client.get("t", client.keys("t")).data["extras"]["state"].tolist() == states


def test_a_write_back_has_the_shape_of_its_own_batch_under_a_schedule():
    with rc.local([rc.Table("t", 100)]) as client:
        Counting(client, MUTABLE).step(1)
        loader = client.loader("t", 2, view=lambda step: [rc.Sequences(3), rc.Transitions()][step % 2])
        for count in range(4):
            info, data = next(loader)
            assert data["extras"]["state"].flat[0] == count
            loader.update(info.key, {"extras/state": data["extras"]["state"] + 1})
        with pytest.raises(rc.InvalidInputError, match="view must be"):
            client.loader("t", 2, view=rc.Transitions)
        with pytest.raises(rc.InvalidInputError, match="mask= goes with"):
            client.update("t", info.key, {"extras/state": [1, 1]}, mask=[True, False])


def test_a_read_tells_why_its_clients_writer_failed(serve):
    client = serve(rc.Table("t", 9))
    envs = Counting(client, rc.Steps(horizon=10)).step()
    with pytest.raises(rc.ReplayError, match="horizon=10 would never arrive"):
        client.can_sample("t")
    with pytest.raises(rc.InvalidInputError, match="max_size is 9"):
        envs.writer.close()


def test_a_write_back_rides_with_the_next_draw_in_the_batchs_shape(serve):
    client = serve(rc.Table("t", 100))
    Counting(client, MUTABLE).step(1)
    loader = client.loader("t", (2, 3), prefetch=True, max_lag=2)
    for value in (1, 2, 3):
        loader.update(next(loader).info.key, {"extras/state": np.full((2, 3), value)})
        assert (next(loader).data["extras"]["state"] == value).all()


@pytest.mark.parametrize("table", [rc.Table("t", 9), rc.Table("t", 9, sampler=rc.Fifo()), rc.Table.queue("t", 9)])
def test_update_replaces_fields_of_inserted_items_also_after_they_were_read_ahead(serve, table):
    client = serve(table)
    keys = client.insert("t", {"reward": np.zeros(4, np.float32), "text": list("abcd"), "x": np.ones((4, 2))})
    loader = client.loader("t", 2, prefetch=True)
    next(loader)
    if read_ahead := loader._source._read_ahead:
        assert read_ahead.done.wait(30)
    assert client.update("t", keys, {"reward": [5, 5, 5, 5]}) == client.info("t").size
    data = next(loader).data
    assert data["reward"].tolist() == [5, 5] and (data["x"] == 1).all()
    with pytest.raises(rc.InvalidInputError, match=r"field text.* holds text"):
        client.update("t", keys, {"text": list("efgh")})


@pytest.mark.parametrize("keys", ["own", "sliced", "copied", "copied, with the mask", "of another loader"])
def test_a_late_write_back_of_a_loader_never_writes_padding(keys):
    view = rc.Sequences(4)
    with rc.local([rc.Table("t", 100, sampler=rc.Fifo())]) as client, client.loader("t", 1, view=view) as loader:
        writer = client.env_writer({"t": rc.Steps(mutable="extras/state")}, autoreset="disabled")
        writer.reset(0)
        for state in 1, 2, 3, 4:
            writer.step(0, state, 0.0, False, False, extras={"state": state})
            if state == 2:
                info, data = next(client.loader("t", 1, view=view) if "another" in keys else loader)
        for _ in range(0 if "another" in keys else 20):
            next(loader)  # the same key, with another mask
        given = {"own": info.key, "sliced": info.key[:1]}.get(keys, info.key.copy())
        loader.update(given, {"extras/state": -data["extras"]["state"]}, mask=data["mask"] if "mask" in keys else None)
        is_in_doubt = keys in ("copied", "of another loader")
        if is_in_doubt:
            with pytest.raises(rc.InvalidInputError, match="mask="):
                loader.flush()
        states = client.get("t", info.key, view=view).data["extras"]["state"][0].tolist()
        assert states == ([1, 2, 3, 4] if is_in_doubt else [-1, -2, 3, 4])


def test_a_schedule_that_gives_no_view_draws_the_default_one():
    with rc.local([rc.Table("t", 100, sampler=rc.Fifo())]) as client:
        Counting(client, rc.Steps(default_view=rc.Transitions(3, 0.5))).step(5)
        np.testing.assert_equal(next(client.loader("t", 1, view=lambda step: None)).data, client.sample("t", 1).data)


def test_a_refused_update_writes_nothing(serve):
    client = serve(rc.Table("t", 9), rc.Table("cut", 9))
    Counting(client, MUTABLE).step(2)
    Counting(client, rc.Transitions(), table="cut").step(2)
    keys = client.keys("t")
    for table, values, view, message in [
        ("t", {"extras/state": [1, 1], "reward": [1, 1]}, None, r"reward cannot be written.*\['extras/state'\]"),
        ("t", {"extras/state": [1, 1]}, rc.Sequences(3), r"has shape \(2,\), expected \(2, 3\)"),
        ("t", {"extras/state": [1, 1, 1]}, None, r"must start with the keys' \(2,\)"),
        ("t", {"extras/state": [[1], [1]]}, rc.Window({"obs": [0]}), "the Window has no field extras/state"),
        ("cut", {"extras/state": [1, 1]}, None, r"rc.Steps\(mutable"),
        ("cut", {"rewards": [1, 1]}, None, "there is no field 'rewards'"),
    ]:
        with pytest.raises(rc.InvalidInputError, match=message):
            client.update(table, keys, values, view=view)
    assert not client.get("t", keys).data["extras"]["state"].any()


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (rc.Episodes(), "view must be rc.Transitions"),
        (rc.Transitions(frame_stack=4), "give them to rc.Steps"),
        (rc.Sequences(8, stride=4), "every step starts"),
        (rc.Sequences(8, first_only="extras/cell"), "first_only names 'extras/cell'"),
        (rc.Window({"next_obs": [0]}), "names 'next_obs', but a step's fields are"),
        (rc.Window({"extras": [0], "extras/state": [1]}), "extras/state twice"),
        (rc.Hindsight(reward=np.equal), "achieved='obs/achieved_goal' must name one array"),
        (rc.Hindsight(reward=lambda at, goal: 1.0, achieved="obs", desired="obs", share=1), r"shape \(4,\)"),
    ],
)
def test_a_view_that_cannot_be_given_is_refused_with_the_reason(serve, view, message):
    client = serve(rc.Table("t", 9))
    Counting(client).step(2)
    with pytest.raises(rc.InvalidInputError, match=message):
        client.sample("t", 4, view=view)


def test_items_that_were_cut_when_written_take_no_view(serve):
    client = serve(rc.Table("t", 9, limiter=rc.MinSize(5)))
    keys = client.insert("t", np.zeros(2))
    with pytest.raises(rc.InvalidInputError, match=r"needs a table of rc\.Steps"):
        client.sample("t", 1, view=rc.Transitions())
    with pytest.raises(rc.InvalidInputError, match=r"needs a table of rc\.Steps"):
        client.get("t", keys, view=rc.Sequences(2))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (rc.Table("t", 9, remover=rc.Uniform()), "the remover must be Fifo"),
        (rc.Table.queue("t", 9), "a queue never evicts"),
        (rc.Table("t", 9, flexible=True), "cannot be flexible"),
    ],
)
def test_a_table_that_cannot_hold_steps_refuses_the_first(serve, table, message):
    client = serve(table)
    with pytest.raises(rc.InvalidInputError, match=message):
        Counting(client).step().writer.close()
    assert client.info("t").num_inserted == 0


def test_steps_and_other_items_never_share_a_table(serve):
    client = serve(rc.Table("t", 9))
    Counting(client).step().writer.close()
    item = client.sample("t", 1).data
    with pytest.raises(rc.InvalidInputError, match=r"it holds rc\.Steps"):
        client.insert("t", item)
    with pytest.raises(rc.InvalidInputError, match=r"mutable=\(\), and these have \('extras/state',\)"):
        Counting(client, MUTABLE).step().writer.close()
    client.clear("t")
    with pytest.raises(rc.InvalidInputError, match=r"it holds rc\.Steps"):
        client.insert("t", item)


@pytest.mark.parametrize("path", ["obs", "cell", "extras/cell"])
def test_mutable_must_name_a_field_that_can_be_written(path):
    with rc.local([rc.Table("t", 9)]) as client, pytest.raises(rc.InvalidInputError, match="can be written are"):
        Counting(client, rc.Steps(mutable=path)).step()


def test_a_used_up_step_stays_in_the_views_of_others(serve):
    client = serve(rc.Table("t", 100, sampler=rc.Fifo(), max_times_sampled=1))
    Counting(client).step(4)
    view = rc.Window({"action": [-1, 0]})
    loader = client.loader("t", 1, view=view, prefetch=True)
    assert [next(loader).data["action"].tolist() for _ in range(2)] == [[[0, 0]], [[0, 1]]]
    leased = client.sample("t", 2, view=view, lease=600)
    assert client.nack("t", leased.info.key[:1]) == client.ack("t", leased.info.key) == 1
    with pytest.raises(ZeroDivisionError):
        client.sample("t", 1, view=rc.Hindsight(reward=lambda *_: 1 / 0, achieved="obs", desired="obs", share=1))
    assert client.sample("t", 1, view=view).data["action"].tolist() == [[1, 2]]


def test_max_bytes_evicts_the_oldest_steps(serve):
    client = serve(rc.Table("t", 10**6, max_bytes=1000))
    Counting(client, length=5).step(200)
    kept = actions(client)
    assert 900 < client.info("t").bytes <= 1000 and kept == list(range(200 - len(kept), 200))


def test_a_cleared_table_takes_a_running_episode_up_again(serve):
    client = serve(rc.Table("t", 9))
    envs = Counting(client, rc.Steps(frame_stack=2)).step(3)
    client.clear("t")
    envs.step(2)
    data = client.get("t", client.keys("t"), view=rc.Sequences(1, burn_in=1)).data
    assert data["obs"][..., 0].tolist() == [[[0, 0], [2, 3], [3, 4]], [[2, 3], [3, 4], [4, 5]]]


def test_a_priority_function_sees_one_step_transitions(serve):
    client = serve(rc.Table("t", 9, sampler=rc.Prioritized()))
    Counting(client, rc.Steps(horizon=2, priority=lambda batch: batch["next_obs"][:, 0])).step(4)
    assert client.get("t", client.keys("t")).info.priority.tolist() == [1, 2, 3]


def test_a_ratio_limiter_counts_steps(serve):
    client = serve(rc.Table("t", 99, limiter=rc.SampleToInsertRatio(2, 4, 8)))
    envs = Counting(client, rc.Steps(horizon=2)).step(5)
    for _ in range(40):
        envs.step()
        client.sample("t", 2, view=rc.Sequences(2), timeout=30)
    envs.writer.close()
    assert client.info("t").limiter_inserts == 45


def test_a_load_gives_the_steps_that_a_writer_would(serve):
    client = serve(rc.Table("t", 99), rc.Table("online", 99))
    Counting(client, length=4, table="online").step(10).writer.close()
    rows = client.get("online", client.keys("online")).data
    del rows["discount"]
    rows["state"] = rows.pop("extras")["state"]
    assert rc.load(client, "t", rows, item=rc.Steps(), fields={"extras": {"state": "state"}}) == 10
    view = rc.Sequences(6, across_episodes=True)
    np.testing.assert_equal(*(client.get(table, client.keys(table), view=view).data for table in ("t", "online")))


@pytest.mark.parametrize("kind", [rc.Transitions(n_step=2, gamma=0.5), rc.Sequences(2), rc.Episodes()])
def test_every_kind_takes_rewards_of_any_shape_and_an_envs_own_discount(kind):
    with rc.local([rc.Table("t", 9)]) as client:
        with client.env_writer({"t": kind}, autoreset="disabled") as writer:
            writer.reset(0.0)
            writer.step(0, 1.0, [1, 10], False, False, discount=0.5)
            writer.step(0, 2.0, [2, 20], False, True)
            with pytest.raises(rc.SignatureError, match=r"reward has shape \(\), expected \(2,\)"):
                writer.step(0, 3.0, 1.0, False, False)
        data = client.get("t", client.keys("t")[:1]).data
    if isinstance(kind, rc.Transitions):
        assert (data["reward"].tolist(), data["discount"].tolist()) == ([[1.5, 15]], [0.125])
    else:
        assert (data["reward"].tolist(), data["discount"].tolist()) == ([[[1, 10], [2, 20]]], [[0.5, 1]])
