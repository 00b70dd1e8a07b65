"""Other libraries' containers are nests in every way in, and likely mistakes get a message that names their cause."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass

import replay_core as rc

ROWS = np.arange(12, dtype=np.float32).reshape(4, 3)


@dataclasses.dataclass
class Inner:
    x: object


@dataclasses.dataclass(frozen=True)
class Struct:
    """As `flax.struct.dataclass` makes it."""

    inner: Inner
    setting: str = dataclasses.field(default="static", metadata={"pytree_node": False})


@tensorclass
class Tensors:
    inner: TensorDict
    absent: object = None


def tensordict(x):
    return TensorDict({"inner": {"x": torch.tensor(x)}}, x.shape[:-1])


CONTAINERS = {
    "dataclass": lambda x: Struct(Inner(x)),
    "TensorDict": tensordict,
    "lazy stack": lambda x: lazy_stack(list(tensordict(x))) if x.ndim > 1 else tensordict(x),
    "tensorclass": lambda x: Tensors(tensordict(x)["inner"], batch_size=x.shape[:-1]),
}


def insert(client, make):
    client.insert("t", make(ROWS[:2]))
    client.insert("t", make(ROWS[2:]))


def load(client, make):
    rc.load(client, "t", make(ROWS), progress=False)


def load_batches(client, make):
    rc.load(client, "t", [make(ROWS[:2]), make(ROWS[2:])], progress=False)


def write_trajectory(client, make):
    with client.trajectory_writer(keep=1) as writer:
        for row in ROWS:
            writer.append(make(row))
            writer.create_item("t", Struct(Inner(writer.history["inner"]["x"][-1])))


@pytest.fixture
def client():
    with rc.local([rc.Table("t", 100)]) as client:
        yield client


def stored(client):
    return client.get("t", client.keys("t")).data


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize("way_in", [insert, load, load_batches, write_trajectory])
def test_a_container_comes_back_as_a_dict(client, make, way_in):
    way_in(client, make)
    assert stored(client)["inner"]["x"].tolist() == ROWS.tolist()
    assert "setting" not in stored(client)


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_an_env_writer_takes_containers(client, make):
    ended = np.ones(4, bool)
    with client.env_writer({"t": rc.Transitions()}, num_envs=4, autoreset="same_step") as writer:
        writer.reset(make(ROWS))
        writer.step(make(ROWS + 1), make(ROWS), ROWS[:, 0], ended, ~ended, final_obs=make(ROWS + 2), extras=make(-ROWS))
    data = stored(client)
    for part, expected in (("obs", ROWS), ("action", ROWS + 1), ("next_obs", ROWS + 2), ("extras", -ROWS)):
        assert data[part]["inner"]["x"].tolist() == expected.tolist()


def test_a_dataclass_may_be_a_signature():
    with rc.local([rc.Table("t", 10, signature=Inner(rc.Field((3,), "float16")))]) as client:
        client.insert("t", Inner(ROWS))
        assert stored(client)["x"].dtype == np.float16


def test_a_tensordicts_text_is_repeated_for_each_row(client):
    client.insert("t", TensorDict({"x": torch.ones(2), "task": "stack", "nothing": None}, [2]))
    assert stored(client)["task"].tolist() == ["stack", "stack"]
    assert stored(client)["nothing"] is None


def test_numpy_integers_are_keys(serve):
    client = serve(rc.Table("t", 100))
    for _ in range(2):
        client.insert("t", dict(zip(np.arange(2), (ROWS, -ROWS))))
    assert [type(key) for key in stored(client)] == [int, int]
    assert stored(client)[1][4:].tolist() == (-ROWS).tolist()


def test_a_list_of_tensors_with_gradients_is_a_list_of_priorities():
    losses = list(torch.tensor([1.0, 2, 3, 4], requires_grad=True) * 2)
    with rc.local([rc.Table("t", 10, sampler=rc.Prioritized())]) as client:
        keys = client.insert("t", ROWS, priorities=losses)
        assert client.get("t", keys).info.priority.tolist() == [2, 4, 6, 8]
        with client.loader("t", 1) as loader:
            loader.update_priorities(list(torch.tensor(keys)), [0.5, *losses[:3]])
        assert client.get("t", keys).info.priority.tolist() == [0.5, 2, 4, 6]


class Walk(gym.Env):
    observation_space = gym.spaces.Dict(place=gym.spaces.Box(-9, 9, (2,)), picture=gym.spaces.Box(0, 1, (2,)))
    action_space = gym.spaces.Discrete(2)


def test_a_float_space_outweighs_a_first_observation_of_whole_numbers(client):
    picture = np.zeros(2, np.uint8)  # converted by the user
    with client.env_writer({"t": rc.Transitions()}, env=Walk()) as writer:
        writer.reset({"place": np.array([0, 0]), "picture": picture})
        writer.step(0, {"place": np.array([0.5, 0.5]), "picture": picture}, 0, False, False, extras={"cost": 0})
        with pytest.raises(rc.SignatureError, match=r"extras/cost .* first value set it.* 0\.0 .*signature="):
            writer.step(0, {"place": [1, 1], "picture": picture}, 0, False, False, extras={"cost": 0.5})
    next_obs = stored(client)["next_obs"]
    assert next_obs["place"].dtype == np.float32 and next_obs["place"].tolist() == [[0.5, 0.5]]
    assert next_obs["picture"].dtype == np.uint8


def test_a_dict_of_rewards_is_told_from_an_old_envs_info(client):
    agents = {"red": 0.0, "blue": 1.0}
    with client.env_writer({"t": rc.Transitions()}, autoreset="disabled") as writer:
        writer.reset(agents)
        with pytest.raises(rc.SignatureError, match=r"reward is a dict of \['red', 'blue'\], as PettingZoo"):
            writer.step(agents, agents, agents, agents, agents)
        with pytest.raises(rc.SignatureError, match="four values"):
            writer.step(agents, agents, 0.0, False, {"lives": 3})


@pytest.mark.parametrize("by_loader", [False, True])
def test_an_update_that_no_selector_reads_warns_once(serve, by_loader):
    writer = serve(rc.Table("t", 10), rc.Table("heap", 10, remover=rc.MinHeap()))
    client = serve.another(writer)
    with pytest.warns(rc.ReplayWarning, match=r"table 't'.*Uniform.*rc\.Prioritized") as caught:
        for table in ("t", "t", "heap"):
            keys = writer.insert(table, ROWS)
            if by_loader:
                loader = client.loader(table, 1)
                loader.update_priorities(keys, 2.0)
                next(loader)
            else:
                client.update_priorities(table, keys, 2.0)
            assert client.get(table, keys).info.priority.tolist() == [2] * 4
    assert len(caught) == 1
