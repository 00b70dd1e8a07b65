"""Multi-agent DQN and SAC, on a real local Ray."""

import gymnasium as gym
import numpy as np
import pytest

import replay_core as rc
import replay_ray
from tests.ray.configs import dqn, everything, sac

pytestmark = pytest.mark.usefixtures("ray")
MODULE_OF = {"a0": "shared", "a1": "shared", "b": "wide", "c": "frozen"}


def team_env(action_space, in_turns):
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class Team(MultiAgentEnv):
        """An agent observes its number and how often it has acted. Its reward is its number."""

        def __init__(self, config=None):
            super().__init__()
            self.agents = self.possible_agents = list(MODULE_OF)
            widths = {agent: 3 if agent == "b" else 2 for agent in self.agents}
            self.observation_spaces = {agent: gym.spaces.Box(0, 99, (width,)) for agent, width in widths.items()}
            self.action_spaces = dict.fromkeys(self.agents, action_space)

        def _observe(self, agents):
            return {
                agent: np.float32([self.agents.index(agent), self._acted[agent], 0][: 3 if agent == "b" else 2])
                for agent in agents
            }

        def _next_agents(self):
            return [self.agents[self._t % 4]] if in_turns else self.agents

        def reset(self, *, seed=None, options=None):
            self._t = 0
            self._acted = dict.fromkeys(self.agents, 0)
            return self._observe(self._next_agents()), {}

        def step(self, actions):
            self._t += 1
            for agent in actions:
                self._acted[agent] += 1
            is_over = min(self._acted.values()) == 5
            obs = self._observe(self.agents if is_over else self._next_agents())
            rewards = {agent: float(self.agents.index(agent)) for agent in obs if self._acted[agent]}
            return obs, rewards, {"__all__": is_over}, {"__all__": False}, {}

    return Team


def team_config(make, in_turns=False, **training):
    space = gym.spaces.Discrete(2) if make is dqn else gym.spaces.Box(0, 10, (1,))
    modules = dict(MODULE_OF)
    config = make(team_env(space, in_turns), n_step=2, gamma=0.5, **training)
    return config.training(replay_buffer_config={"type": "MultiAgentPrioritizedEpisodeReplayBuffer"}).multi_agent(
        policies=set(modules.values()),
        policy_mapping_fn=lambda agent, *_, **__: modules[agent],
        policies_to_train=["shared", "wide"],
    )


def record_losses(algo):
    """A dict that gets each module's last batch."""
    learner = algo.learner_group._learner
    compute = learner.compute_loss_for_module
    batches = {}

    def computing(*, module_id, batch, **others):
        batches[module_id] = {name: column.detach().clone() for name, column in batch.items()}
        return compute(module_id=module_id, batch=batch, **others)

    learner.compute_loss_for_module = computing
    return batches


def check_tables(client):
    for module_id, agents in {"shared": {0, 1}, "wide": {2}}.items():
        info, data = everything(client, f"replay/{module_id}", rc.Transitions(2, 0.5))
        agent, acted = data["obs"].T[:2]
        spans = data["next_obs"][:, 1] - acted
        assert set(agent) == agents and len(set(info.priority)) > 3
        np.testing.assert_array_equal(data["next_obs"][:, 0], agent)
        np.testing.assert_array_equal(spans, np.minimum(5 - acted, 2))
        np.testing.assert_array_equal(data["terminated"], acted >= 3)
        np.testing.assert_allclose(data["reward"], agent * (2 - 2 * 0.5**spans))


@pytest.mark.parametrize(("make", "in_turns"), [(dqn, False), (dqn, True), (sac, False)])
def test_each_module_learns_from_its_own_agents(build, tmp_path, make, in_turns):
    config = team_config(make, in_turns).env_runners(
        batch_mode="complete_episodes" if in_turns else "truncate_episodes"
    )
    algo = build(replay_ray.use_replay(config))
    batches = record_losses(algo)
    algo.train()
    client = algo.local_replay_buffer.client
    assert client.info().keys() == {"replay/shared", "replay/wide"}
    assert {key: batch["obs"].shape for key, batch in batches.items()} == {"shared": (16, 2), "wide": (16, 3)}
    check_tables(client)
    if make is sac:
        assert everything(client, "replay/wide").data["action"].max() > 1 >= batches["wide"]["actions"].max()

    sizes = {name: info.size for name, info in client.info().items()}
    algo.save(str(tmp_path))
    algo.train()
    algo.restore(str(tmp_path))
    assert {name: info.size for name, info in algo.local_replay_buffer.client.info().items()} == sizes
    algo.train()


def test_columns_are_what_rllibs_connectors_make_of_the_episodes(build):
    algo = build(replay_ray.use_replay(team_config(dqn)))
    algo.train()
    batches = record_losses(algo)
    sample = algo.local_replay_buffer.sample(8, beta=0.4)
    seen = []
    for episodes in sample, list(sample):
        algo.learner_group.update(episodes=episodes, timesteps={"num_env_steps_sampled_lifetime": 0})
        seen.append({key: {name: each.tolist() for name, each in batch.items()} for key, batch in batches.items()})
        batches.clear()
    assert seen[0] == seen[1] and seen[0].keys() == {"shared", "wide"}


def test_runners_write_to_each_modules_table(build):
    tables = [rc.Table(f"replay/{module_id}", 5000, sampler=rc.Prioritized(0.6)) for module_id in ("shared", "wide")]
    with rc.Server(tables) as server:
        config = team_config(dqn).env_runners(num_env_runners=1)
        algo = build(replay_ray.use_replay(config, server.address, from_runners=True))
        steps = algo.train()["env_runners"]["num_env_steps_sampled_lifetime"]
        client = algo.local_replay_buffer.client
        assert [client.info(table.name).num_inserted for table in tables] == [2 * steps, steps]
        check_tables(client)


def test_preload_names_its_modules(build):
    steps = {"obs": np.ones((9, 3), np.float32), "action": np.zeros(9, int), "reward": np.ones(9)}
    steps.update(next_obs=steps["obs"], terminated=np.arange(9) == 8)
    buffer = build(replay_ray.use_replay(team_config(dqn), preload={"wide": steps})).local_replay_buffer
    assert (buffer.get_num_timesteps("wide"), buffer.get_num_timesteps("shared")) == (9, 0)
    assert {episode.module_id for episode in buffer.sample(4)} == {"wide"}
    with pytest.raises(rc.InvalidInputError, match="dict of datasets by module id"):
        replay_ray.use_replay(team_config(dqn), preload=steps).build_algo()
