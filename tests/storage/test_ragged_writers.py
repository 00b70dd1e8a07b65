"""Steps whose values vary in length, through writers, checkpoints and exports."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import replay_core as rc
from tests.storage.support import as_lists, everything, reloaded

POINT = spaces.Box(-1e6, 1e6, (2,), np.float32)


class Swarm(gym.Env):
    """Each observation has a number of its own, from which `expected` tells all its values."""

    observation_space = spaces.Dict(
        number=spaces.Discrete(10**6),
        points=spaces.Sequence(POINT),
        stacked=spaces.Sequence(POINT, stack=True),
        units=spaces.Sequence(spaces.Dict(kind=spaces.Discrete(10**6), place=POINT)),
        graph=spaces.Graph(POINT, spaces.Discrete(10**6)),
    )
    action_space = spaces.Discrete(2)

    def __init__(self, first=0):
        self._number = first
        self._steps = 0

    def observe(self):
        self._number += 1
        number = self._number
        points = np.array(expected(number), np.float32).reshape(-1, 2)
        edges = links = None
        if number % 2:
            edges = np.array([number])
            links = np.array([[0, number]], np.int32)
        return {
            "number": number,
            "points": tuple(points),
            "stacked": points,
            "units": tuple({"kind": number, "place": point} for point in points),
            "graph": spaces.GraphInstance(points, edges, links),
        }

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return self.observe(), {}

    def step(self, action):
        self._steps += 1
        return self.observe(), 1.0, self._steps == 3, False, {}


def expected(number):
    """Often as many as there are envs, which must not pass for an axis of envs."""
    return [[number, index] for index in range((0, 2, 1, 2, 3)[number % 5])]


def assert_observations(obs):
    numbers = as_lists(obs["number"])

    def each(function, value=numbers):
        return [each(function, part) for part in value] if isinstance(value, list) else function(value)

    for field in (obs["points"], obs["stacked"], obs["units"]["place"], obs["graph"].nodes):
        assert as_lists(field) == each(expected)
    assert as_lists(obs["units"]["kind"]) == each(lambda number: [number] * len(expected(number)))
    assert as_lists(obs["graph"].edge_links) == each(lambda number: [[0, number]] * (number % 2))


def play(client, kind, mode="NextStep"):
    if mode is None:
        env = Swarm()
    else:
        env = gym.vector.SyncVectorEnv([Swarm, lambda: Swarm(1000)], autoreset_mode=mode)
    with client.env_writer({"t": kind}, env=env) as writer:
        writer.reset(env.reset()[0])
        for _ in range(3 if mode is None else 11):
            action = env.action_space.sample()
            writer.step(action, *env.step(action))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", None])
def test_sequence_and_graph_observations(serve, mode):
    client = serve(rc.Table("t", 100))
    play(client, rc.Transitions(), mode)
    data = everything(client, packed=True)
    assert len(data["reward"]) == {"NextStep": 18, "SameStep": 22, None: 3}[mode]
    assert (data["next_obs"]["number"] == data["obs"]["number"] + 1).all()
    assert_observations(data["obs"])
    assert_observations(data["next_obs"])
    assert client.info("t").signature["obs"]["points"] == rc.Field((None, 2), "float32")


@pytest.mark.parametrize("kind", [rc.Transitions(2), rc.Sequences(4), rc.Episodes(), rc.Steps()], ids=repr)
def test_every_kind_keeps_its_lengths_in_a_checkpoint_and_an_export(tmp_path, kind):
    view = rc.Window({"obs": [-1, 0, 2]}, pad="zeros") if isinstance(kind, rc.Steps) else None
    with rc.local([rc.Table("t", 100)]) as client:
        play(client, kind)
        client.checkpoint(tmp_path / "saved")
        with rc.open_checkpoint(tmp_path / "saved") as restored, reloaded(client, tmp_path / "t.npz") as loaded:
            for each in (client, restored, loaded):
                obs = everything(each, view=view, packed=True)["obs"]
                assert_observations(obs)
                assert as_lists(obs["number"]) == as_lists(everything(client, view=view, packed=True)["obs"]["number"])
                np.testing.assert_array_equal(obs["points"].padded(), everything(each, view=view)["obs"]["points"])
        assert_observations(client.sample_items("t", 1, view=view).data[0]["obs"])


@pytest.mark.parametrize("kind", [rc.Transitions(), rc.Sequences(4), rc.Episodes(), rc.Steps()], ids=repr)
def test_padding_adds_no_edge_to_a_graph(serve, kind):
    client = serve(rc.Table("t", 100))
    play(client, kind)
    obs = everything(client)["obs"]
    numbers = obs["number"].reshape(-1).tolist()
    links = obs["graph"].edge_links.reshape(-1, 2).tolist()
    assert links == [[0, number] if number % 2 else [-1, -1] for number in numbers]


def test_a_signature_lets_observations_and_actions_vary_without_an_env():
    varying = rc.Field((None,), "int16")
    flag = rc.Field((), bool)
    number = rc.Field((), "float32")
    signature = dict(obs=varying, next_obs=varying, action=varying, terminated=flag, truncated=flag)  # noqa: C408
    with rc.local([rc.Table("t", 9, signature={**signature, "reward": number, "discount": number})]) as client:
        with client.env_writer({"t": rc.Transitions()}, num_envs=2, autoreset="disabled") as writer:
            ends = np.zeros(2, bool)
            writer.reset([np.array([1, 2]), np.array([3])])
            with pytest.raises(rc.SignatureError, match="an entry for each"):
                writer.step([[1]], [[4], [5]], np.ones(2), ends, ends)
            with pytest.raises(rc.SignatureError, match="obs holds 70000"):
                writer.step([[1], []], [[70000], [5]], np.ones(2), ends, ends)
            writer.reset([np.array([1, 2]), np.array([3])])
            writer.step([[7], []], np.array([[4], [5]]), np.ones(2), ends, ends)
        data = everything(client, packed=True)
        rows = [as_lists(data[name]) for name in ("obs", "action", "next_obs")]
        assert rows == [[[1, 2], [3]], [[7], []], [[4], [5]]]


def test_a_field_stays_fixed_where_one_of_the_tables_has_it_so():
    def table(name, length):
        scalars = {"reward": "float32", "discount": "float32", "terminated": bool, "truncated": bool, "action": int}
        signature = {name: rc.Field((), dtype) for name, dtype in scalars.items()}
        return rc.Table(name, 9, signature={**signature, **dict.fromkeys(["obs", "next_obs"], ((length,), "int64"))})

    with rc.local([table("t", None), table("fixed", 2)]) as client:
        with client.env_writer({"t": rc.Transitions(), "fixed": rc.Transitions()}, autoreset="disabled") as writer:
            writer.reset([1, 2])
            writer.step(0, [3, 4], 0.0, True, False)
        assert (
            as_lists(everything(client, packed=True)["obs"]) == everything(client, "fixed")["obs"].tolist() == [[1, 2]]
        )


def test_several_steps_at_once_and_their_final_observations():
    env = gym.vector.SyncVectorEnv([Swarm, lambda: Swarm(1000)], autoreset_mode="SameStep")
    with rc.local([rc.Table("t", 99)]) as client:
        with client.env_writer({"t": rc.Transitions()}, env=env) as writer:
            writer.reset(env.reset()[0])
            obs, *results, infos = zip(*(env.step([0, 0]) for _ in range(4)))
            together = {name: [each[name] for each in obs] for name in obs[0]}
            finals = np.array([info.get("final_obs", [None, None]) for info in infos], object)
            writer.steps(np.zeros((4, 2), int), together, *map(np.array, results), final_obs=finals)
        data = everything(client, packed=True)
        assert data["next_obs"]["number"].tolist() == [2, 1002, 3, 1003, 4, 1004, 6, 1006]
        assert_observations(data["next_obs"])


def test_a_flexible_table_takes_a_first_step_of_another_length_and_others_say_how():
    with rc.local([rc.Table("t", 9, flexible=True), rc.Table("fixed", 9)]) as client:
        with client.env_writer({"t": rc.Transitions()}, autoreset="disabled") as writer:
            writer.reset(np.ones((1, 2)))
            for length in (3, 0):
                writer.step(0, np.ones((length, 2)), 0.0, False, False)
        assert everything(client, packed=True)["next_obs"].lengths.tolist() == [3, 0]
        with client.env_writer({"fixed": rc.Transitions()}, autoreset="disabled") as writer:
            writer.reset(np.ones((1, 2)))
            with pytest.raises(rc.SignatureError, match="If its length varies, pass env="):
                writer.step(0, np.ones((3, 2)), 0.0, False, False)


def test_what_varies_cannot_be_stacked():
    with rc.local([rc.Table("t", 9)]) as client, pytest.raises(rc.InvalidInputError, match="cannot be stacked"):
        play(client, rc.Transitions(frame_stack=2))


def test_a_trajectory_writers_lengths_are_data():
    signature = {"last": rc.Field((None,), "int32"), "turns": rc.Field((None, None), "int32")}
    with rc.local([rc.Table("t", 99, signature=signature)]) as client:
        turns = [list(range(length * 3 % 7)) for length in range(20)]
        with client.trajectory_writer(3) as writer:
            for step, tokens in enumerate(turns):
                writer.append({"tokens": np.array(tokens, np.int64)})
                history = writer.history["tokens"]
                writer.create_item("t", {"last": history[-1], "turns": history[max(step - 2, 0) :]})
        data = everything(client, packed=True)
        assert as_lists(data["last"]) == turns
        assert as_lists(data["turns"]) == [turns[max(step - 2, 0) : step + 1] for step in range(20)]
        assert len(client._backend._engine.layouts.all) == 1
        assert client.info("t").service_rows <= 2 * 20 + 1  # each step once, a head for each, and the episode


@pytest.mark.parametrize("has_signature", [True, False])
def test_reloaded_ragged_items_are_as_small_as_they_were(tmp_path, has_signature):
    table = rc.Table("t", 99, signature={"tokens": rc.Field((None,), "int32"), "states": rc.Field((None, 64), "int32")})
    with rc.local([table]) as client:
        client.insert_items("t", [{"tokens": np.arange(n), "states": np.ones((n, 64), int)} for n in range(50)])
        with reloaded(client, tmp_path / "t.npz", table if has_signature else None) as loaded:
            assert loaded.info("t").bytes == client.info("t").bytes
            assert loaded.info("t").service_rows == 3 * 50


def test_a_packed_loader_gives_an_example_in_its_view():
    scalar = rc.Field((), "float32")
    flag = rc.Field((), bool)
    obs = rc.Field((None,), "int64")
    signature = {"obs": obs, "action": scalar, "reward": scalar, "discount": scalar, "next_obs": obs}
    with rc.local([rc.Table("t", 10, signature={**signature, "terminated": flag, "truncated": flag})]) as client:
        with client.env_writer({"t": rc.Steps()}, num_envs=1, autoreset="next_step") as writer:
            writer.reset([np.arange(2)])
            writer.step([0.0], [np.arange(3)], [1.0], [True], [False])
        loader = client.loader("t", 2, view=rc.Window({"obs": [0, 1]}), packed=True)
        example, batch = loader.example(), next(loader)
        assert example.data.keys() == batch.data.keys() and isinstance(example.data["obs"], rc.Ragged)
