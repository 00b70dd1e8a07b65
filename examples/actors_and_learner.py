"""Actor processes, a server and a learner: Q-learning on FrozenLake. Run it with no arguments."""

import contextlib
import multiprocessing

import gymnasium as gym
import numpy as np

import replay_core as rc

ACTORS, ENVS, STEPS = 2, 16, 1000
LAKE = {"id": "FrozenLake-v1", "is_slippery": False}


def act(address, seed):
    envs, rng = gym.make_vec(num_envs=ENVS, **LAKE), np.random.default_rng(seed)
    items = {"replay": rc.Transitions(gamma=0.9)}
    # A small buffer keeps an actor from running far ahead while the limiter holds its items.
    with rc.connect(address) as client, client.env_writer(items, env=envs, max_buffer_bytes=2**14) as writer:
        obs, _ = envs.reset(seed=seed * ENVS)
        writer.reset(obs)
        for step in range(STEPS):
            if step % 50 == 0:
                values = client.sample("values", 1).data[0]
            action = np.where(rng.random(ENVS) < 0.8, rng.integers(4, size=ENVS), values[obs].argmax(1))
            obs, *_ = result = envs.step(action)
            writer.step(action, *result)


def learn(client, actors):
    values = np.ones((16, 4))  # optimism makes the actors explore
    client.insert("values", values[None])
    with client.loader("replay", 256, timeout=1) as loader:
        # The actors' last items wait for samples too, so the learner goes on until they have left.
        while any(actor.is_alive() for actor in actors):
            with contextlib.suppress(rc.WaitTimeoutError):
                info, data = next(loader)
                taken = data["obs"], data["action"]
                error = data["reward"] + data["discount"] * values[data["next_obs"]].max(1) - values[taken]
                values[taken] += 0.5 * error
                loader.update_priorities(info.key, abs(error) + 1e-3)
                client.insert("values", values[None])
    return values


def play(values):
    env, total, over = gym.make(**LAKE), 0.0, False
    obs, _ = env.reset()
    while not over:
        obs, reward, terminated, truncated, _ = env.step(int(values[obs].argmax()))
        total, over = total + reward, terminated or truncated
    return total


def main():
    limiter = rc.SampleToInsertRatio(samples_per_insert=4, min_size=500, error_buffer=1000)
    tables = [rc.Table("replay", 100_000, sampler=rc.Prioritized(0.6), limiter=limiter), rc.Table("values", 1)]
    spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    with rc.Server(tables) as server, rc.connect(server.address) as client:
        actors = [spawn.Process(target=act, args=(server.address, seed), daemon=True) for seed in range(ACTORS)]
        for actor in actors:
            actor.start()
        values = learn(client, actors)
        if any(actor.exitcode for actor in actors):
            raise SystemExit("an actor has failed")
        info = client.info("replay")
    print(f"inserted {info.num_inserted}, sampled {info.num_sampled}, return {play(values):g}")


if __name__ == "__main__":
    main()
