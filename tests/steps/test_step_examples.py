"""The examples of steps and views learn, and the recipes store what their envs did."""

import dm_env
import numpy as np
import pettingzoo
import pytest

import replay_core as rc
from examples import hindsight_bits, other_envs, recurrent_state


def test_hindsight_solves_what_plain_replay_does_not():
    assert hindsight_bits.train(hindsight=True) > 0.8
    assert hindsight_bits.train(hindsight=False) < 0.1


def test_a_recurrent_agent_learns_from_stored_states():
    assert recurrent_state.train() > 0.9


def test_pettingzoo_agents_that_die_end_their_own_episodes():
    game = pettingzoo.make("parallel", "butterfly/knights_archers_zombies", spawn_delay=3, line_death=True)
    rng = np.random.default_rng(0)
    seen = {agent: [] for agent in game.possible_agents}

    def policy(agent, obs):
        seen[agent].append(obs)
        return 0 if agent == "archer_0" else int(rng.integers(2, 6))  # one walks toward the zombies

    with rc.local([rc.Table("t", 10_000)]) as client:
        with client.env_writer({"t": rc.Steps()}, num_envs=len(seen), autoreset="disabled") as writer:
            other_envs.write_pettingzoo_episode(writer, game, policy, seed=0)
        keys = client.keys("t")
        firsts = keys[client.get("t", keys, view=rc.Window({"first": [0]})).data["first"][:, 0]]
        lives = client.get("t", firsts, view=rc.Sequences(max(map(len, seen.values())))).data
    assert len({len(each) for each in seen.values()}) > 1 and len(keys) == sum(map(len, seen.values()))
    for row, observations in enumerate(seen.values()):
        steps = len(observations)
        np.testing.assert_equal(lives["obs"][row, :steps], np.stack(observations))
        assert lives["mask"][row].sum() == steps
        assert np.flatnonzero(lives["terminated"][row] | lives["truncated"][row]).tolist() == [steps - 1]


class Corridor(dm_env.Environment):
    """Three steps, of which the second is discounted."""

    def __init__(self, ending):
        self._ending = ending

    def reset(self):
        self._place = 0
        return dm_env.restart(np.float32(0))

    def step(self, action):
        self._place += 1
        if self._place == 3:
            return self._ending(4.0, np.float32(3))
        return dm_env.transition(1.0, np.float32(self._place), discount=1 / self._place)

    def observation_spec(self):
        return dm_env.specs.Array((), np.float32)

    def action_spec(self):
        return dm_env.specs.DiscreteArray(2)


@pytest.mark.parametrize(("ending", "discount"), [(dm_env.termination, 0), (dm_env.truncation, 0.5)])
def test_a_dm_envs_discounts_and_endings_are_kept(ending, discount):
    with rc.local([rc.Table("t", 10)]) as client:
        writer = client.env_writer({"t": rc.Steps()}, autoreset="disabled")
        other_envs.write_dm_env_episode(writer, Corridor(ending), lambda obs: 0)
        data = client.get("t", client.keys("t")[:1], view=rc.Transitions(n_step=3, gamma=1)).data
    assert (data["reward"], data["discount"], data["terminated"], data["truncated"]) == (
        4,
        discount,
        not discount,
        bool(discount),
    )
