"""The buffer on its own, fed with RLlib's episodes."""

import io
import itertools
import json
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest

import replay_core as rc
import replay_ray
from tests.interrupts.tracing import Interrupt


def make_buffer(client=None, **options):
    return replay_ray.EpisodeBuffer(
        client or rc.local([rc.Table("replay", 10_000, sampler=rc.Prioritized(1))]), **options
    )


def without_steps():
    """Only a table whose remover is `Fifo` can hold steps."""
    return rc.local([rc.Table("replay", 10_000, sampler=rc.Prioritized(1), remover=rc.Uniform())])


def chunk(name, start, obs, rewards, *, end=None, lookback=0, numpy=True):
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    episode = SingleAgentEpisode(
        name, observations=list(obs), actions=[np.int32(start - lookback + i) for i in range(len(rewards))],
        rewards=list(rewards), terminated=end == "terminated", truncated=end == "truncated", t_started=start,
        len_lookback_buffer=lookback,
    )  # fmt: skip
    return episode.to_numpy() if numpy else episode


def contents(buffer, view=None, table="replay"):
    return buffer.client.get(table, buffer.client.keys(table), view=view).data


def add_in_random_chunks(buffer, seed):
    """Returns each episode's rewards and how it ends. An observation tells its episode and step."""
    random = np.random.default_rng(seed)
    episodes = [
        (random.normal(size=random.integers(1, 15)), random.choice(["terminated", "truncated"])) for _ in range(80)
    ]
    done = [0] * len(episodes)
    while running := [e for e, (rewards, _) in enumerate(episodes) if done[e] < len(rewards)]:
        chunks = []
        for e in random.choice(running, 200):  # more than one writer's envs, and an episode may come twice in a call
            rewards, end = episodes[e]
            start = done[e]
            done[e] = stop = min(start + int(random.integers(0, 5)), len(rewards))
            back = min(start, int(random.integers(3)))
            obs = [{"id": np.int64(e), "t": (np.float32(t),)} for t in range(start - back, stop + 1)]
            end = end if stop == len(rewards) else None
            numpy = stop > start and random.random() < 0.7
            chunks.append(chunk(str(e), start, obs, rewards[start - back : stop], end=end, lookback=back, numpy=numpy))
        buffer.add(chunks)
    return episodes


def check_against_model(episodes, columns, gamma):
    """Returns the spans of the rows that stop short of their episode's end."""
    spans = []
    for row, (e, t) in enumerate(zip(columns["obs"]["id"], columns["obs"]["t"][0].astype(int))):
        rewards, end = episodes[e]
        stop = int(columns["new_obs"]["t"][0][row])
        is_last = stop == len(rewards)
        if not is_last:
            spans.append(stop - t)
        assert (columns["new_obs"]["id"][row], columns["actions"][row]) == (e, t)
        expected = sum(gamma**i * reward for i, reward in enumerate(rewards[t:stop]))
        assert columns["rewards"][row] == pytest.approx(expected, abs=1e-5)
        assert columns["terminateds"][row] == (is_last and end == "terminated")
        assert columns["truncateds"][row] == (is_last and end == "truncated")
        assert columns["terminateds"][row] or columns["n_step"][row] == stop - t
    return spans


def sample_columns(buffer, rows, **options):
    return buffer.sample(rows, **options).train_batch()["default_policy"]


@pytest.mark.parametrize("holds_steps", [True, False])
@pytest.mark.parametrize("n_step", [1, 2, 5, (1, 4)])
def test_rows_match_a_plain_model_however_episodes_are_chunked(n_step, holds_steps):
    buffer = make_buffer(None if holds_steps else without_steps(), n_step=n_step, gamma=0.9, seed=1)
    episodes = add_in_random_chunks(buffer, seed=2)
    assert (buffer.client.info("replay").steps is not None) == holds_steps
    obs = contents(buffer)["obs"]
    every_step = [(e, t) for e, (rewards, _) in enumerate(episodes) for t in range(len(rewards))]
    assert sorted(zip(obs["id"], obs["t"][0])) == every_step
    spans = check_against_model(episodes, sample_columns(buffer, 2000), 0.9)
    assert set(spans) == ({1, 2, 3} if n_step == (1, 4) else {n_step})


def test_each_sample_chooses_its_own_span_and_gamma_for_all_steps():
    buffer = make_buffer(n_step=3, gamma=0.9)
    episodes = add_in_random_chunks(buffer, seed=3)
    with warnings.catch_warnings():
        warnings.simplefilter("error", rc.ReplayWarning)
        assert set(check_against_model(episodes, sample_columns(buffer, 500, n_step=2, gamma=0.5), 0.5)) == {2}


def test_a_range_of_spans_is_drawn_for_each_row():
    buffer = make_buffer(n_step=(1, 4), seed=0)
    buffer.add(chunk("a", 0, [0.0, 1.0, 2.0, 3.0], [1.0] * 3))  # only the first step has its longest span
    columns = sample_columns(buffer, 3000)
    assert set(columns["obs"]) == {0}
    np.testing.assert_allclose(np.bincount(columns["n_step"]), [0, 1000, 1000, 1000], rtol=0.1)


def test_no_row_spans_a_lost_chunk():
    buffer = make_buffer(n_step=3, gamma=0.5)
    buffer.add(chunk("a", 0, [0.0, 1.0, 2.0], [1.0, 2.0]))
    buffer.add(chunk("a", 5, [5.0, 6.0], [4.0], end="terminated"))
    items = contents(buffer, rc.Transitions(3, 0.5))
    assert list(zip(items["obs"], items["next_obs"], items["reward"], items["discount"])) == [
        (0, 2, 2, 0.25), (1, 2, 2, 0.5), (5, 6, 4, 0),
    ]  # fmt: skip


def test_episodes_that_never_end_make_way(monkeypatch):
    monkeypatch.setattr("replay_ray._rllib.chunks._MOST_OPEN", 64)
    buffer = make_buffer(n_step=2)
    buffer.add([chunk(str(e), 0, [float(e), e + 0.5], [1.0]) for e in range(70)])
    items = contents(buffer)
    assert items["obs"].tolist() == list(range(6)) and items["truncated"].all()


def test_a_weight_is_the_priority_of_just_those_steps():
    buffer = make_buffer()
    for name, weight in enumerate([5.0, 2.0, None]):
        buffer.add(chunk(str(name), 0, [0.0, 1.0], [1.0], end="terminated"), weight)
    assert buffer.client.get("replay", buffer.client.keys("replay")).info.priority.tolist() == [5, 2, 5]


def test_ctrl_c_in_add_never_joins_steps_that_were_not_neighbours():
    buffer = make_buffer(n_step=2, gamma=1.0)

    def steps(start):
        return chunk("a", start, np.arange(start, start + 3.0), [1.0, 1.0])

    for line in itertools.count():
        buffer.add(steps(4 * line))
        interrupt = Interrupt(line, files=("replay_ray",))
        interrupt.call(buffer.add, steps(4 * line + 2))
        if interrupt.where is None:
            break
    buffer.flush()
    items = contents(buffer, rc.Transitions(2, 1.0))
    assert line > 30
    np.testing.assert_array_equal(items["next_obs"] - items["obs"], items["reward"])
    assert len(set(items["obs"])) == len(items["obs"])
    assert set(items["obs"]) >= {4 * each + step for each in range(line + 1) for step in (0, 1)}


@pytest.mark.parametrize(
    ("frame", "depth", "axis", "options"),
    [
        ((1, 48, 48), 4, 0, {}),
        ((48, 48, 1), 4, 2, {}),
        ((48, 48, 3), 4, 2, {}),
        ((1, 48, 48, 3), 4, 0, {}),
        ((48, 48, 1), 3, 2, {"frame_stack": 3}),
    ],
)
def test_stacks_are_stored_by_frame_and_come_back_whole(frame, depth, axis, options):
    frames = np.random.default_rng(0).integers(256, size=(100 + depth, *frame), dtype=np.uint8)  # will not compress
    stacks = [np.concatenate(frames[t : t + depth], axis) for t in range(101)]
    obs = [{"pixels": stack, "t": np.int64(t)} for t, stack in enumerate(stacks)]
    buffer = make_buffer(n_step=2, **options)
    for start in range(0, 100, 4):
        buffer.add(chunk("a", start, obs[start : start + 5], [0.0] * 4))
    assert buffer.client.info("replay").bytes < 1.2 * frames.nbytes
    columns = sample_columns(buffer, 50)
    for name in ("obs", "new_obs"):
        np.testing.assert_array_equal(columns[name]["pixels"], np.array(stacks)[columns[name]["t"]])


def test_a_table_of_transitions_keeps_its_fields_as_they_are():
    obs = np.random.default_rng(0).integers(256, size=(4, 32, 32, 4), dtype=np.uint8)
    client = rc.local([rc.Table("replay", 10)])
    buffer = make_buffer(client, n_step=2, gamma=0.5)
    with client.env_writer({"replay": rc.Transitions(2, 0.5)}, autoreset="disabled") as writer:
        writer.reset(obs[0])
        writer.step(np.int32(0), obs[1], 1.0, True, False)
    buffer.add(chunk("a", 0, obs[1:], [1.0, 2.0], end="terminated"))
    items = contents(buffer)
    np.testing.assert_array_equal(items["obs"], obs[:3])
    assert items["reward"].tolist() == [1, 2, 2]
    assert sample_columns(buffer, 4)["obs"].shape == (4, 32, 32, 4)


def test_a_table_that_cannot_hold_steps_gets_transitions():
    buffer = make_buffer(rc.local([rc.Table.queue("replay", 10)]), n_step=2, gamma=0.5)
    buffer.add(chunk("a", 0, [0.0, 1.0, 2.0], [1.0, 2.0], end="terminated"))
    assert sample_columns(buffer, 2)["rewards"].tolist() == [2, 2]


def test_a_first_sample_does_not_wait_for_steps_that_the_buffer_holds_back():
    buffer = make_buffer(n_step=3, gamma=0.5, timeout=5)
    buffer.add(chunk("a", 0, [0.0, 1.0], [1.0]))
    assert buffer.sample(2)[0].get_extra_model_outputs("n_step", 0) == 1


def test_weights_and_episodes_match_rllibs_buffer():
    from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer

    seen = []
    for buffer in make_buffer(n_step=2, gamma=0.5), PrioritizedEpisodeReplayBuffer(100, alpha=1):
        buffer.add([chunk("a", 0, [0.0, 1.0, 2.0], [1.0, 2.0], end="terminated")])
        buffer.add([chunk("b", 0, [10.0, 11.0, 12.0], [3.0, 4.0], end="truncated")])
        for _ in range(2):
            episodes = buffer.sample(200, n_step=2, gamma=0.5, beta=0.5)
            buffer.update_priorities(np.array([4.0 if each.get_observations(0) == 10 else 1.0 for each in episodes]))
        assert len(episodes) == len({each.id_ for each in episodes}) == 200
        seen.append({
            (*each.get_observations(), each.get_actions(0), each.get_rewards(0), each.is_terminated, each.is_truncated,
             round(float(each.get_extra_model_outputs("weights", 0)), 5))
            for each in episodes if each.get_observations(0) in (0, 10)  # RLlib's never gives an episode's last step
        })  # fmt: skip
    assert seen[0] == seen[1] == {(0, 2, 0, 2, True, False, 1), (10, 12, 0, 5, False, True, 0.5)}


def test_the_table_holds_actions_in_the_environments_units():
    from gymnasium.spaces import Box
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    buffer = make_buffer(action_space=Box(0, 10, (1,)), normalize_actions=True)
    buffer.add(
        SingleAgentEpisode(observations=[0.0, 1.0], actions=[np.float32([0.5])], rewards=[0.0], len_lookback_buffer=0)
    )
    assert contents(buffer)["action"].tolist() == [[7.5]]
    assert buffer.sample(1)[0].get_actions(0).tolist() == [0.5]


def test_finished_transitions_of_another_gamma_keep_their_discount():
    old = make_buffer(without_steps(), n_step=2, gamma=0.5)
    old.add(chunk("a", 0, [0.0, 1.0, 2.0], [1.0, 2.0]))
    with pytest.warns(rc.ReplayWarning, match="gamma=0.9"):
        (episode,) = make_buffer(old.client, gamma=0.9).sample(1)
    assert 0.9 ** episode.get_extra_model_outputs("n_step", 0) == pytest.approx(0.25)


def test_a_writer_of_transitions_can_feed_the_table_after_rllib():
    buffer = make_buffer(n_step=2, gamma=0.5)
    buffer.add(chunk("a", 0, [0.0, 1.0, 2.0], [1.0, 2.0], end="terminated"))
    with buffer.client.env_writer({"replay": rc.Transitions(2, 0.5)}, autoreset="disabled") as writer:
        writer.reset(10.0)
        writer.step(0, 11.0, 4.0, False, False)
        writer.step(1, 12.0, 8.0, True, False)
    assert contents(buffer)["reward"].tolist() == [2, 2, 8, 8]

    finished = contents(buffer)
    buffer.client.insert("replay", finished)
    for name in ("reward", "discount"):
        assert contents(buffer)[name].tolist() == finished[name].tolist() * 2


def test_bad_calls_are_refused():
    buffer = make_buffer(without_steps(), n_step=2)
    buffer.add(chunk("a", 0, [0.0, 1.0], [1.0], end="truncated"))
    with pytest.raises(ValueError, match="weight must be"):
        buffer.add([], np.nan)
    with pytest.raises(ValueError, match="no sample"):
        buffer.update_priorities([1.0])
    with pytest.raises(ValueError, match="n_step=3"):
        buffer.sample(1, n_step=3)
    with pytest.raises(ValueError, match="not sequences"):
        buffer.sample(1, batch_length_T=8)
    with pytest.raises(ValueError, match="include_infos=True"):
        buffer.sample(1, include_infos=True)
    with pytest.raises(ValueError, match="single-agent"):
        buffer.add([{"obs": 1}])
    buffer.sample(1)
    with pytest.raises(ValueError, match=r"(?i)nan"):
        buffer.update_priorities([np.nan])
    other = rc.local([rc.Table("replay", 10)])
    other.insert("replay", {"x": np.zeros(1)})
    with pytest.raises(rc.SignatureError, match=r"fields \['x'\]"):
        make_buffer(other)


SAVED = Path(__file__).with_name("replay_items_v1.zip")


def test_the_first_format_is_still_read():
    from replay_ray._rllib.saving import restore_items

    client = rc.local([rc.Table("replay", 10)])
    restore_items(client, "replay", SAVED, None)
    info, data = client.get("replay", client.keys("replay"))
    assert info.priority.tolist() == [1, 2, 3]
    assert data["obs"]["pair"][1].tolist() == [4, 5, 6] and data["reward"].dtype == np.float32


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "newer"])
def test_a_damaged_file_is_refused_and_the_items_stay(damage, tmp_path):
    from replay_ray._rllib.saving import restore_items

    good, newer = SAVED.read_bytes(), io.BytesIO()
    with zipfile.ZipFile(newer, "w") as archive:
        archive.writestr("manifest.json", json.dumps({"version": 2}))
    flipped = good[:200] + bytes([good[200] ^ 1]) + good[201:]
    content = {"empty": b"", "cut": good[:-40], "flipped": flipped, "newer": newer.getvalue()}[damage]
    client = rc.local([rc.Table("replay", 10)])
    client.insert("replay", np.zeros(2))
    (tmp_path / "the.zip").write_bytes(content)
    with pytest.raises(rc.CheckpointError, match=r"the\.zip"):
        restore_items(client, "replay", tmp_path / "the.zip", None)
    assert client.info("replay").size == 2


def test_an_empty_table_of_the_first_format_is_read(tmp_path):
    from replay_ray._rllib.saving import restore_items

    with zipfile.ZipFile(tmp_path / "empty.zip", "w") as archive:
        archive.writestr("manifest.json", json.dumps({"version": 1, "parts": 0, "nesting": None}))
    client = rc.local([rc.Table("replay", 10)])
    restore_items(client, "replay", tmp_path / "empty.zip", None)
    assert client.info("replay").size == 0
