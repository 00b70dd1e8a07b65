"""The buffer on its own, fed with RLlib's episodes."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import replay_core as rc
import replay_ray


def make_buffer(client=None, **options):
    return replay_ray.EpisodeBuffer(
        client or rc.local([rc.Table("replay", 10_000, sampler=rc.Prioritized(1))]), **options
    )


def chunk(name, start, obs, rewards, *, end=None, lookback=0, numpy=True):
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    episode = SingleAgentEpisode(
        name, observations=list(obs), actions=[np.int32(start - lookback + i) for i in range(len(rewards))],
        rewards=list(rewards), terminated=end == "terminated", truncated=end == "truncated", t_started=start,
        len_lookback_buffer=lookback,
    )  # fmt: skip
    return episode.to_numpy() if numpy else episode


def contents(buffer):
    return buffer.client.get("replay", buffer.client.keys("replay")).data


@pytest.mark.parametrize("n_step", [1, 2, 5, (1, 4)])
@pytest.mark.parametrize("seed", range(3))
def test_items_match_a_plain_model_however_episodes_are_chunked(n_step, seed):
    random, gamma = np.random.default_rng(seed), 0.9
    episodes = [
        (random.normal(size=random.integers(1, 15)), random.choice(["terminated", "truncated"])) for _ in range(12)
    ]
    buffer, done = make_buffer(n_step=n_step, gamma=gamma), [0] * len(episodes)
    while running := [e for e, (rewards, _) in enumerate(episodes) if done[e] < len(rewards)]:
        chunks = []
        for e in random.choice(running, 4):  # one episode may come twice in a call
            (rewards, end), start = episodes[e], done[e]
            done[e] = stop = min(start + int(random.integers(0, 5)), len(rewards))
            back = min(start, int(random.integers(3)))
            obs = [{"id": np.int64(e), "t": (np.float32(t),)} for t in range(start - back, stop + 1)]
            end = end if stop == len(rewards) else None
            numpy = stop > start and random.random() < 0.7
            chunks.append(chunk(str(e), start, obs, rewards[start - back : stop], end=end, lookback=back, numpy=numpy))
        buffer.add(chunks)

    items, spans = contents(buffer), set()
    starts = list(zip(items["obs"]["id"], items["obs"]["t"][0].astype(int)))
    assert sorted(starts) == [(e, t) for e, (rewards, _) in enumerate(episodes) for t in range(len(rewards))]
    for row, (e, t) in enumerate(starts):
        (rewards, end), stop = episodes[e], int(items["next_obs"]["t"][0][row])
        last = stop == len(rewards)
        if not last:
            spans.add(stop - t)
        assert items["next_obs"]["id"][row] == e and items["action"][row] == t and 0 < stop - t <= np.max(n_step)
        assert items["reward"][row] == pytest.approx(sum(gamma**i * r for i, r in enumerate(rewards[t:stop])), abs=1e-6)
        assert items["terminated"][row] == (last and end == "terminated")
        assert items["truncated"][row] == (last and end == "truncated")
        assert items["discount"][row] == pytest.approx(0 if items["terminated"][row] else gamma ** (stop - t))
    assert spans == ({1, 2, 3} if n_step == (1, 4) else {n_step})


def test_no_item_spans_a_lost_chunk():
    buffer = make_buffer(n_step=3, gamma=0.5)
    buffer.add(chunk("a", 0, [0.0, 1.0, 2.0], [1.0, 2.0]))
    buffer.add(chunk("a", 5, [5.0, 6.0], [4.0], end="terminated"))
    items = contents(buffer)
    assert list(zip(items["obs"], items["next_obs"], items["reward"], items["discount"])) == [
        (0, 2, 2, 0.25), (1, 2, 2, 0.5), (5, 6, 4, 0),
    ]  # fmt: skip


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


def test_items_of_another_gamma_keep_their_discount():
    old = make_buffer(n_step=2, gamma=0.5)
    old.add(chunk("a", 0, [0.0, 1.0, 2.0], [1.0, 2.0]))
    with pytest.warns(rc.ReplayWarning, match="gamma=0.9"):
        (episode,) = make_buffer(old.client, gamma=0.9).sample(1)
    assert 0.9 ** episode.get_extra_model_outputs("n_step", 0) == pytest.approx(0.25)


def test_bad_calls_are_refused():
    buffer = make_buffer(n_step=2)
    buffer.add(chunk("a", 0, [0.0, 1.0], [1.0], end="truncated"))
    with pytest.raises(ValueError, match="no sample"):
        buffer.update_priorities([1.0])
    with pytest.raises(ValueError, match="n_step=3"):
        buffer.sample(1, n_step=3)
    with pytest.raises(ValueError, match="not sequences"):
        buffer.sample(1, batch_length_T=8)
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
    restore_items(client, "replay", io.BytesIO(SAVED.read_bytes()), "fixture", None)
    info, data = client.get("replay", client.keys("replay"))
    assert info.priority.tolist() == [1, 2, 3]
    assert data["obs"]["pair"][1].tolist() == [4, 5, 6] and data["reward"].dtype == np.float32


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "newer"])
def test_a_damaged_file_is_refused_and_the_items_stay(damage):
    from replay_ray._rllib.saving import restore_items

    good, newer = SAVED.read_bytes(), io.BytesIO()
    with zipfile.ZipFile(newer, "w") as archive:
        archive.writestr("manifest.json", json.dumps({"version": 2}))
    flipped = good[:200] + bytes([good[200] ^ 1]) + good[201:]
    content = {"empty": b"", "cut": good[:-40], "flipped": flipped, "newer": newer.getvalue()}[damage]
    client = rc.local([rc.Table("replay", 10)])
    client.insert("replay", np.zeros(2))
    with pytest.raises(rc.CheckpointError, match=r"the\.zip"):
        restore_items(client, "replay", io.BytesIO(content), "the.zip", None)
    assert client.info("replay").size == 2
