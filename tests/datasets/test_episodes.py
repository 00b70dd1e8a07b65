"""Loading with `item=`."""

import math

import numpy as np
import pytest

import replay_core as rc
from replay_core.datasets import columns
from replay_core.datasets.filling.counting import ItemCounter
from tests.datasets.support import (
    assert_same,
    assert_same_tables,
    contents,
    flat,
    local,
    make_episodes,
    online,
    save,
    without,
)

KINDS = [
    rc.Transitions(),
    rc.Transitions(3, 0.5, frame_stack=2),
    rc.Sequences(2, stride=1, burn_in=1),
    rc.Sequences(3, pad=False),
    rc.Sequences(2, stride=1, across_episodes=True),
    rc.Episodes(),
]


def loaded(source, item=KINDS[0], **options):
    client = local()
    assert rc.load(client, "t", source, item=item, **options) == client.info("t").size
    return client


@pytest.mark.parametrize("kind", KINDS, ids=type)
def test_offline_items_equal_online_ones(serve, tmp_path, kind):
    client = serve(rc.Table("t", 100))
    rc.load(client, "t", save(tmp_path / "d4rl.hdf5", flat(make_episodes())), item=kind)
    assert_same_tables(client, online(make_episodes(), kind))


@pytest.mark.parametrize("kind", KINDS, ids=type)
@pytest.mark.parametrize("form", [list, iter])
def test_the_room_that_items_need_is_known_exactly(kind, form):
    count = online(make_episodes(), kind).info("t").size
    assert rc.load(local(count), "t", form(make_episodes()), item=kind) == count
    client = local(count)
    older = rc.load(client, "t", make_episodes([3], [True]), item=kind)
    keys = client.keys("t")
    with pytest.raises(rc.InvalidInputError, match="do not fit table 't'"):
        rc.load(client, "t", form(make_episodes()), item=kind)
    assert np.array_equal(client.keys("t"), keys)
    assert form is iter or client.info("t").num_inserted == older


@pytest.mark.parametrize("seed", range(24))
def test_windows_are_counted_as_a_writer_cuts_them(seed):
    random = np.random.default_rng(seed)
    length, stride = random.integers(1, 6, 2).tolist()
    kind = rc.Sequences(length, stride=stride, burn_in=seed % 3, pad=seed % 2 == 0, across_episodes=seed % 4 > 1)
    episodes = make_episodes(random.integers(1, 9, 5), random.random(5) < 0.5)
    first = flat(episodes)["observations"][:, 0] % 100 == 0
    counter = ItemCounter(kind)
    for piece in np.split(first, np.sort(random.integers(0, len(first), 4))):
        counter.add({"first": piece})
    assert counter.count == online(episodes, kind).info("t").size


def renamed(*names):
    return lambda data: dict(zip(names, data.values()))


def changed(change, *keys):
    return lambda data: {key: change(value) if key in keys or not keys else value for key, value in data.items()}


VARIANTS = {
    "short": renamed("obs", "action", "reward", "terminated", "truncated", "next_obs"),
    "gymnasium": renamed("observation", "act", "rew", "terminations", "truncations", "next_observation"),
    "cased": renamed("Observations", "ACTIONS", "Rewards", "Dones", "TimeOuts", "Next Observations"),
    "states": renamed("states", "actions", "rewards", "terminal", "timeout", "next_states"),
    "columns": changed(lambda x: x[:, None], "actions", "rewards", "terminals", "timeouts"),
    "float flags": changed(lambda x: x.astype(np.float32), "terminals", "timeouts"),
    "big-endian": changed(lambda x: x.astype(x.dtype.newbyteorder(">"))),
    "fortran": changed(np.asfortranarray),
    "done at timeouts too": lambda d: {**without(d, "terminals"), "dones": d["terminals"] | d["timeouts"]},
    "done beside terminals": lambda d: {**without(d, "timeouts"), "dones": d["terminals"] | d["timeouts"]},
    "no timeouts": lambda d: without(d, "timeouts"),
    "episode ids": lambda d: {**without(d, "timeouts"), "episode_id": d["actions"] // 10},
    "infos": lambda d: {**d, "infos": {"qpos": d["observations"]}, "metadata": {"weights": np.ones(3)}},
}


@pytest.mark.parametrize("suffix", [None, ".npz", ".hdf5", ".parquet"])
def test_every_spelling_and_storage_gives_the_same_items(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 150)
    expected = online(make_episodes(), kind := rc.Transitions(2, 0.5))
    for name, vary in VARIANTS.items():
        data = vary(flat(make_episodes()))
        if (name, suffix) == ("infos", ".parquet"):
            del data["metadata"]
        assert_same_tables(loaded(save(tmp_path / f"{name}{suffix}", data) if suffix else data, kind), expected)


def plain_steps(data, limit):
    """What rows mean, one at a time: obs, next_obs, terminated, truncated."""
    steps, age, obs = [], 0, data["obs"]
    for row, terminal in enumerate(data["terminals"]):
        age += 1
        follows = row + 1 < len(obs) and ("next_obs" not in data or data["next_obs"][row] == obs[row + 1])
        ends = terminal or data["timeouts"][row] or age == limit or not follows
        truncated = ends and (data["timeouts"][row] or not terminal)
        if "next_obs" in data:
            steps.append([obs[row], data["next_obs"][row], terminal, truncated])
        elif terminal or not ends:
            steps.append([obs[row], obs[row + (not ends)], terminal, truncated])
        elif age > 1:
            steps[-1][3] = True
        age *= not ends
    return steps


@pytest.mark.parametrize("seed", range(40))
def test_steps_match_a_plain_model_wherever_batches_are_cut(seed):
    random = np.random.default_rng(seed)
    obs, limit = np.arange(60), [None, 1, 4, 7][seed % 4]
    flags = {key: random.random(60) < 0.12 for key in ("terminals", "timeouts")}
    data = {"obs": obs, "action": obs, "reward": obs, **flags}
    if random.random() < 0.5:
        data["next_obs"] = np.where(random.random(60) < 0.15, -1, obs + 1)
    cuts = np.sort(random.integers(0, 61, random.integers(0, 40)))
    batches = (dict(zip(data, batch)) for batch in zip(*(np.split(column, cuts) for column in data.values())))
    client = loaded(batches, max_episode_steps=limit)
    items = contents(client).data or {}
    actual = zip(*(items[key].tolist() for key in ("obs", "next_obs", "terminated", "truncated") if items))
    assert list(map(list, actual)) == plain_steps(data, limit)


def test_without_next_observations_a_timeout_row_only_closes_the_step_before():
    items = contents(loaded(without(flat(make_episodes()), "next_observations"))).data
    assert items["obs"][:, 0].tolist() == [0, 1, 2, 200, 201, 202, 203, 300, 301]
    assert items["next_obs"][:, 0].tolist() == [1, 2, 2, 201, 202, 203, 204, 301, 301]
    assert np.flatnonzero(items["truncated"]).tolist() == [6]
    assert np.flatnonzero(items["discount"] == 0).tolist() == [2, 8]


def test_a_time_limit_that_nothing_marks_must_be_given():
    data = without(flat(make_episodes([3, 2, 3], [False, True, False])), "next_observations", "timeouts")
    with pytest.raises(rc.InvalidInputError, match=r"ambiguous.*max_episode_steps="):
        loaded(data)
    assert contents(loaded(data, max_episode_steps=3)).data["next_obs"][:, 0].tolist() == [1, 2, 101, 101, 201, 202]
    assert loaded(data, max_episode_steps=math.inf).info("t").size == 7


def test_each_terminal_of_a_run_is_a_terminal_step():
    terminals = np.array([0, 0, 1, 1, 1, 0, 0, 0], bool)
    data = {"obs": np.arange(8), "act": np.arange(8), "rew": terminals, "terminals": terminals, "timeouts": np.zeros(8)}
    items = contents(loaded(data, rc.Transitions(3, 0.5))).data
    assert items["reward"].tolist() == [0.25, 0.5, 1, 1, 1, 0, 0]
    assert items["discount"].tolist() == [0, 0, 0, 0, 0, 0.25, 0.5]


def test_batches_are_episodes_if_they_hold_the_final_observation_or_are_declared_so():
    episodes, kind = make_episodes(), rc.Episodes()
    assert_same_tables(loaded((without(each, "timeouts") for each in episodes), kind), online(episodes, kind))
    cut = [without(flat([each]), "timeouts", "next_observations") for each in episodes]
    assert contents(loaded(cut, kind, episodes=True)).data["mask"].sum(1).tolist() == [3, 4, 2]
    rollout = {**episodes[2], "terminals": np.arange(5) == 1}
    with pytest.raises(rc.InvalidInputError, match=r"batch 0: .*ambiguous.*row 1 ends an episode"):
        loaded([rollout])


def test_shuffled_transitions_are_never_joined():
    data = {key: column[::-1] for key, column in flat(make_episodes([9], [True])).items()}
    with pytest.raises(rc.InvalidInputError, match=r"shuffled.*max_episode_steps=1"):
        loaded(data, rc.Transitions(3))
    items = contents(loaded(data, rc.Transitions(3), max_episode_steps=1)).data
    assert_same(items["next_obs"], data["next_observations"])


def test_fields_choose_columns_and_extras():
    data = flat(make_episodes())
    data = {**data, "obs": data["actions"], "infos": {"goal": data["rewards"] * 2}}
    with pytest.raises(rc.InvalidInputError, match=r"ambiguous: 'observations' and 'obs'.*fields="):
        loaded(data)
    items = contents(loaded(data, fields={"obs": "observations", "reward": None, "extras": {"g": "infos/goal"}})).data
    assert_same(items["extras"], {"g": data["rewards"] * 2})
    assert not items["reward"].any()


def test_a_chosen_part_of_an_episodes_observation_has_its_own_successor():
    episodes = [
        {**each, "observations": {"a": each["observations"], "b": each["observations"]}} for each in make_episodes()
    ]
    assert_same_tables(loaded(episodes, fields={"obs": "observations/a"}), online(make_episodes(), KINDS[0]))


def test_transform_and_priorities():
    def shift(steps):
        steps["reward"] -= 1
        return steps

    data = flat(make_episodes())
    batch = contents(loaded(data, transform=shift, priorities=lambda items: abs(items["reward"])))
    assert_same(batch.data["reward"], data["rewards"] - 1)
    assert batch.info.priority.tolist() == abs(batch.data["reward"]).tolist()
    assert contents(loaded(data, rc.Episodes(), priorities=[4, 3, 2, 1])).info.priority.tolist() == [4, 3, 2, 1]
    assert contents(loaded(data, rc.Transitions(3), priorities=data["rewards"])).info.priority.tolist() == list(
        data["rewards"]
    )
    assert set(contents(loaded(data, priorities=2.5)).info.priority) == {2.5}


def test_steps_take_the_dtypes_and_action_shape_of_the_table():
    client, data = online(make_episodes(), KINDS[0]), flat(make_episodes())
    wide = changed(lambda x: x.astype(np.float64), "observations", "next_observations")(data)
    assert rc.load(client, "t", wide, item=KINDS[0]) == 11
    signature = {**client.info("t").signature, "action": rc.Field((1,), np.int64)}
    assert rc.load(local(signature=signature), "t", VARIANTS["columns"](data), item=KINDS[0]) == 11


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda d: without(d, "actions"), {}, "no column is named like action among .*observations"),
        (changed(lambda x: x * 0.99, "terminals"), {}, "terminated must be 0 or 1, but row 2 is 0.99"),
        (changed(lambda x: np.stack([x, x], 1), "rewards"), {}, r"reward must be one number.*\(2,\)"),
        (changed(lambda x: x[1:], "rewards"), {}, "uneven: reward has 10 rows"),
        (changed(lambda x: x[:, 0], "next_observations"), {}, r"next_obs is shaped \(\), but obs is shaped \(2,\)"),
        (dict, {"fields": {"rewrd": "rewards"}}, "rewrd"),
        (dict, {"fields": {"reward": "r"}}, "no column 'r'"),
        (dict, {"priorities": [1, 2]}, "2 priorities for 11 items"),
        (dict, {"transform": changed(lambda x: x[1:])}, "must keep the rows"),
        (dict, {"item": rc.Transitions}, "item must be a kind"),
    ],
)
def test_bad_steps_are_refused_with_the_cause(change, options, cause):
    with pytest.raises(rc.InvalidInputError, match=cause):
        rc.load(client := local(), "t", change(flat(make_episodes())), **{"item": KINDS[0], **options})
    assert client.info("t").num_inserted == 0


def test_flags_end_an_episode_even_where_its_id_repeats():
    data = {**without(flat(make_episodes()), "next_observations"), "episode": np.zeros(11)}
    assert_same_tables(loaded(data), loaded(without(data, "episode")))


@pytest.mark.parametrize("chunk_bytes", [60, 2**24])
def test_a_declared_episode_is_one_whatever_its_size(chunk_bytes, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", chunk_bytes)
    data = flat(make_episodes([9], [True]))
    data["next_observations"][4] += 1e-3
    assert loaded(data, rc.Episodes(), episodes=True).info("t").size == 1
