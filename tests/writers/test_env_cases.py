"""Small inputs with known items."""

import collections

import gymnasium as gym
import numpy as np
import pytest

import replay_core as rc
from tests.writers.counters import MODES, Counter, contents, roll, single, table


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_stores_the_same_transitions(serve, mode):
    envs = gym.vector.SyncVectorEnv([lambda: Counter(2), lambda: Counter(3, 10_000)], autoreset_mode=MODES[mode])
    client = serve(table())
    with client.env_writer({"t": rc.Transitions()}, env=envs) as writer:
        assert (writer.num_envs, writer.autoreset) == (2, mode)
        roll(writer, envs, 12, lambda obs: (obs % 1000).astype(int))
    data = contents(client)
    assert len(data["obs"]) == (17 if mode == "next_step" else 24)
    assert (data["next_obs"] == data["obs"] + 1).all() and (data["action"] == data["obs"] % 1000).all()
    for base, length in (0, 2), (10_000, 3):
        own = data["obs"] // 10_000 == base // 10_000
        times = [(episode, time) for episode in range(6) for time in range(length)][: own.sum()]
        assert data["obs"][own].tolist() == [base + 100 * episode + time for episode, time in times]
        assert data["reward"][own].tolist() == [time + 1 for _, time in times]
        assert data["terminated"][own].tolist() == [time == length - 1 for _, time in times]


@pytest.mark.parametrize("mode", MODES)
def test_a_time_limit_keeps_its_last_observation(serve, mode):
    envs = gym.vector.SyncVectorEnv([lambda: Counter(2, terminates=False)], autoreset_mode=MODES[mode])
    client = serve(table())
    with client.env_writer({"t": rc.Transitions(gamma=0.5)}, env=envs) as writer:
        roll(writer, envs, 2 + (mode == "next_step"))
    last = {name: column[-1] for name, column in contents(client).items()}
    assert [last[name] for name in ("obs", "next_obs", "truncated", "terminated", "discount")] == [
        1,
        2,
        True,
        False,
        0.5,
    ]


@pytest.mark.parametrize(("terminated", "discounts"), [(False, [0.25, 0.5]), (True, [0, 0])])
def test_n_step_returns_stop_at_the_end(serve, terminated, discounts):
    client = serve(table())
    with single(client, rc.Transitions(3, 0.5)) as writer:
        writer.reset(0)
        writer.step(0, 1, 1, False, False)
        writer.step(0, 2, 2, terminated, not terminated)
        writer.reset(50)
        writer.step(0, 51, 100, False, False)
    data = contents(client)
    assert data["reward"].tolist() == [2, 2, 100] and data["next_obs"].tolist() == [2, 2, 51]
    assert data["discount"].tolist() == [*discounts, 0.5]
    assert data["truncated"].tolist() == [not terminated, not terminated, True]
    assert data["reward"].dtype == data["discount"].dtype == np.float32


def test_n_step_items_come_when_complete_and_one_for_every_step(serve):
    client = serve(table())
    with single(client, rc.Transitions(3, 0.5)) as writer:
        writer.reset(0)
        writer.steps([0, 0, 0], [1, 2, 3], [1, 2, 4], [False] * 3, [False] * 3)
        data = contents(client)
        assert (data["reward"].tolist(), data["discount"].tolist()) == ([3], [0.125])
        writer.steps([0, 0], [4, 5], [0, 0], [False, True], [False, False])
        assert contents(client)["obs"].tolist() == [0, 1, 2, 3, 4]


def test_overlapping_sequences_stay_within_one_env(serve):
    envs = gym.vector.SyncVectorEnv([lambda env=env: Counter(99, 1000 * env) for env in range(16)])
    client = serve(table())
    with client.env_writer({"t": rc.Sequences(4, stride=1)}, env=envs) as writer:
        roll(writer, envs, 10)
    data = contents(client)
    assert data["obs"].shape == (112, 5) and (np.diff(data["obs"]) == 1).all() and data["mask"].all()
    assert sorted(data["obs"][:, 0]) == [1000 * env + time for env in range(16) for time in range(7)]


def test_sequences_with_burn_in_and_recurrent_state(serve):
    client = serve(table())
    with single(client, rc.Sequences(2, burn_in=1, first_only="extras/state")) as writer:
        writer.reset(10)
        for time in range(3):
            writer.step(time + 1, 11 + time, 0, time == 2, False, extras={"state": [time, 7], "logp": -1.0})
    data = contents(client)
    assert data["obs"].tolist() == [[0, 10, 11, 12], [11, 12, 13, 0]]
    assert data["action"].tolist() == [[0, 1, 2], [2, 3, 0]]
    assert data["mask"].tolist() == [[False, True, True], [True, True, False]]
    assert data["extras"]["state"].tolist() == [[0, 7], [1, 7]] and data["extras"]["logp"].shape == (2, 3)


def test_sequences_across_episodes_mark_first_steps(serve):
    client = serve(table())
    with single(client, rc.Sequences(5, across_episodes=True)) as writer:
        for start in 10, 20:
            writer.reset(start)
            writer.steps([1, 2], [start + 1, start + 2], [0, 0], [False, True], [False, False])
    data = contents(client)
    assert data["obs"].tolist() == [[10, 11, 12, 20, 21, 22]]
    assert data["first"].tolist() == [[1, 0, 0, 1, 0]] and data["mask"].tolist() == [[1, 1, 0, 1, 1]]


@pytest.mark.parametrize(("padding", "first", "new"), [("first", 1, 50), ("zeros", 0, 0)])
def test_a_stack_holds_nothing_of_the_last_episode(serve, padding, first, new):
    client = serve(table())
    with single(client, rc.Transitions(frame_stack=3, stack_padding=padding)) as writer:
        writer.reset(1)
        writer.step(0, 2, 0, False, True)
        writer.reset(50)
        writer.step(0, 51, 0, False, False)
    data = contents(client)
    assert data["obs"].tolist() == [[first, first, 1], [new, new, 50]]
    assert data["next_obs"].tolist() == [[first, 1, 2], [new, 50, 51]]


def write_episode(writer, length, width=1000):
    obs = np.arange(1, length + 2, dtype=np.float32)[:, None].repeat(width, 1)
    writer.reset(obs[0])
    writer.steps(np.ones(length, int), obs[1:], np.ones(length), np.arange(length) == length - 1, np.zeros(length))


def test_episodes_take_their_own_length_and_batches_the_longest(serve):
    client = serve(table())
    with single(client, rc.Episodes()) as writer:
        for length in 1, 15, 300:
            write_episode(writer, length)
    assert 319 * 4000 < client.info("t").bytes < 319 * 4000 + 316 * 40  # each episode has a final observation too
    keys = client.keys("t")
    assert client.get("t", keys).data["mask"].sum(1).tolist() == [1, 15, 300]
    data = client.get("t", keys[:2]).data
    assert data["obs"].shape == (2, 16, 1000) and data["obs"][0, :, 0].tolist() == [1, 2] + [0] * 14
    assert data["terminated"].argmax(1).tolist() == [0, 14]


def test_growing_episodes_keep_to_max_bytes(serve):
    client = serve(table(max_bytes=500_000))
    with single(client, rc.Episodes()) as writer:
        for length in range(10, 501, 10):
            write_episode(writer, length, width=100)
            writer.flush()
            assert 400 * length < client.info("t").bytes <= 500_000
            assert client.get("t", client.keys("t")[-1:]).data["mask"].sum() == length
    assert client.info("t").service_bytes <= 500_000


def test_an_integer_first_reward_does_not_round_the_next(serve):
    client = serve(table())
    with single(client, rc.Transitions()) as writer:
        writer.reset(0)
        writer.step(0, 1, 0, False, False)
        writer.step(0, 2, 0.5, False, False)
    assert contents(client)["reward"].tolist() == [0, 0.5]


def test_tables_of_one_writer_share_their_steps(serve):
    client = serve(table("a"), table("b"), table("c"))
    kinds = {"a": rc.Transitions(3, frame_stack=4), "b": rc.Sequences(8, stride=2), "c": rc.Episodes()}
    with client.env_writer(kinds, autoreset="disabled") as writer:
        write_episode(writer, 100)
    assert 101 * 4000 < client.info("a").service_bytes < 1.05 * 101 * 4000


def test_priorities_come_from_the_actor(serve):
    client = serve(table("a", sampler=rc.Prioritized(1.0)), table("b"))
    kinds = {"a": rc.Transitions(), "b": rc.Episodes(priority=lambda items: items["mask"].sum(1))}
    with client.env_writer(kinds, autoreset="disabled", priority=lambda items: items["next_obs"][:, 0]) as writer:
        for length in range(1, 20):
            write_episode(writer, length, width=2)
    transitions = client.get("a", client.keys("a"))
    assert transitions.info.priority.tolist() == transitions.data["next_obs"][:, 0].tolist()
    assert client.get("b", client.keys("b")).info.priority.tolist() == list(range(1, 20))


def test_steps_are_copied_at_the_call(serve):
    client, obs, action = serve(table()), np.zeros((2, 3), np.float32), np.zeros(2, int)
    with client.env_writer({"t": rc.Transitions()}, num_envs=2, autoreset="next_step") as writer:
        writer.reset(obs)
        for _ in range(5):
            obs += 1
            writer.step(action, obs, action, action < 0, action < 0)
            action += 1
    data = contents(client)
    assert data["obs"][:, 0].tolist() == data["action"].tolist() == data["reward"].tolist() == [*np.arange(10) // 2]


def test_steps_take_the_dtypes_and_containers_of_the_table(serve):
    Item = collections.namedtuple("Item", "obs action reward discount next_obs terminated truncated")
    obs, number, flag = rc.Field((2,), "float16"), rc.Field((), "float32"), rc.Field((), bool)
    client = serve(table(signature=Item(obs, rc.Field((), "uint8"), number, number, obs, flag, flag)))
    with single(client, rc.Transitions()) as writer:
        writer.reset([0.5, 1.5])
        with pytest.raises(rc.SignatureError, match="action holds 256, which does not fit uint8"):
            writer.step(256, [2.5, 3.5], 0, False, False)
        writer.step(255, [2.5, 3.5], 0, False, False)
    data = contents(client)
    assert (data.obs.dtype, data.action.dtype) == (np.float16, np.uint8)
    assert (data.obs.tolist(), data.action.tolist(), data.next_obs.tolist()) == ([[0.5, 1.5]], [255], [[2.5, 3.5]])


def test_runs_of_steps_can_come_for_one_env_at_a_time(serve):
    client = serve(table())
    with client.env_writer({"t": rc.Transitions(n_step=2, gamma=1)}, num_envs=3, autoreset="disabled") as writer:
        writer.reset([0, 100], env_ids=[2, 0])
        for env, start, ends in [(2, 0, False), (0, 100, True), (2, 2, True)]:
            obs = start + np.array([[1], [2]])
            writer.steps(obs - 1, obs, np.ones((2, 1)), [[False], [ends]], np.zeros((2, 1), bool), env_ids=[env])
    data = contents(client)
    assert sorted(zip(data["obs"], data["next_obs"])) == [(0, 2), (1, 3), (2, 4), (3, 4), (100, 102), (101, 102)]


@pytest.mark.slow
def test_a_jitted_scan_is_written_in_one_call():
    import jax
    import jax.numpy as jnp

    def advance(state, _):
        final = state + 1
        ended = final % 10 == jnp.array([2, 3])
        obs = jnp.where(ended, final // 10 * 10 + 10, final)
        return obs, (state, obs, final.astype(jnp.bfloat16), ended, final)

    start = jnp.array([0, 100])
    _, (action, obs, reward, ended, final) = jax.jit(lambda x: jax.lax.scan(advance, x, length=6))(start)
    with rc.local([table()]) as client:
        with client.env_writer({"t": rc.Transitions()}, num_envs=2, autoreset="same_step") as writer:
            writer.reset(start)
            writer.steps(action, obs, reward, ended, jnp.zeros_like(ended), final_obs=final)
        data = contents(client)
    assert sorted(data["obs"]) == [0, 1, 10, 11, 20, 21, 100, 101, 102, 110, 111, 112]
    assert (data["action"] == data["obs"]).all() and (data["next_obs"] == data["obs"] + 1).all()
    assert (data["reward"] == data["next_obs"]).all()
