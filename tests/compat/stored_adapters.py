"""What Stable-Baselines3 and RLlib save of a buffer. This runs on a release too; `stored` says how."""

import contextlib
import shutil
import tempfile

import numpy as np

import replay_core as rc
from tests.compat.specimens import TOKEN
from tests.compat.stored import assert_as_recorded, contents, state, write_expected
from tests.ray.configs import dqn


def sb3_model(name, **buffer_options):
    from gymnasium import spaces
    from stable_baselines3.common.envs import BitFlippingEnv

    import replay_sb3
    from tests.sb3 import envs

    options = {"buffer_size": 24, "learning_starts": 16, "batch_size": 4, "seed": 0, "device": "cpu"}
    options.update(policy_kwargs={"net_arch": [2]}, replay_buffer_kwargs=buffer_options)
    if name == "hindsight":
        her = replay_sb3.HerReplayBuffer
        return replay_sb3.PrioritizedDQN("MultiInputPolicy", BitFlippingEnv(4), replay_buffer_class=her, **options)
    space = spaces.Box(0, 255, (2, 40, 40), "uint8") if name == "pictures" else envs.VECTOR
    return replay_sb3.PrioritizedDQN("MlpPolicy", envs.counting(space), n_steps=2, **options)


def record_sb3(folder):
    folder.mkdir()
    expected = {}
    for name in ("vectors", "pictures", "hindsight"):
        model = sb3_model(name).learn(30)
        model.save_replay_buffer(folder / f"{name}.pkl")
        expected[name] = state(model.replay_buffer.client)
        if name == "vectors":
            model.save(folder / "vectors.zip")
    with rc.Server([rc.Table("replay", 24, sampler=rc.Prioritized())], token=TOKEN) as server:
        model = sb3_model("served", address=rc.connect(server.address, token=TOKEN)).learn(30)
        model.save_replay_buffer(folder / "served.pkl")
        model.replay_buffer.close()
        (folder / "address.txt").write_text(server.address)
    write_expected(folder / "expected.npz.xz", expected)


@contextlib.contextmanager
def _ray():
    """In a process with Ray's loopback settings."""
    import ray

    ray.init(address="local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=2**27)
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _algorithm(address=None, **options):
    import replay_ray

    algorithm = replay_ray.use_replay(dqn(envs=2, capacity=60, n_step=3), address, **options).build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()


def _server():
    return rc.Server([rc.Table("replay", 60, sampler=rc.Prioritized())])


def _transitions():
    """A table that starts with finished transitions goes on with them."""
    obs = np.zeros((1, 4), np.float32)
    numbers = {"action": np.int32([0]), "reward": np.float32([1]), "discount": np.float32([0])}
    return {"obs": obs, "next_obs": obs, **numbers, "terminated": np.array([True]), "truncated": np.array([False])}


def record_rllib(folder):
    """A whole checkpoint with embedded steps; and the tables alone of one with served steps, and of transitions."""
    expected = {}
    with _ray(), _server() as server:
        with _algorithm() as algorithm:
            algorithm.train()
            algorithm.save_to_path(folder / "embedded")
            expected["embedded"] = contents(algorithm.local_replay_buffer.client, "replay")
        for name, options in (("served", {"address": server.address}), ("transitions", {"preload": _transitions()})):
            with _algorithm(**options) as algorithm, tempfile.TemporaryDirectory() as scratch:
                algorithm.train()
                algorithm.save_to_path(scratch)
                shutil.copytree(f"{scratch}/replay_tables", folder / name)
                client = algorithm.local_replay_buffer.client
                client.clear("replay")
                algorithm.restore_from_path(scratch)
                expected[name] = contents(client, "replay")
    write_expected(folder / "expected.npz.xz", expected)


def check_rllib(folder, scratch):
    """Each recorded checkpoint restores as it did, and the algorithm trains on."""
    from ray.rllib.algorithms import Algorithm

    def check(algorithm, name):
        client = algorithm.local_replay_buffer.client
        assert_as_recorded(contents(client, "replay"), folder / "expected.npz.xz", name)
        inserted = client.info("replay").num_inserted
        algorithm.train()
        assert client.info("replay").num_inserted > inserted

    with _ray(), _server() as server, contextlib.ExitStack() as stack:
        algorithm = Algorithm.from_checkpoint(str(folder / "embedded"))
        stack.callback(algorithm.stop)
        check(algorithm, "embedded")
        for name, address in (("served", server.address), ("transitions", None)):
            shutil.copytree(folder / "embedded", scratch / name, ignore=shutil.ignore_patterns("replay_tables"))
            shutil.copytree(folder / name, scratch / name / "replay_tables")
            with _algorithm(address) as algorithm:
                algorithm.restore_from_path(str(scratch / name))
                check(algorithm, name)
