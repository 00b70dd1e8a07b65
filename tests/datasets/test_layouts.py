"""Each layout, against what its own library reads from the same file. `recorded/README.md` says who wrote which."""

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

import replay_core as rc
from replay_core.datasets import columns
from tests.datasets.layout_support import (
    EPISODES,
    KIND,
    RECORDED,
    assert_reads_as_its_library,
    expected,
    joined,
    layout_of,
    load,
    padded,
    steps_of,
)
from tests.datasets.support import assert_same, assert_same_tables, make_episodes, online, save

pytestmark = pytest.mark.filterwarnings("error::replay_core.ReplayWarning")


@pytest.mark.parametrize("chunk_bytes", [40, 2**24])
@pytest.mark.parametrize(
    ("path", "name", "layout"),
    [
        ("d3rlpy.h5", "d3rlpy", "d3rlpy"),
        ("tianshou.h5", "tianshou", "Tianshou"),
        ("tianshou-vector.h5", "tianshou-vector", "Tianshou"),
        ("imitation", "imitation", "imitation"),
        ("imitation-old.npz", "imitation-old", "imitation, before 0.4"),
        ("ogbench.npz", "ogbench", "OGBench"),
        ("ogbench-regular.npz", "ogbench", "OGBench"),
        ("ogbench-compact.npz", "ogbench", "OGBench, compact"),
        ("torchrl", "torchrl", "TorchRL"),
    ],
)
def test_steps_are_those_that_the_files_own_library_reads(path, name, layout, chunk_bytes, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", chunk_bytes)
    assert_reads_as_its_library(path, name, layout)


def test_a_tianshou_buffer_gives_only_its_filled_slots_as_rows():
    assert steps_of(RECORDED / "tianshou.h5", None)["rew"].tolist() == expected("tianshou")["reward"].tolist()
    assert len(expected("tianshou")["reward"]) == 8


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_keeps_a_multidiscrete_axis_and_aligns_an_observation_in_infos(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = EpisodeBuffer(
        observations=np.arange(4),
        actions=np.arange(3)[:, None],
        rewards=[0.0] * 3,
        terminations=[False, False, True],
        truncations=[False] * 3,
        infos={"qpos": np.arange(4.0), "time": np.arange(4)},
    )
    spaces = {"observation_space": gym.spaces.Discrete(9), "action_space": gym.spaces.MultiDiscrete([9])}
    minari.create_dataset_from_buffers("one-v0", [episode], **spaces)
    steps = steps_of("one-v0", fields={"obs": "infos/qpos", "extras": "infos/time"})
    assert steps["action"].tolist() == [[0], [1], [2]]
    assert [steps[key].tolist() for key in ("obs", "next_obs", "extras")] == [[0, 1, 2], [1, 2, 3], [1, 2, 3]]


# The layouts below are written here, from their libraries' sources or specifications. Each holds `EPISODES`.


def assert_holds_the_episodes(source, layout, **options):
    assert layout_of(source) == layout
    assert_same_tables(load(source, KIND, **options), online(EPISODES, KIND))


def test_drq_v2(tmp_path):
    for index, each in enumerate(EPISODES):
        rows = padded(each, "front", "front")
        arrays = {"reward": rows["reward"][:, None], "discount": 1.0 - rows["is_terminal"][:, None]}
        name = f"20240101T000000_{index + 8}_{len(each['actions'])}.npz"
        save(tmp_path / name, {"observation": each["observations"], "action": rows["action"], **arrays})
    assert_holds_the_episodes(tmp_path, "DrQ-v2")


def test_dreamer(tmp_path):
    for index, each in enumerate(EPISODES):
        rows = padded(each, "front", "front")
        rows.update(vector=each["observations"], discount=1.0 - rows["is_terminal"], logprob=rows["reward"])
        save(tmp_path / f"2024010{index}T000000-f00d-{len(rows['reward'])}.npz", rows)
    assert_holds_the_episodes(tmp_path, "Dreamer", fields={"obs": "vector"})
    assert steps_of(tmp_path)["obs"].keys() == {"vector"}


def test_dreamer_with_the_names_of_rlds(tmp_path):
    rows = joined([{"observation": each["observations"], **padded(each, "front", "front")} for each in EPISODES])
    assert_holds_the_episodes(save(tmp_path / "a.npz", rows), "Dreamer")


def test_dreamer_v3_has_the_reward_that_arrived_and_the_action_that_departs(tmp_path):
    rows = joined([{"vector": each["observations"], **padded(each, "back", "front")} for each in EPISODES])
    path = save(tmp_path / "chunk.npz", {**rows, "stepid": np.zeros((len(rows["reward"]), 20), np.uint8)})
    assert_holds_the_episodes(path, "DreamerV3", fields={"obs": "vector"})


def rlds_steps(episode):
    rows = padded(episode, "back", "back")
    return {"observation": episode["observations"], "discount": np.pad(1.0 - episode["terminals"], (0, 1)), **rows}


def one_by_one(steps):
    return [{key: column[row] for key, column in steps.items()} for row in range(len(steps["reward"]))]


def as_tf_dataset(steps):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(steps)


@pytest.mark.parametrize("form", [dict, one_by_one, as_tf_dataset])
def test_rlds_episodes(form):
    episodes = [{"steps": form(rlds_steps(each)), "episode_metadata": {"file_path": "a"}} for each in EPISODES]
    assert_holds_the_episodes(episodes, "RLDS")
    for path in ("observation", "steps/observation"):
        assert_same_tables(load(iter(episodes), KIND, fields={"obs": path}), online(EPISODES, KIND))


def test_rlds_steps_in_a_flat_file(tmp_path):
    assert_holds_the_episodes(save(tmp_path / "a.parquet", joined(list(map(rlds_steps, EPISODES)))), "RLDS steps")


def test_maniskill(tmp_path):
    trajectories = {
        f"traj_{index}": {
            "obs": {"agent": {"qpos": each["observations"]}},
            "env_states": {"actors": {"cube": each["observations"]}},
            "actions": each["actions"],
            "rewards": each["rewards"],
            "terminated": each["terminals"],
            "truncated": each["timeouts"],
            "success": each["terminals"],
        }
        for index, each in enumerate(EPISODES)
    }
    path = save(tmp_path / "a.h5", trajectories)
    assert_holds_the_episodes(path, "ManiSkill", fields={"obs": "obs/agent/qpos"})
    assert_holds_the_episodes(path, "ManiSkill", fields={"obs": "env_states/actors/cube"})
    with h5py.File(path, "a") as file:  # as it records by default
        for group in file.values():
            del group["obs/agent"], group["rewards"]
    steps = steps_of(path)
    assert_same(steps["obs"]["actors"]["cube"], steps_of(EPISODES)["obs"])
    assert not steps["reward"].any()


def test_isaac_lab_records_states_after_each_step(tmp_path):
    demos = {
        f"demo_{index}": {
            "initial_state": {"robot": {"joints": each["observations"][:1]}},
            "states": {"robot": {"joints": each["observations"][1:]}},
            "obs": {"joints": each["observations"][:-1]},
            "actions": each["actions"],
            "rewards": each["rewards"],
        }
        for index, each in enumerate(EPISODES)
    }
    path = save(tmp_path / "a.hdf5", {"data": demos})
    with h5py.File(path, "a") as file:
        for group, each in zip(file["data"].values(), EPISODES):
            group.attrs["success"] = each["terminals"][-1]
    assert_holds_the_episodes(path, "Isaac Lab", fields={"obs": "states/robot/joints"})
    assert steps_of(path)["obs"]["joints"][:, 0].tolist() == [0, 1, 2, 200, 201, 202, 203, 300, 301]


def test_stable_baselines_expert_file(tmp_path):
    rows = joined([{**each, "observations": each["observations"][:-1]} for each in make_episodes()])
    expert = {"obs": rows["observations"], "actions": rows["actions"][:, None], "rewards": rows["rewards"]}
    starts = rows["actions"] % 10 == 0
    path = save(tmp_path / "a.npz", {**expert, "episode_starts": starts, "episode_returns": np.ones(4)})
    assert layout_of(path) == "Stable Baselines expert"
    steps = steps_of(path)
    assert steps["action"].tolist() == [0, 1, 20, 21, 22, 23, 30]
    assert (steps["next_obs"][:, 0] - steps["obs"][:, 0] == 1).all()
    assert_same(steps_of(path, None), {**expert, "episode_starts": starts})


def test_a_torchrl_rollout_in_memory_follows_the_chosen_observation():
    rows = joined(
        [
            {
                "speed": each["observations"][:-1],
                "pixels": each["observations"][:-1] * 2,
                "action": each["actions"],
                "done": np.zeros((len(each["actions"]), 1), bool),
                "next": {
                    "speed": each["observations"][1:],
                    "pixels": each["observations"][1:] * 2,
                    "reward": each["rewards"][:, None],
                    "terminated": each["terminals"][:, None],
                    "done": (each["terminals"] | each["timeouts"])[:, None],
                },
            }
            for each in EPISODES
        ]
    )
    assert_holds_the_episodes(rows, "TorchRL", fields={"obs": "speed"})
    assert steps_of(rows)["next_obs"].keys() == {"speed", "pixels"}


def test_a_file_that_only_resembles_a_layout_is_named(tmp_path):
    path = save(tmp_path / "a.h5", {"columns": np.array([b"actions"]), "actions_0": [1], "rewards_0": [1]})
    with pytest.raises(rc.InvalidInputError, match=r"a\.h5: it looks like the layout of d3rlpy"):
        load(path)
