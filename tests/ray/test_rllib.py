"""Real training, on a real local Ray."""

import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest

import replay_core as rc
import replay_ray
from tests.ray.configs import dqn, everything, sac, steps_sampled

pytestmark = pytest.mark.usefixtures("ray")
NO_STEPS = {"num_env_steps_sampled_lifetime": 0}


class Counter(gym.Env):
    """Observes its episode's name and the step. Episodes take 2 to 9 steps, and the odd ones are cut off."""

    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, config=None):
        self._random = np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        self._name, self._length, self._t = self._random.random(), int(self._random.integers(2, 10)), 0
        return np.float32([self._name, 0]), {}

    def step(self, action):
        self._t += 1
        over, odd = self._t == self._length, bool(self._length % 2)
        return np.float32([self._name, self._t / 16]), 1.0, over and not odd, over and odd, {}


def record_updates(algo):
    """A list that gets what the learner's loss is given, and the TD errors that it reports, at every update."""
    learner, updates = algo.learner_group._learner, []
    compute, log = learner.compute_loss_for_module, learner.metrics.log_value

    def computing(*, batch, **others):
        updates.append({name: column.detach().clone() for name, column in batch.items()})
        return compute(batch=batch, **others)

    def logging(key, value, **options):
        if key == ("default_policy", "td_error"):
            updates[-1]["td_error"] = value.detach().clone()
        return log(key, value, **options)

    learner.compute_loss_for_module, learner.metrics.log_value = computing, logging
    return updates


@pytest.mark.parametrize("make", [dqn, sac])
@pytest.mark.parametrize("served", [False, True])
def test_each_rows_td_error_becomes_its_items_priority(build, make, served):
    with rc.Server([rc.Table("mine", 5000, sampler=rc.Prioritized(0.6))]) as server:
        algo = build(replay_ray.use_replay(make(n_step=3), server.address if served else None, table="mine"))
        updates = record_updates(algo)
        result = algo.train()
        client = algo.local_replay_buffer.client
        assert client.address == (server.address if served else None)
        info, data = everything(client, "mine", rc.Transitions(3))
        assert steps_sampled(result) - 2 <= len(info.key) <= steps_sampled(result)
        assert client.info("mine").num_sampled == 16 * len(updates) > 0
        assert result["replay_buffer"]["num_env_steps_sampled_lifetime"] == 16 * len(updates)
        last = updates[-1]
        rows = [np.flatnonzero((data["obs"] == obs).all(1)).item() for obs in last["obs"].numpy()]
        for row, (n_step, td_error) in dict(zip(rows, zip(last["n_step"], last["td_error"]))).items():  # the last wins
            assert info.priority[row] == pytest.approx(float(td_error), rel=1e-3)
            assert data["terminated"][row] or 0.99 ** int(n_step) == pytest.approx(data["discount"][row])
        assert last["n_step"].max() == 3 and 0 < last["weights"].min() < last["weights"].max() <= 1


@pytest.mark.parametrize("make", [dqn, sac])
def test_columns_are_what_rllibs_connectors_make_of_the_episodes(build, make):
    algo = build(replay_ray.use_replay(make(n_step=2)))
    algo.train()
    updates, sample = record_updates(algo), algo.local_replay_buffer.sample(64, beta=0.4)
    algo.learner_group.update(episodes=sample, timesteps=NO_STEPS)
    assert not sample.was_read
    algo.learner_group.update(episodes=list(sample), timesteps=NO_STEPS)
    direct, connected = updates
    assert direct.keys() == connected.keys()
    for name in direct.keys() - {"td_error"}:
        assert direct[name].dtype == connected[name].dtype and direct[name].equal(connected[name]), name


@pytest.mark.parametrize("how", ["option", "subclass", "later", "training_step"])
def test_a_users_changes_to_episodes_reach_the_loss(build, how):
    from ray.rllib.algorithms.dqn import DQNConfig
    from ray.rllib.connectors.connector_v2 import ConnectorV2

    class Punish(ConnectorV2):
        def __call__(self, *, batch, episodes, **others):
            for episode in episodes:
                episode.set_rewards(new_data=-7.0, at_indices=0)
            return batch

    class OwnConfig(DQNConfig):
        def build_learner_connector(self, *arguments, **options):
            pipeline = super().build_learner_connector(*arguments, **options)
            pipeline.prepend(Punish())
            return pipeline

    config = dqn().reporting(min_sample_timesteps_per_iteration=40)
    if how == "option":
        config.training(learner_connector=lambda *spaces: Punish())
    if how == "subclass":
        config.__class__ = OwnConfig
    algo = build(replay_ray.use_replay(config))
    if how == "later":
        algo.learner_group._learner._learner_connector.prepend(Punish())
    updates = record_updates(algo)
    algo.train()
    if how == "training_step":
        episodes = algo.local_replay_buffer.sample(16)
        Punish()(batch={}, episodes=episodes)
        algo.learner_group.update(episodes=episodes, timesteps=NO_STEPS)
    assert updates[-1]["rewards"].tolist() == [-7] * 16


def test_a_callback_class_can_fill_the_buffer():
    from ray.rllib.algorithms.dqn import DQN
    from ray.rllib.callbacks.callbacks import RLlibCallback

    class Fill(RLlibCallback):
        def on_algorithm_init(self, *, algorithm, **others):
            algorithm.local_replay_buffer.add(algorithm.env_runner.sample(num_timesteps=20))

    config = replay_ray.use_replay(dqn().callbacks(Fill))
    for algo in config.build_algo(), DQN(config=config.to_dict()):
        assert algo.local_replay_buffer.client.info("replay").size == 20
        algo.stop()


def test_32_envs_and_a_small_capacity(build):
    algo = build(replay_ray.use_replay(dqn(Counter, envs=32, capacity=100, n_step=3, gamma=0.5)))
    client = algo.local_replay_buffer.client
    for _ in range(4):
        result = algo.train()
        data = everything(client, view=rc.Transitions(3, 0.5)).data
        spans = (data["next_obs"][:, 1] - data["obs"][:, 1]) * 16
        assert len(spans) + client.info("replay").pending_steps == 100
        assert (data["obs"][:, 0] == data["next_obs"][:, 0]).all()
        assert ((spans == 3) | data["terminated"] | data["truncated"]).all()
        np.testing.assert_allclose(data["reward"], 2 - 2 * 0.5**spans)
        np.testing.assert_allclose(data["discount"], 0.5**spans * ~data["terminated"])
    assert client.info("replay").num_inserted == steps_sampled(result)


@pytest.mark.filterwarnings("error::replay_core.ReplayWarning")
def test_the_uniform_type_draws_uniformly(build):
    config = dqn().training(replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 77})
    algo = build(replay_ray.use_replay(config))
    updates = record_updates(algo)
    algo.train()
    info = algo.local_replay_buffer.client.info("replay")
    assert (info.sampler, info.size) == (rc.Uniform(), 77) and updates[-1]["weights"].tolist() == [1] * 16


@pytest.mark.parametrize("how", ["restore", "from_checkpoint"])
def test_items_and_priorities_survive_a_save(build, tmp_path, how):
    from ray.rllib.algorithms import Algorithm

    config = replay_ray.use_replay(dqn(envs=3, n_step=2))
    algo = build(config)
    algo.train()
    saved = everything(algo.local_replay_buffer.client, view=rc.Transitions(3))
    algo.save(str(tmp_path))
    held = algo.local_replay_buffer.client
    if how == "restore":
        algo.train()
        algo.restore(str(tmp_path))
        assert algo.local_replay_buffer.client is held
    else:
        algo = Algorithm.from_checkpoint(str(tmp_path))
    restored = everything(algo.local_replay_buffer.client, view=rc.Transitions(3))
    np.testing.assert_equal(restored.data, saved.data)
    np.testing.assert_array_equal(restored.info.priority, saved.info.priority)
    algo.train()
    assert len(algo.local_replay_buffer) > len(saved.info.key) > 100
    algo.stop()


def test_a_restore_fills_a_served_table_only_if_it_is_empty(build, tmp_path):
    server = rc.Server([rc.Table("replay", 5000)], token="open-sesame")
    with server, rc.connect(server.address, token="open-sesame") as client:
        algo = build(replay_ray.use_replay(dqn(), client))
        saved = steps_sampled(algo.train())
        algo.save(str(tmp_path))
        later = steps_sampled(algo.train())
        algo.restore(str(tmp_path))
        assert client.info("replay").size == later > saved
        client.clear("replay")
        algo.restore(str(tmp_path))
        algo.stop()
        assert client.info("replay").size == saved
        assert "open-sesame" not in repr(algo.config.to_dict())


def test_a_served_checkpoint_restores_under_another_gamma(build, tmp_path):
    with rc.Server([rc.Table("replay", 5000)]) as first, rc.Server([rc.Table("replay", 5000)]) as second:
        algo = build(replay_ray.use_replay(dqn(), first.address))
        saved = steps_sampled(algo.train())
        algo.save(str(tmp_path))
        for address in (None, second.address):
            heir = build(replay_ray.use_replay(dqn(gamma=0.5), address))
            heir.train()
            heir.local_replay_buffer.flush()
            heir.local_replay_buffer.client.clear("replay")
            heir.restore(str(tmp_path))
            assert len(heir.local_replay_buffer) == saved
            assert steps_sampled(heir.train()) > saved


def test_no_file_of_a_tuned_run_holds_the_token(tmp_path, monkeypatch):
    from ray import tune
    from ray.rllib.algorithms import Algorithm

    tables = [rc.Table("replay", 5000)]
    with rc.Server(tables, token="open-sesame") as server, rc.connect(server.address, token="open-sesame") as client:
        config = replay_ray.use_replay(dqn().env_runners(num_env_runners=1), client, from_runners=True)
        run = tune.RunConfig(storage_path=str(tmp_path), stop={"training_iteration": 1}, verbose=0)
        (result,) = tune.Tuner(config.algo_class, param_space=config, run_config=run).fit()
        assert result.error is None
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert {"params.pkl", "params.json", "tuner.pkl", "algorithm_state.pkl"} <= {path.name for path in files}
        for path in files:
            content = path.read_bytes()
            assert b"open-sesame" not in content and b"open-sesame".hex().encode() not in content, path
        with pytest.raises(rc.AuthenticationError):
            Algorithm.from_checkpoint(result.checkpoint)
        monkeypatch.setenv("REPLAY_CORE_TOKEN", "open-sesame")
        algo = Algorithm.from_checkpoint(result.checkpoint)
        inserted = client.info("replay").num_inserted
        algo.train()
        algo.stop()
        assert client.info("replay").num_inserted > inserted > 0


def test_a_run_moves_from_an_embedded_table_to_a_served_one(build, tmp_path):
    algo = build(replay_ray.use_replay(dqn()))
    algo.train()
    algo.local_replay_buffer.flush()  # as the move would
    algo.save(str(tmp_path))
    with rc.Server([rc.Table("replay", 5000)]) as server:
        heir = build(replay_ray.use_replay(dqn(), server.address))
        heir.restore(str(tmp_path))
        saved, restored = (everything(each.local_replay_buffer.client) for each in (algo, heir))
    np.testing.assert_equal(restored.data, saved.data)
    np.testing.assert_array_equal(restored.info.priority, saved.info.priority)


def test_a_save_of_embedded_tables_replaces_one_of_served_tables(build, tmp_path):
    with rc.Server([rc.Table("replay", 5000, sampler=rc.Prioritized())]) as server:
        algo = build(replay_ray.use_replay(dqn(), server.address))
        earlier = steps_sampled(algo.train())
        algo.save(str(tmp_path))
    heir = build(replay_ray.use_replay(dqn()))
    heir.restore(str(tmp_path))
    heir.train()
    saved = len(heir.local_replay_buffer)
    heir.save(str(tmp_path))
    heir.restore(str(tmp_path))
    assert len(heir.local_replay_buffer) == saved > earlier


def test_it_can_start_from_offline_data(build, tmp_path):
    import h5py

    with h5py.File(tmp_path / "offline.hdf5", "w") as file:
        file["observations"] = file["next_observations"] = np.full((500, 3), 0.5, np.float32)
        file["actions"], file["rewards"] = np.full((500, 1), 2, np.float32), np.ones(500, np.float32)
        file["terminals"], file["timeouts"] = np.zeros(500, bool), np.arange(500) % 100 == 99
    config = sac(n_step=2, gamma=0.5, num_steps_sampled_before_learning_starts=0)
    algo = build(replay_ray.use_replay(config, preload=tmp_path / "offline.hdf5"))
    assert len(algo.local_replay_buffer) == 500
    updates = record_updates(algo)
    algo.train()
    offline = (updates[0]["obs"] == 0.5).all(1) & (updates[0]["n_step"] == 2)
    assert offline.sum() > 8 and len(algo.local_replay_buffer) > 600
    assert set(updates[0]["rewards"][offline].tolist()) == {1.5}
    assert set(updates[0]["actions"][offline].flatten().tolist()) == {1}  # Pendulum's largest torque is 2

    algo.local_replay_buffer.flush()
    rc.export(algo.local_replay_buffer.client, "replay", tmp_path / "items.npz")
    heir = build(replay_ray.use_replay(sac(n_step=2, gamma=0.5), preload=str(tmp_path / "items.npz")))
    np.testing.assert_equal(*(everything(each.local_replay_buffer.client).data for each in (heir, algo)))


def test_the_stock_class_and_a_users_subclass_get_the_buffer_too(tmp_path):
    from ray.rllib.algorithms import Algorithm
    from ray.rllib.algorithms.dqn import DQN

    class Mine(DQN):
        pass

    config, called = dqn(), []
    config.algo_class = Mine
    replay_ray.use_replay(config)
    own_callback = config.copy().callbacks(on_algorithm_init=lambda **_: called.append(1))
    for algo in DQN(config=config.to_dict()), own_callback.build_algo():
        steps = steps_sampled(algo.train())
        algo.save(str(tmp_path))
        algo.stop()
        again = Algorithm.from_checkpoint(str(tmp_path))
        assert again.local_replay_buffer.client.info("replay").size == steps
        again.stop()
    assert isinstance(algo, Mine) and called


def test_a_remote_runner_over_shards(build):
    tables = [rc.Table("replay", 5000, sampler=rc.Prioritized(0.6))]
    with replay_ray.serve(tables, num_shards=2) as service, service.connect() as client:
        config = dqn(n_step=2).env_runners(num_env_runners=1)
        result = build(replay_ray.use_replay(config, service)).train()
        priorities = everything(client).info.priority
        assert len(priorities) >= steps_sampled(result) - 1 and len(set(priorities)) > 20
        for address in service.addresses:
            with rc.connect(address) as shard:
                assert shard.info("replay").num_sampled


def test_runners_write_each_step_once_and_evaluations_none(build):
    with rc.Server([rc.Table("replay", 5000, sampler=rc.Prioritized(0.6))]) as server:
        config = dqn(Counter, envs=2, n_step=2, gamma=0.5).env_runners(num_env_runners=1)
        config.evaluation(evaluation_num_env_runners=1, evaluation_interval=1, evaluation_duration=2)
        algo = build(replay_ray.use_replay(config, server.address, from_runners=True))
        result = algo.train()
        buffer = algo.local_replay_buffer
        assert result["evaluation"]["env_runners"]["num_episodes"] >= 2
        assert buffer.get_added_timesteps() == 0
        assert buffer.client.info("replay").num_inserted == steps_sampled(result)
        info, data = everything(buffer.client, view=rc.Transitions(2, 0.5))
        assert len(np.unique(data["obs"], axis=0)) == len(info.key) and len(set(info.priority)) > 10
        spans = (data["next_obs"][:, 1] - data["obs"][:, 1]) * 16
        assert ((spans == 2) | data["terminated"] | data["truncated"]).all()


def recording_of(episode, path, as_episodes):
    """As RLlib's offline env runner writes it."""
    import msgpack
    import pyarrow.parquet

    def packed(array):
        return {b"nd": True, b"type": array.dtype.str, b"shape": array.shape, b"data": array.tobytes()}

    if as_episodes:
        rows = [{"item": msgpack.packb(episode.get_state(), default=packed)}]
    else:
        obs = [each.tolist() for each in episode.get_observations()]
        rows = [
            {"eps_id": episode.id_, "obs": obs[t], "actions": action.tolist(), "rewards": 1.0, "new_obs": obs[t + 1]}
            | {"terminateds": False, "truncateds": t == len(episode) - 1}
            for t, action in enumerate(episode.get_actions())
        ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


@pytest.mark.parametrize("kind", ["episodes", "columns", "declared"])
def test_the_learner_gets_recorded_actions_as_the_module_chose_them(build, tmp_path, kind):
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    obs = np.arange(12, dtype=np.float32).reshape(4, 3)
    actions = np.float32([[-1], [0.25], [0.5]])
    episode = SingleAgentEpisode(
        observations=list(obs), actions=list(actions), rewards=[1.0] * 3, truncated=True, len_lookback_buffer=0
    )
    config = sac()
    if kind == "declared":
        config.offline_data(actions_in_input_normalized=True)
        data = {"obs": obs[:-1].astype(np.float16), "next_obs": obs[1:].astype(np.float16), "action": actions}
        data.update(reward=np.ones(3), truncated=np.arange(3) == 2)
    else:
        data = recording_of(episode, tmp_path / "run.parquet", kind == "episodes")
    buffer = build(replay_ray.use_replay(config, preload=data)).local_replay_buffer
    assert {row.get_actions(0).item() for row in buffer.sample(100)} == {-1, 0.25, 0.5}
    stored = everything(buffer.client).data
    assert stored["action"].flatten().tolist() == [-2, 0.5, 1] and stored["obs"].dtype == np.float32


def steps_of(episodes):
    parts = [
        {
            "obs": each.get_observations()[:-1],
            "next_obs": each.get_observations()[1:],
            "action": each.get_actions(),
            "reward": each.get_rewards(),
            "truncated": np.arange(len(each)) == len(each) - 1,
        }
        for each in episodes
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@pytest.mark.parametrize("length", [1, 9])
def test_preloaded_steps_are_those_that_a_runner_with_the_connector_gives(build, length):
    from ray.rllib.algorithms.sac import SACConfig
    from ray.rllib.connectors.env_to_module import MeanStdFilter
    from ray.rllib.connectors.env_to_module.observation_preprocessor import SingleAgentObservationPreprocessor
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    class WithLastAction(SingleAgentObservationPreprocessor):
        def recompute_output_observation_space(self, *spaces):
            return gym.spaces.Box(-10, 10, (4,))

        def preprocess(self, observation, episode):
            return np.float32([*observation, *(episode.get_actions(-1) if len(episode) else [0])])

    class OwnConfig(SACConfig):
        def build_env_to_module_connector(self, *arguments, **options):
            pipeline = super().build_env_to_module_connector(*arguments, **options)
            pipeline.prepend(WithLastAction())
            pipeline.prepend(MeanStdFilter())
            return pipeline

    plain = sac().environment(env_config={"max_episode_steps": length})
    connected = plain.copy()
    connected.__class__ = OwnConfig
    runs = []
    for config in plain, connected:
        runner = SingleAgentEnvRunner(config=config)
        runner.env.action_space.seed(0)
        runs.append(steps_of(runner.sample(num_episodes=3, random_actions=True)))
    raw, wanted = runs
    for steps in runs:
        steps["action"] = 2 * steps["action"]  # in the env's units
    raw["truncated"][-1] = False  # the data's end is that of its last episode
    algo = build(replay_ray.use_replay(connected, preload=raw))
    stored = everything(algo.local_replay_buffer.client).data
    assert stored["obs"].shape == (3 * length, 4)
    for name, column in wanted.items():
        np.testing.assert_allclose(stored[name], column, atol=1e-5, err_msg=name)
    algo.train()


def filtered(config):
    from ray.rllib.connectors.env_to_module import MeanStdFilter

    return config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())


def far_steps():
    obs = 1000 + np.random.default_rng(0).normal(size=(51, 4)).astype(np.float32)
    steps = {"obs": obs[:-1], "next_obs": obs[1:], "action": np.zeros(50, int), "reward": np.ones(50)}
    return {**steps, "terminated": np.arange(50) == 49}


def test_remote_runners_start_with_the_statistics_of_preloaded_steps(build):
    algo = build(replay_ray.use_replay(filtered(dqn()).env_runners(num_env_runners=1), preload=far_steps()))
    assert np.abs(everything(algo.local_replay_buffer.client).data["obs"]).max() < 5
    (episodes,) = algo.env_runner_group.foreach_env_runner(lambda each: each.sample(), local_env_runner=False)
    assert episodes[0].get_observations(0).max() < -5  # CartPole's are far below the data's


def test_what_cannot_go_through_the_connector_is_refused(build, tmp_path):
    with rc.local([rc.Table("t", 100)]) as client:
        rc.load(client, "t", far_steps(), item=rc.Transitions())
        rc.export(client, "t", tmp_path / "raw.npz")
        finished = everything(client, "t").data
    narrow = {**far_steps(), "obs": np.ones((50, 3)), "next_obs": np.ones((50, 3))}
    algo = build(replay_ray.use_replay(filtered(dqn()).reporting(min_sample_timesteps_per_iteration=8)))
    (episode,) = algo.env_runner.sample(num_episodes=1)
    recording = recording_of(episode, tmp_path / "run.parquet", as_episodes=False)
    causes = {"are raw": tmp_path / "raw.npz", "finished": finished, "shapes": narrow, "recording": recording}
    for cause, data in causes.items():
        with pytest.raises(rc.InvalidInputError, match=f"env_to_module_connector: .*{cause}"):
            build(replay_ray.use_replay(filtered(dqn()), preload=data))

    algo.train()
    rc.export(algo.local_replay_buffer.client, "replay", tmp_path / "own.npz")
    heir = build(replay_ray.use_replay(filtered(dqn()), preload=tmp_path / "own.npz"))
    np.testing.assert_equal(*(everything(each.local_replay_buffer.client).data["obs"] for each in (heir, algo)))


class Screen(gym.Env):
    """Stacks on their last axis. Each frame is filled with its step's number."""

    observation_space = gym.spaces.Box(0, 255, (42, 42, 4))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config=None):
        self._t = 0

    def _stack(self):
        return np.broadcast_to(np.arange(self._t, self._t + 4, dtype=np.float32), (42, 42, 4)).copy()

    def reset(self, *, seed=None, options=None):
        self._t = 0
        return self._stack(), {}

    def step(self, action):
        self._t += 1
        return self._stack(), 1.0, self._t == 20, False, {}


def test_preloaded_new_and_restored_stacks_share_their_frames(build, tmp_path):
    env = Screen()
    obs = np.array([env.reset()[0], *(env.step(0)[0] for _ in range(20))])
    steps = {"obs": obs[:-1], "next_obs": obs[1:], "action": np.zeros(20, int), "reward": np.ones(20)}
    config = dqn(Screen).rl_module(model_config={"conv_filters": [[2, 8, 8]], "head_fcnet_hiddens": [4]})
    algo = build(replay_ray.use_replay(config, preload={**steps, "terminated": np.arange(20) == 19}))
    updates = record_updates(algo)
    algo.train()
    algo.save(str(tmp_path))
    algo.restore(str(tmp_path))
    algo.train()
    info = algo.local_replay_buffer.client.info("replay")
    assert info.size > 250 and info.bytes / info.size < obs[0].nbytes / 3
    stacks = updates[-1]["obs"].numpy().astype(int)
    assert stacks.shape == (16, 42, 42, 4) and (np.diff(stacks, axis=-1) == 1).all()


def test_a_checkpoint_of_the_first_release_restores_and_trains_on(build, tmp_path):
    config = replay_ray.use_replay(dqn(n_step=2), save_items=False)
    algo = build(config)
    algo.save(str(tmp_path))
    old = {"obs": np.ones((5, 4), np.float32), "next_obs": np.ones((5, 4), np.float32), "action": np.ones(5, np.int32)}
    old.update(reward=np.ones(5, np.float32), discount=np.full(5, 0.99**2, np.float32))
    old.update(terminated=np.zeros(5, bool), truncated=np.zeros(5, bool))
    with zipfile.ZipFile(tmp_path / "replay_items.zip", "w") as archive:
        for name, array in [("priority", np.ones(5)), *enumerate(old.values())]:
            with archive.open(f"0/{name}.npy", "w") as entry:
                np.save(entry, array)
        nesting = {name: number for number, name in enumerate(old)}
        archive.writestr("manifest.json", json.dumps({"version": 1, "parts": 1, "nesting": nesting}))
    algo.train()
    algo.restore(str(tmp_path))
    assert len(algo.local_replay_buffer) == 5
    algo.train()
    data = everything(algo.local_replay_buffer.client).data
    assert len(data["reward"]) > 100 and set(data["discount"].tolist()) == {0, float(np.float32(0.99**2))}


def test_a_save_on_another_file_system_restores_and_damage_is_refused(build, tmp_path):
    import pyarrow.fs

    remote = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    algo = build(replay_ray.use_replay(dqn()))
    saved = steps_sampled(algo.train())
    algo.save_to_path("run", filesystem=remote)
    algo.train()
    algo.restore_from_path("run", filesystem=remote)
    assert len(algo.local_replay_buffer) == saved
    (file,) = (tmp_path / "run/replay_tables").glob("*.seg")
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(rc.CheckpointError, match=file.name):
        algo.restore_from_path("run", filesystem=remote)
    assert len(algo.local_replay_buffer) == saved


def test_under_tune(tmp_path):
    from ray import tune
    from ray.rllib.algorithms import Algorithm

    config = replay_ray.use_replay(dqn())
    config.training(replay_buffer_config={"capacity": tune.grid_search([200])})
    run = tune.RunConfig(storage_path=str(tmp_path), stop={"training_iteration": 2}, verbose=0)
    (result,) = tune.Tuner("DQN", param_space=config, run_config=run).fit()
    assert result.error is None
    algo = Algorithm.from_checkpoint(result.checkpoint)
    priorities = everything(algo.local_replay_buffer.client).info.priority
    algo.stop()
    assert len(priorities) == 200 and len(set(priorities)) > 20


UNSUPPORTED = {
    "recurrent": lambda config: config.rl_module(model_config={"use_lstm": True}),
    "several learners": lambda config: config.learners(num_learners=2),
    "old API stack": lambda config: config.api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    ),
    "type ReservoirReplayBuffer": lambda config: config.training(
        replay_buffer_config={"type": "ReservoirReplayBuffer"}
    ),
}


@pytest.mark.parametrize("what", UNSUPPORTED)
def test_what_is_not_supported_is_refused(what):
    with pytest.raises(ValueError, match=f"does not support.*{what}"):
        replay_ray.use_replay(UNSUPPORTED[what](dqn()))


@pytest.mark.parametrize("what", ["recurrent", "several learners"])
def test_a_later_change_is_refused_at_the_build(what):
    with pytest.raises(ValueError, match=f"does not support.*{what}"):
        UNSUPPORTED[what](replay_ray.use_replay(dqn())).build_algo()


@pytest.mark.parametrize(
    ("owner", "name", "complaint"),
    [
        ("algorithms.Algorithm", "_create_local_replay_buffer_if_necessary", "Algorithm._create_local"),
        ("algorithms.dqn.DQN", "_training_step_new_api_stack", "use of update_priorities_in_episode_replay_buffer"),
    ],
)
def test_an_rllib_without_the_parts_that_are_replaced_is_refused(monkeypatch, owner, name, complaint):
    config = dqn()
    monkeypatch.delattr(f"ray.rllib.{owner}.{name}")
    with pytest.raises(rc.InvalidInputError, match=f"cannot work with Ray 2.*{complaint}"):
        replay_ray.use_replay(config)


def test_other_algorithms_embedded_clients_and_missing_tables_are_refused():
    from ray.rllib.algorithms.cql import CQLConfig
    from ray.rllib.algorithms.ppo import PPOConfig

    with pytest.raises(ValueError, match="CQL, which reads its offline input through Ray Data"):
        replay_ray.use_replay(CQLConfig())
    with pytest.raises(ValueError, match="from_runners=True needs an address"):
        replay_ray.use_replay(dqn(), from_runners=True)
    with pytest.raises(ValueError, match="got PPOConfig"):
        replay_ray.use_replay(PPOConfig())
    with pytest.raises(ValueError, match=r"rc\.Server"):
        replay_ray.use_replay(dqn(), rc.local([rc.Table("replay", 10)]))
    with rc.Server([rc.Table("other", 10)]) as server, pytest.raises(KeyError, match="no table 'replay'"):
        replay_ray.use_replay(dqn(), server.address).build_algo()
