"""Every row, reward, end and camera is stored, or left out because the user or the format said so."""

import dataclasses
import math

import gymnasium as gym
import h5py
import numpy as np
import pytest

import replay_core as rc
from replay_core.datasets import columns, opening
from replay_core.engine import engine
from tests.datasets.layout_support import load, steps_of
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

pytestmark = pytest.mark.filterwarnings("error::replay_core.ReplayWarning")
ROWS = np.arange(50)
LAST = ROWS % 10 == 9
LOG = {"episode": ROWS // 10, "obs": ROWS * 1.0, "action": ROWS + 0.5, "reward": np.ones(50)}


def assert_refused(source, cause, item=None, **options):
    """Before the first insert."""
    with local() as client:
        with pytest.raises(rc.InvalidInputError, match=cause):
            rc.load(client, "t", source, item=item or rc.Steps(), **options)
        assert client.info("t").num_inserted == 0


@pytest.mark.parametrize("reward", [LAST * 1.0, LAST * (ROWS < 20), np.where(LAST, 1, -0.5), LAST - 1.0])
def test_rewards_that_only_last_rows_have_are_never_lost(reward, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 600)
    log = {**LOG, "reward": reward}
    assert_refused(log, r"last rows of 5 episodes.*'terminated': True.*'next_obs': None")
    steps = steps_of(log, fields={"terminated": True})
    assert steps["reward"].tolist() == reward.tolist() and steps["terminated"].tolist() == LAST.tolist()
    assert steps_of(log, fields={"next_obs": None})["reward"].tolist() == reward[~LAST].tolist()


def test_a_last_row_like_any_other_closes_its_episode_and_is_counted():
    log = {**LOG, "reward": np.random.default_rng(0).normal(1, 1, 50)}
    assert len(steps_of(log)["reward"]) == 45
    assert "5 rows only give a final observation" in str(rc.open_dataset(log))


def test_an_iterator_is_refused_at_its_end_and_taken_back():
    with local() as client:
        with pytest.raises(rc.InvalidInputError, match="rewards unlike the others"):
            rc.load(client, "t", iter([{**LOG, "reward": LAST * 1.0}]), item=rc.Steps())
        assert client.info("t").size == 0


@pytest.mark.parametrize("item", [rc.Steps(), rc.Transitions()], ids=type)
@pytest.mark.parametrize("timeouts", [None, ROWS == 19])
def test_demonstrations_keep_every_action_and_never_bootstrap_from_a_made_up_observation(item, timeouts):
    log = {**LOG, "action": ROWS % 10 * 1.0, "timeouts": timeouts}
    steps = steps_of(log, item, fields={"reward": None})
    assert steps["action"].tolist() == log["action"].tolist()
    assert (steps["discount"] == 0).tolist() == LAST.tolist()
    assert np.flatnonzero(steps["truncated"]).tolist() == ([] if timeouts is None else [19])
    assert (steps["terminated"] | steps["truncated"]).tolist() == LAST.tolist()


@pytest.mark.parametrize(("last_action", "actions"), [(3.0, [1, 2, 3]), (0.0, [1, 2])])
def test_an_rlds_demonstration_keeps_a_last_action_that_was_recorded(last_action, actions):
    last = np.arange(3) == 2
    steps = {"observation": np.arange(3.0), "action": np.array([1, 2, last_action]), "reward": last * 1.0}
    episode = {"steps": {**steps, "is_first": last[::-1], "is_last": last, "is_terminal": last}}
    loaded = steps_of([episode] * 2, fields={"reward": None})
    assert loaded["action"].tolist() == actions * 2 and loaded["terminated"].sum() == 2


def test_done_at_the_time_limit_is_a_truncation():
    obs = np.r_[0:3, 10:15].astype("f4")
    data = {"obs": obs, "next_obs": obs + 1, "action": obs, "reward": obs}
    ends = np.isin(np.arange(8), (2, 7))
    steps = steps_of({**data, "dones": ends}, max_episode_steps=5)
    assert [np.flatnonzero(steps[flag]).tolist() for flag in ("terminated", "truncated")] == [[2], [7]]
    assert steps_of({**data, "terminals": ends}, max_episode_steps=5)["terminated"].tolist() == ends.tolist()


def vector_log():
    time, env = np.divmod(np.arange(200), 4)
    log = {"episode_id": env + 4 * (time // 25), "obs": 1000.0 * env + time, "action": time + 0.5}
    return {**log, "reward": np.ones(200), "terminated": time % 25 == 24}


@pytest.mark.parametrize("suffix", [None, ".npz", ".parquet"])
def test_envs_that_take_turns_are_read_one_episode_after_another(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 600)
    log = vector_log()
    ordered = {name: column[np.argsort(log["episode_id"], kind="stable")] for name, column in log.items()}
    source = save(tmp_path / f"a{suffix}", log) if suffix else log
    assert_same_tables(load(source, rc.Transitions(3)), load(ordered, rc.Transitions(3)))
    assert steps_of(source, episodes=[5])["obs"].tolist() == list(range(1025, 1050))


def test_envs_that_take_turns_in_another_way_are_refused():
    log = vector_log()
    unflagged = without(log, "terminated")
    assert_refused({name: np.delete(column, 77) for name, column in unflagged.items()}, "take turns. Sort them")
    assert_refused([{name: column[at : at + 100] for name, column in log.items()} for at in (0, 100)], "take turns")
    by_env = {**without(log, "episode_id"), "env": np.arange(200) % 4}
    assert_refused(by_env, "fields={'episode': 'env'}", max_episode_steps=math.inf)
    assert len(steps_of(by_env, fields={"episode": "env"})["obs"]) == 200


def test_a_counter_shows_that_envs_take_turns():
    log = {**without(vector_log(), "episode_id"), "step": np.arange(200) // 4}
    assert_refused(log, "'step'.*repeats within one", max_episode_steps=math.inf)


def test_a_later_episode_is_checked_as_the_first_is():
    episodes = [without(each, "terminals", "timeouts") for each in make_episodes([2, 2], [True, True])]
    episodes[1]["game_over"] = np.array([False, True])
    assert_refused(episodes, "'terminated': 'game_over'")


def test_a_layout_that_may_lack_rewards_does_not_pass_over_some():
    steps = {"observation": ROWS * 1.0, "action": ROWS + 0.5, "sparse_reward": ROWS == 7}
    assert_refused([{"steps": steps}], "fields={'reward': 'sparse_reward'}")


def test_masks_of_padding_are_not_taken_for_terminals():
    log = {**without(LOG, "episode"), "terminals": ROWS % 10 == 7, "masks": ROWS % 10 < 8}
    assert_refused(log, "column 'masks'", max_episode_steps=math.inf)


def test_a_camera_is_never_left_out_in_silence():
    log = {**LOG, "wrist": np.zeros((50, 8, 8, 3), np.uint8)}
    assert_refused(log, r"'wrist' holds images.*'obs': \{'state': 'obs', 'camera': 'wrist'\}.*'ignore': 'wrist'")
    assert steps_of(log, fields={"obs": {"state": "obs", "camera": "wrist"}})["obs"]["camera"].shape == (45, 8, 8, 3)
    assert_same_tables(load(log, fields={"ignore": "wrist"}), load(log, fields={"obs": "obs"}))


def test_a_discount_beside_the_flags_is_not_dropped():
    log = {**LOG, "terminals": LAST, "discount": np.where(ROWS % 2, 0.5, 1)}
    assert_refused(log, "'discount' varies.*'ignore': 'discount'")
    assert len(steps_of(log, fields={"ignore": "discount"})["obs"]) == 50


@pytest.mark.parametrize("packed", [False, True])
def test_an_export_of_n_step_items_gives_only_those_items(serve, tmp_path, packed):
    source = online(make_episodes(), kind := rc.Transitions(3, 1.0))
    rc.export(source, "t", path := tmp_path / "a.npz", packed=packed)
    for other in (rc.Steps(), rc.Transitions(), rc.Transitions(3, 0.5)):
        assert_refused(path, "n_step=3 and gamma=1.0.*without item=", other)
    client = serve(rc.Table("t", 100))
    rc.load(client, "t", path, item=kind)
    assert_same_tables(client, source)
    assert client.info("t").transitions == kind


@pytest.mark.parametrize("terminal", [True, False])
@pytest.mark.parametrize("options", [{}, {"max_episode_steps": 1}], ids=str)
def test_n_step_items_that_do_not_say_so_are_no_steps_either(terminal, options):
    items = contents(online(make_episodes([20], [terminal]), kind := rc.Transitions(3, 0.5))).data
    assert_refused(items, "n-step transitions.*without item=", kind, **options)


def test_an_export_of_one_step_items_is_steps(tmp_path):
    rc.export(online(make_episodes(), rc.Transitions()), "t", tmp_path / "a.npz")
    assert_same_tables(load(tmp_path / "a.npz", kind := rc.Transitions(3, 0.5)), online(make_episodes(), kind))


def scaled(steps):
    return {**steps, "obs": steps["obs"] / 4}


def scaled_in_place(steps):
    steps["obs"] /= 4
    return steps


@pytest.mark.parametrize("transform", [scaled, scaled_in_place, lambda x: scaled({**x, "next_obs": x["next_obs"] / 4})])
@pytest.mark.parametrize("kind", [rc.Steps(), rc.Transitions(2), rc.Episodes()], ids=type)
def test_a_transform_of_obs_reaches_every_observation(transform, kind, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 150)
    quartered = [{**each, "observations": each["observations"] / 4} for each in make_episodes()]
    assert_same_tables(load(flat(make_episodes()), kind, transform=transform), online(quartered, kind))


def test_a_transform_that_changes_no_obs_still_reaches_the_final_one():
    steps = steps_of(make_episodes([3], [False]), transform=lambda x: {**x, "obs": x["obs"].clip(-2, 2)})
    assert steps["next_obs"][:, 0].tolist() == [1, 2, 2]


@pytest.mark.parametrize(
    "transform",
    [lambda x: {**x, "next_obs": x["next_obs"] * 2}, lambda x: {**x, "obs": x["obs"] + x["reward"][:, None]}],
)
def test_a_transform_that_breaks_the_chain_of_observations_is_refused(transform):
    assert_refused(make_episodes(), "treat obs and next_obs alike", transform=transform)


def test_a_transform_of_rewards_sees_each_step_once():
    seen = []
    load(flat(make_episodes()), transform=lambda steps: seen.extend(steps["action"]) or steps)
    assert seen == flat(make_episodes())["actions"].tolist()


def test_isaac_labs_demos_without_steps_are_skipped(tmp_path):
    start = {"initial_state": {"joints": np.zeros((1, 2))}}
    demo = {**start, "actions": np.ones((4, 2)), "obs": {"joints": np.ones((4, 2))}}
    path = save(tmp_path / "a.hdf5", {"data": {"demo_0": start, "demo_1": demo, "demo_2": start}})
    assert len(steps_of(path)["action"]) == len(steps_of(path, None)["actions"]) == 4


@pytest.mark.parametrize("item", [None, rc.Steps()], ids=["rows", "steps"])
@pytest.mark.parametrize("promise", [{"rows": 12}, {"episodes": 5}], ids=list)
def test_a_source_is_held_to_its_metadata(item, promise, monkeypatch):
    open_source = opening.open_source
    monkeypatch.setattr(opening, "open_source", lambda *given: dataclasses.replace(open_source(*given), **promise))
    with local() as client:
        with pytest.raises(
            rc.InvalidInputError, match=r"its metadata counts (12 rows|5 episodes), but it holds (11|4)$"
        ):
            rc.load(client, "t", make_episodes(), item=item)
        assert client.info("t").num_inserted == 0


@pytest.mark.parametrize("item", [None, rc.Steps()], ids=["rows", "steps"])
def test_a_load_that_may_not_fit_in_memory_says_so_first(serve, tmp_path, item, monkeypatch):
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        file.create_dataset("obs", (50, 64, 64, 3), np.uint8)
        file.update(without(LOG, "obs"))
    monkeypatch.setattr(engine, "memory_limit", lambda: 400_000)
    with serve(rc.Table("t", 50)) as client:
        with pytest.raises(rc.ReplayWarning, match=r"may not fit in memory.*compress=\{'obs': rc.Jpeg.*disk_dir"):
            rc.load(client, "t", path, item=item)
        assert client.info("t").num_inserted == 0
        assert rc.load(client, "t", path, item=item, compress={"obs": rc.Jpeg()}) >= 45
    with rc.local([rc.Table("t", 50)], disk_dir=tmp_path) as client:
        assert rc.load(client, "t", path, item=item) >= 45


def test_observations_of_varying_length_are_steps():
    obs = np.fromiter((np.arange(length) * 1.0 for length in (2, 0, 3, 1)), object)
    client = load({"obs": obs[:-1], "next_obs": obs[1:], "action": np.ones(3), "reward": np.ones(3)}, rc.Steps())
    items = client.get_items("t", client.keys("t")).data
    assert_same([item["next_obs"] for item in items], list(obs[1:]))
    assert [bool(item["truncated"]) for item in items] == [False, False, True]


@pytest.mark.parametrize("through_an_export", [False, True])
def test_an_observation_that_the_file_lacks_is_masked(serve, tmp_path, through_an_export):
    source = {"episode": np.arange(6) // 3, "obs": np.arange(1.0, 7), "action": np.ones(6)}
    options = {"fields": {"reward": None}}
    if through_an_export:
        rc.export(load(source, rc.Steps(), **options), "t", tmp_path / "a.parquet")
        source, options = tmp_path / "a.parquet", {}
    client = serve(rc.Table("t", 10))
    rc.load(client, "t", source, item=rc.Steps(), **options)
    view = rc.Window({"obs": range(4), "action": range(4)}, pad="zeros")
    windows = client.get("t", client.keys("t")[::3], view=view).data
    assert windows["obs"].tolist() == [[1, 2, 3, 0], [4, 5, 6, 0]]
    assert windows["mask"]["obs"].tolist() == windows["mask"]["action"].tolist() == [[True, True, True, False]] * 2


@pytest.mark.parametrize(
    "changed", [{"terminated": LAST & (ROWS < 30), "reward": LAST * 1.0}, {"reward": (ROWS % 10 > 6) * 1.0}]
)
def test_a_notable_share_of_sparse_rewards_is_not_lost(changed):
    assert_refused({**LOG, **changed}, "rewards unlike the others")
    assert steps_of({**LOG, **changed}, fields={"terminated": True})["reward"].tolist() == changed["reward"].tolist()


def test_the_option_that_is_named_keeps_the_rewards_of_rows_flagged_as_time_limits():
    log = {**LOG, "timeouts": LAST, "reward": LAST * 1.0}
    fields = {"terminated": True, "last": "timeouts", "truncated": None}
    assert_refused(log, f"give fields={fields}")
    assert steps_of(log, fields=fields)["reward"].sum() == 5


CAMERAS = {
    "depth": np.ones((50, 8, 8), np.float32),
    "wrist_image": np.ones((50, 192), np.uint8),
    "top": np.array([b"\xff\xd8\xff\xe0 and the rest of a JPEG file"] * 50, object),
}


@pytest.mark.parametrize("name", CAMERAS)
def test_a_camera_of_floats_or_flattened_or_coded_is_not_left_out(name):
    log = {**LOG, "camera_pose": np.ones((50, 4, 4)), "image_path": np.array(["a.jpg"] * 50, object)}
    assert len(steps_of(log)["reward"]) == 45
    assert_refused({**log, name: CAMERAS[name]}, f"'{name}' holds images")


def chained(ends):
    obs = np.arange(len(ends), dtype=np.float32)
    return {"observations": obs, "next_observations": obs + 1, "actions": obs + 1, "rewards": -np.ones_like(obs)}


def test_a_mask_that_is_never_zero_hides_no_terminals():
    log = {**chained(LAST), "masks": np.ones(50, np.float32)}
    assert steps_of({**log, "terminals": LAST})["terminated"].sum() == 5
    assert_refused({**log, "dones": LAST}, "'masks' is never 0.*'not_done': 'masks'.*'ignore': 'masks'")
    assert steps_of({**log, "dones": LAST}, fields={"ignore": "masks"})["terminated"].sum() == 5
    assert steps_of({**log, "dones": LAST}, fields={"not_done": "masks"})["truncated"].sum() == 5


def test_long_episodes_of_one_length_whose_mask_is_never_zero_ran_into_their_time_limit(monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 600)
    ends = np.isin(np.arange(320), (99, 199, 299, 319))
    steps = steps_of({**chained(ends), "dones": ends, "masks": np.ones(320, np.float32)})
    assert steps["truncated"].tolist() == ends.tolist() and not steps["terminated"].any()


@pytest.mark.parametrize("item", [None, rc.Steps()], ids=["rows", "steps"])
def test_the_notice_of_memory_goes_by_what_a_transform_makes(item, monkeypatch):
    def enlarged(rows):
        return {**rows, "obs": rows["obs"].astype(np.uint8).repeat(12_288).reshape(-1, 64, 64, 3)}

    monkeypatch.setattr(engine, "memory_limit", lambda: 400_000)
    with local(50) as client:
        with pytest.raises(rc.ReplayWarning, match="may not fit in memory"):
            rc.load(client, "t", LOG, item=item, transform=enlarged)
        assert client.info("t").num_inserted == 0


def log_of_envs(envs, times, lengths):
    ends = times == np.array(lengths)[envs] - 1
    return {
        "episode": 9 - envs,
        "obs": 100.0 * envs + times,
        "action": times + 1.0,
        "reward": ends + 1.0,
        "terminated": ends,
    }


@pytest.mark.parametrize("block", [1, 3])
def test_episodes_that_come_in_blocks_or_end_at_different_times_are_brought_together(block, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 100)
    lengths = (5, 12, 9)
    rows = sorted((time // block, env, time) for env, length in enumerate(lengths) for time in range(length))
    log = log_of_envs(*np.array(rows).T[1:], lengths)
    assert steps_of(log)["obs"].tolist() == sorted(log["obs"])
    assert rc.open_dataset(log).num_episodes == 3
    assert steps_of(log, None, episodes=[0])["obs"].tolist() == [0, 1, 2, 3, 4]


def test_blocks_of_envs_with_several_episodes_are_brought_together():
    _, envs, times = np.array(sorted((time // 3, env, time) for env in range(2) for time in range(10))).T
    log = {**without(log_of_envs(envs, times, (10, 10)), "episode"), "env_id": envs, "terminated": times % 5 == 4}
    assert_refused(log, "'episode': 'env_id'", max_episode_steps=math.inf)
    assert steps_of(log, fields={"episode": "env_id"})["obs"].tolist() == sorted(log["obs"])


@pytest.mark.parametrize("flags", [{}, {"terminated": LAST & (ROWS != 9)}])
def test_joined_recordings_may_use_an_id_again(flags):
    steps = steps_of({**LOG, **flags, "episode": ROWS // 10 % 3}, fields={"reward": None})
    assert steps["obs"].tolist() == ROWS.tolist()
    assert (steps["terminated"] | steps["truncated"]).tolist() == LAST.tolist()


def test_episodes_are_not_chosen_among_shuffled_rows():
    order = np.random.default_rng(0).permutation(50)
    with pytest.raises(rc.InvalidInputError, match="shuffled"):
        load({name: column[order] for name, column in LOG.items()}, None, episodes=[1])


def walks(envs, times=300):
    """Observations of shape (times, envs, 4) that move little from step to step."""
    random = np.random.default_rng(0)
    return (random.normal(size=(envs, 4)) + 0.02 * random.normal(size=(times, envs, 4)).cumsum(0)).astype("f4")


def log_of(obs, length=math.inf):
    ones = np.ones(len(obs))
    return {"obs": obs, "action": ones, "reward": ones, "timeouts": np.arange(len(obs)) % length == length - 1}


@pytest.mark.parametrize("envs", [2, 5, 64])
def test_observations_show_that_envs_take_turns(envs):
    log = log_of(walks(envs).reshape(-1, 4))
    assert_refused(log, f"continued {envs} rows later.*'episode': 'env_id'.*'episode': None")
    assert rc.load(local(20_000), "t", log, item=rc.Steps(), fields={"episode": None}) == 300 * envs - 1
    log["env_id"] = np.arange(300 * envs) % envs
    assert rc.load(local(20_000), "t", log, item=rc.Steps(), fields={"episode": "env_id"}) == 299 * envs


def test_one_env_that_oscillates_repeats_itself_or_is_noise_is_not_taken_for_several():
    random = np.random.default_rng(0)
    swinging = np.column_stack([walks(1)[:, 0], np.arange(300) % 2 + random.normal(0, 0.01, 300)])
    repeating = np.tile(random.normal(size=(5, 3)), (60, 1))
    for obs in (swinging, repeating, random.normal(size=(300, 1))):
        assert len(steps_of(log_of(obs))["obs"]) == 299
    assert len(steps_of(log_of(repeating + random.normal(0, 0.01, (300, 3)), 5))["obs"]) == 240


def next_step_log(envs):
    """What a Gymnasium vector env gives by default, env after env, and the rows that are resets."""
    env = gym.make_vec("CartPole-v1", envs)
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    rows = []
    for _ in range(150):
        next_obs, reward, terminated, truncated, _ = env.step(action := env.action_space.sample())
        rows.append((obs, action, reward, terminated, truncated, next_obs, np.arange(envs)))
        obs = next_obs
    names = ("obs", "action", "reward", "terminated", "truncated", "next_obs", "env_id")
    return {name: np.concatenate(np.stack(column, 1)) for name, column in zip(names, zip(*rows))}


@pytest.mark.parametrize("chunk_bytes", [50, 2**24])
@pytest.mark.parametrize("left_out", [(), ("next_obs",)], ids=str)
def test_the_resets_of_next_step_autoreset_are_no_steps(left_out, chunk_bytes, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", chunk_bytes)
    log = without(next_step_log(2), *left_out)
    steps = {name: column[log["reward"] > 0] for name, column in log.items()}
    fields = {"episode": "env_id"}
    assert_refused(log, "alignment='next_step'.*alignment='departure'", fields=fields)
    assert_same_tables(load(log, fields=fields, alignment="next_step"), load(steps, fields=fields))
    assert (steps_of(log, fields=fields, alignment="departure")["reward"] == 0).any()


def test_a_first_step_without_a_reward_is_no_reset():
    assert len(steps_of({**LOG, "terminals": LAST, "reward": ROWS % 10 * 1.0})["obs"]) == 50
    starts_late = {**chained(LAST), "terminals": LAST, "rewards": (ROWS % 10 > 0) + (ROWS == 0) * 1.0}
    starts_late["next_observations"][LAST] = -1
    assert len(steps_of(starts_late)["obs"]) == 50
