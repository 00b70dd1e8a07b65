"""Multi-agent DQN and SAC, on a real local Ray."""

import collections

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
    algo = build(replay_ray.use_replay(team_config(make, in_turns)))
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


def test_a_restore_waits_for_no_module_that_had_yet_to_act(build, tmp_path):
    config = team_config(dqn, in_turns=True, num_steps_sampled_before_learning_starts=0)
    # The first fragment completes a step of a0 alone.
    config.env_runners(rollout_fragment_length=4).reporting(min_sample_timesteps_per_iteration=20)
    algo = build(replay_ray.use_replay(config, timeout=5))
    algo.save(str(tmp_path))
    algo.train()
    algo.restore(str(tmp_path))
    algo.train()
    assert algo.local_replay_buffer.client.info("replay/wide").num_sampled > 0


def test_columns_are_what_rllibs_connectors_make_of_the_episodes(build):
    algo = build(replay_ray.use_replay(team_config(dqn)))
    algo.train()
    batches = record_losses(algo)
    sample = algo.local_replay_buffer.sample(8, beta=0.4)
    seen = []
    for given in lambda: sample, lambda: list(sample):  # a sample that was read goes as episodes
        algo.learner_group.update(episodes=given(), timesteps={"num_env_steps_sampled_lifetime": 0})
        seen.append({key: {name: each.tolist() for name, each in batch.items()} for key, batch in batches.items()})
        batches.clear()
    assert seen[0] == seen[1] and seen[0].keys() == {"shared", "wide"}
    assert {(row.module_id, row.agent_id) for row in sample} == {("shared", "shared"), ("wide", "b")}


def test_runners_write_to_each_modules_table(build):
    tables = [rc.Table(f"replay/{module_id}", 5000, sampler=rc.Prioritized(0.6)) for module_id in ("shared", "wide")]
    with rc.Server(tables) as server:
        config = team_config(dqn).env_runners(num_env_runners=1)
        algo = build(replay_ray.use_replay(config, server.address, from_runners=True))
        steps = algo.train()["env_runners"]["num_env_steps_sampled_lifetime"]
        client = algo.local_replay_buffer.client
        assert [client.info(table.name).num_inserted for table in tables] == [2 * steps, steps]
        check_tables(client)


def game_config():
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class Game(MultiAgentEnv):
        """Two agents take turns, and only the next to move gets an observation. The fifth move wins 10."""

        def __init__(self, config=None):
            super().__init__()
            self.agents = self.possible_agents = ["a", "b"]
            self.observation_spaces = dict.fromkeys("ab", gym.spaces.Discrete(6))
            self.action_spaces = dict.fromkeys("ab", gym.spaces.Discrete(2))

        def reset(self, *, seed=None, options=None):
            self._t = 0
            return {"a": 0}, {}

        def step(self, actions):
            self._t += 1
            rewards = {"a": 10.0, "b": -10.0} if self._t == 5 else dict.fromkeys(actions, 0.0)
            return {"ab"[self._t % 2]: self._t}, rewards, {"__all__": self._t == 5}, {"__all__": False}, {}

    def one_hot(*_):
        from ray.rllib.connectors.env_to_module import FlattenObservations

        return FlattenObservations(multi_agent=True)

    config = dqn(Game).env_runners(rollout_fragment_length=1, env_to_module_connector=one_hot)
    config.reporting(min_sample_timesteps_per_iteration=40)
    return config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p")


def check_every_move(client, games):
    data = everything(client, "replay/p", rc.Transitions()).data
    moves = collections.Counter(zip(data["obs"].argmax(1), data["reward"], data["terminated"]))
    assert moves == dict.fromkeys([(0, 0, False), (1, 0, False), (2, 0, False), (3, -10, True), (4, 10, True)], games)


def test_every_move_of_a_turn_based_game_is_stored(build):
    created = []
    config = replay_ray.use_replay(game_config()).callbacks(on_episode_created=lambda **_: created.append(1))
    algo = build(config)
    algo.train()
    check_every_move(algo.local_replay_buffer.client, 8)
    assert created


def test_a_remote_runner_of_the_stock_class_keeps_every_move():
    from ray.rllib.algorithms.dqn import DQN

    config = replay_ray.use_replay(game_config().env_runners(num_env_runners=1))
    algo = DQN(config=config.callbacks(on_episode_created=lambda **_: None).to_dict())
    algo.train()
    check_every_move(algo.local_replay_buffer.client, 8)
    algo.stop()


@pytest.fixture
def runner_and_buffer():
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

    with rc.local([rc.Table("replay/p", 100)]) as client:
        yield (
            MultiAgentEnvRunner(game_config()),
            replay_ray.EpisodeBuffer(client, modules={"p": (None, None)}, n_step=3),
        )


def test_a_runner_made_without_use_replay_keeps_every_move(runner_and_buffer):
    runner, buffer = runner_and_buffer
    for _ in range(15):
        buffer.add(runner.sample())
    check_every_move(buffer.client, 3)


def test_a_dropped_move_is_refused_and_a_missing_chunk_is_not(runner_and_buffer, monkeypatch):
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

    runner, buffer = runner_and_buffer
    monkeypatch.setattr(MultiAgentEpisode, "cut", MultiAgentEpisode.cut.__wrapped__)  # as in another process
    with pytest.raises(rc.ReplayError, match="last move of agent 'a'"):
        buffer.add([chunk for _ in range(15) for chunk in runner.sample()])
    info = buffer.client.info("replay/p")
    assert (info.size, info.pending_steps) == (12, 0)
    data = everything(buffer.client, "replay/p", rc.Transitions()).data
    assert data["obs"][data["truncated"]].argmax(1).tolist() == [2] * 3

    chunks = [chunk for _ in range(5) for chunk in runner.sample()]
    del chunks[3]
    buffer.add(chunks)
    assert buffer.client.info("replay/p").pending_steps == 0


def play_in_chunks(seed, chunk_steps):
    """Each agent's steps in a random game, in which agents move in any order, are paid at any time, and may leave."""
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

    replay_ray.use_replay(dqn())
    random = np.random.default_rng(seed)
    alive = list("abc")
    movers = list(alive)
    chunks = [MultiAgentEpisode()]
    chunks[0].add_env_reset(observations=dict.fromkeys(movers, 0.5))
    for t in range(1, 10):
        actions = dict.fromkeys(movers, t)
        rewards = {agent: float(random.integers(1, 99)) for agent in alive if agent in movers or random.random() < 0.5}
        ends = {"__all__": t == 9}
        if len(alive) > 1 and random.random() < 0.2:
            ends[alive.pop(random.integers(len(alive)))] = True
        movers = [agent for agent in alive if random.random() < 0.4] or alive[:1]
        chunks[-1].add_env_step(dict.fromkeys(movers, t + 0.5), actions, rewards, terminateds=ends)
        if t % chunk_steps == 0 and t < 9:
            chunks.append(chunks[-1].cut(len_lookback_buffer=1))
    steps = collections.defaultdict(list)
    for chunk in chunks:
        for agent, own in chunk.agent_episodes.items():
            steps[agent] += zip(own.get_observations()[1:], own.get_actions(), own.get_rewards())
    return steps


@pytest.mark.parametrize("chunk_steps", [1, 2])
def test_chunks_of_a_game_hold_the_steps_of_the_whole(chunk_steps):
    for seed in range(30):
        assert play_in_chunks(seed, chunk_steps) == play_in_chunks(seed, 99)


def test_preload_names_its_modules(build):
    steps = {"obs": np.ones((9, 3), np.float32), "action": np.zeros(9, int), "reward": np.ones(9)}
    steps.update(next_obs=steps["obs"], terminated=np.arange(9) == 8)
    buffer = build(replay_ray.use_replay(team_config(dqn), preload={"wide": steps})).local_replay_buffer
    assert (buffer.get_num_timesteps("wide"), buffer.get_num_timesteps("shared")) == (9, 0)
    assert {episode.module_id for episode in buffer.sample(4)} == {"wide"}
    with pytest.raises(rc.InvalidInputError, match="dict of datasets by module id"):
        replay_ray.use_replay(team_config(dqn), preload=steps).build_algo()
