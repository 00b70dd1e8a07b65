"""Actors, a replay service and a learner: Q-learning on FrozenLake.

python examples/actors_and_learner.py          # a server, and actor processes
python examples/actors_and_learner.py --ray    # shards and actors on Ray: in the cluster at RAY_ADDRESS, or a new one
"""

import argparse
import contextlib
import multiprocessing

import gymnasium as gym
import numpy as np

import replay_core as rc

ACTORS, SHARDS, ENVS, STEPS = 2, 2, 16, 1000
LAKE = {"id": "FrozenLake-v1", "is_slippery": False}
LIMITER = rc.SampleToInsertRatio(samples_per_insert=4, min_size=500, error_buffer=1000)
TABLE = rc.Table("replay", 100_000, sampler=rc.Prioritized(0.6), limiter=LIMITER)


def act(client, seed):
    envs, rng = gym.make_vec(num_envs=ENVS, **LAKE), np.random.default_rng(seed)
    items = {"replay": rc.Steps(default_view=rc.Transitions(gamma=0.9))}
    # A small buffer keeps an actor from running far ahead while the limiter holds its items.
    with client, client.env_writer(items, env=envs, max_buffer_bytes=2**14) as writer:
        obs, _ = envs.reset(seed=seed * ENVS)
        writer.reset(obs)
        for step in range(STEPS):
            if step % 50 == 0:
                _, values = client.latest("values")  # the first call waits for the learner
            action = np.where(rng.random(ENVS) < 0.8, rng.integers(4, size=ENVS), values[obs].argmax(1))
            obs, *_ = result = envs.step(action)
            writer.step(action, *result)


def learn(client, are_acting):
    values = np.ones((16, 4))  # optimism makes the actors explore
    client.publish("values", values)
    with client.loader("replay", 256, timeout=1) as loader:
        # The actors' last items wait for samples too, so the learner goes on until they have left.
        while are_acting():
            with contextlib.suppress(rc.WaitTimeoutError):
                info, data = next(loader)
                taken = data["obs"], data["action"]
                error = data["reward"] + data["discount"] * values[data["next_obs"]].max(1) - values[taken]
                values[taken] += 0.5 * error
                loader.update_priorities(info.key, abs(error) + 1e-3)
                client.publish("values", values)
    info = client.info("replay")
    print(f"inserted {info.num_inserted}, sampled {info.num_sampled}, return {play(values):g}")


def play(values):
    env, total, over = gym.make(**LAKE), 0.0, False
    obs, _ = env.reset()
    while not over:
        obs, reward, terminated, truncated, _ = env.step(int(values[obs].argmax()))
        total, over = total + reward, terminated or truncated
    return total


def with_processes():
    spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    with rc.Server([TABLE]) as server, rc.connect(server.address) as client:
        actors = [spawn.Process(target=act, args=(client, seed), daemon=True) for seed in range(ACTORS)]
        for actor in actors:
            actor.start()
        learn(client, lambda: any(actor.is_alive() for actor in actors))
        if any(actor.exitcode for actor in actors):
            raise SystemExit("an actor has failed")


def on_ray():
    import ray

    import replay_ray

    ray.init()
    with replay_ray.serve([TABLE], num_shards=SHARDS) as service, service.connect() as client:
        actors = [ray.remote(act).remote(client, seed) for seed in range(ACTORS)]
        learn(client, lambda: ray.wait(actors, num_returns=ACTORS, timeout=0)[1])
        ray.get(actors)  # raises an actor's error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ray", action="store_true")
    if parser.parse_args().ray:
        on_ray()
    else:
        with_processes()
