"""No transition spans a step that the writer has missed."""

import numpy as np
import pytest

import replay_core as rc
from tests.writers.counters import contents, single, table


class Interrupted:
    def __array__(self, *arguments, **options):
        raise KeyboardInterrupt


@pytest.fixture
def client():
    with rc.local([table()]) as client:
        yield client


def step(writer, obs, reward=0.0, **options):
    writer.step(0, obs, reward, False, False, **options)


def pairs(client):
    data = contents(client)
    return list(zip(data["obs"].tolist(), data["next_obs"].tolist()))


@pytest.mark.parametrize("kind", [rc.Transitions(), rc.Steps()])
@pytest.mark.parametrize(
    "fail",
    [
        lambda writer: step(writer, Interrupted()),
        lambda writer: step(writer, 2, reward="high"),
        lambda writer: step(writer, [2, 2]),
        lambda writer: writer.steps([0], [2], [1e39], [False], [False]),
        lambda writer: writer.reset([2, 2]),
    ],
)
def test_after_a_call_that_raised_the_next_step_needs_a_reset(client, kind, fail):
    with single(client, kind) as writer:
        writer.reset(0)
        step(writer, 1)
        with pytest.raises((KeyboardInterrupt, rc.InvalidInputError)):
            fail(writer)
        for obs in (3, 4, 4):
            with pytest.raises(rc.InvalidInputError, match=r"missed a step of env 0.*writer\.reset"):
                step(writer, obs)
        writer.reset(4)
        step(writer, 5)
    assert pairs(client) == [(0, 1), (4, 5)]


def test_a_refused_step_can_be_put_right(client):
    with single(client, rc.Transitions()) as writer:
        writer.reset(0)
        for obs, reward in ((1, "high"), ([1], 0.0)):
            with pytest.raises(rc.SignatureError):
                step(writer, obs, reward)
        step(writer, 1)
        step(writer, 2)
    assert pairs(client) == [(0, 1), (1, 2)]


def test_a_step_that_timed_out_can_be_repeated_but_not_skipped():
    with rc.local([rc.Table.queue("t", 1)]) as client:
        writer = single(client, rc.Transitions(), max_buffer_bytes=1, timeout=0.5)
        writer.reset(0)
        drawn = []

        def step_until_held(obs):
            try:
                while True:
                    step(writer, obs)
                    obs += 1
            except rc.WaitTimeoutError:
                drawn.extend(client.sample("t", 1, timeout=60).data["obs"][0] for _ in range(len(drawn), obs - 1))
                return obs

        missed = step_until_held(step_until_held(1))
        assert drawn == list(range(missed - 1))
        with pytest.raises(rc.InvalidInputError, match="in a call that raised WaitTimeoutError"):
            step(writer, missed + 1)


def test_only_the_envs_of_the_call_need_a_reset(client):
    def step_env(env, obs):
        writer.step([0], obs, [0.0], [False], [False], env_ids=[env])

    with client.env_writer({"t": rc.Transitions()}, num_envs=2, autoreset="disabled") as writer:
        writer.reset(np.array([0, 10]))
        with pytest.raises(KeyboardInterrupt):
            step_env(0, Interrupted())
        step_env(1, [11])
        writer.reset(np.array([1, 20]), mask=[False, True])
        with pytest.raises(rc.InvalidInputError, match="missed a step of env 0"):
            step_env(0, [2])
        writer.reset([2], env_ids=[0])
        step_env(0, [3])
    assert pairs(client) == [(10, 11), (2, 3)]
