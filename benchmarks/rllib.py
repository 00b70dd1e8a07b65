"""Our RLlib buffer against RLlib's prioritized one: calls on a full buffer of 50,000 steps, and whole DQN training.

Prints one line of JSON. Each figure is the median of rounds in which the two take turns.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

CAPACITY, EPISODE, CHUNK, BATCH, N_STEP, GAMMA, ALPHA, BETA = 50_000, 200, 8, 256, 3, 0.99, 0.6, 0.4


def keep_ray_on_this_host(home):
    """By default Ray probes outside addresses as it starts. It reads these settings when it is imported."""
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        HOME=home,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    )


def chunks(name, steps):
    """Endless chunks of CartPole-shaped episodes, as an env runner gives them."""
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    random = np.random.default_rng(0)
    for episode in itertools.count():
        obs = random.normal(scale=0.05, size=(EPISODE + 1, 4)).astype(np.float32)
        for t in range(0, EPISODE, steps):
            yield SingleAgentEpisode(
                f"{name}-{episode}", observations=list(obs[t : t + steps + 1]), rewards=[1.0] * steps,
                actions=list(random.integers(2, size=steps, dtype=np.int32)), terminated=t + steps == EPISODE,
                t_started=t, len_lookback_buffer=0,
            ).to_numpy()  # fmt: skip


def fill(buffer):
    buffer.add(list(itertools.islice(chunks("fill", EPISODE), CAPACITY // EPISODE)))
    if buffer.get_num_timesteps() != CAPACITY:
        raise RuntimeError(f"the buffer holds {buffer.get_num_timesteps()} steps")
    return buffer


def time_calls(buffer, source):
    """Rates over two episodes, so that every round has its share of evictions."""
    arriving, errors = list(itertools.islice(source, 2 * EPISODE // CHUNK)), np.random.default_rng(0).random(BATCH)
    add = sample = update = episodes = 0.0
    for chunk in arriving:
        start = time.perf_counter()
        buffer.add([chunk])
        added = time.perf_counter()
        batch = buffer.sample(num_items=BATCH, n_step=N_STEP, gamma=GAMMA, beta=BETA)
        buffer.get_metrics()
        sampled = time.perf_counter()
        buffer.update_priorities(errors)
        add, sample, update = add + added - start, sample + sampled - added, update + time.perf_counter() - sampled
    for _ in range(10):
        start = time.perf_counter()
        batch = list(buffer.sample(num_items=BATCH, n_step=N_STEP, gamma=GAMMA, beta=BETA))
        episodes += time.perf_counter() - start
    return {
        "add_steps_per_s": len(arriving) * CHUNK / add,
        "samples_per_s": len(arriving) / sample,
        "updates_per_s": len(arriving) / update,
        "loops_per_s": len(arriving) / (add + sample + update),
        "samples_as_episodes_per_s": 10 * len(batch) / BATCH / episodes,  # what a custom learner connector gets
    }


def build_dqn(ours):
    from ray.rllib.algorithms.dqn import DQNConfig

    import replay_ray

    config = (
        DQNConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0, rollout_fragment_length=CHUNK)
        .training(
            replay_buffer_config={"capacity": CAPACITY, "alpha": ALPHA, "beta": BETA}, n_step=N_STEP, gamma=GAMMA,
            train_batch_size_per_learner=BATCH, num_steps_sampled_before_learning_starts=0,
        )
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=EPISODE)
    )  # fmt: skip
    algo = (replay_ray.use_replay(config) if ours else config).build_algo()
    fill(algo.local_replay_buffer)
    return algo


def time_training(algo):
    before, start = algo.metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"), default=0), time.perf_counter()
    after = algo.train()["env_runners"]["num_env_steps_sampled_lifetime"]
    return {"training_steps_per_s": float(after - before) / (time.perf_counter() - start)}


def take_turns(runs, rounds):
    """The medians of each run's figures, after a round of warming up."""
    results = [{name: run() for name, run in runs.items()} for _ in range(rounds + 1)][1:]
    return {
        name: {figure: statistics.median(result[name][figure] for result in results) for figure in results[0][name]}
        for name in runs
    }


def measure(rounds):
    import ray
    import torch
    from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer

    import replay_core as rc
    import replay_ray

    torch.set_num_threads(1)
    client = rc.local([rc.Table("replay", CAPACITY, sampler=rc.Prioritized(ALPHA))])
    buffers = {
        "ours": fill(replay_ray.EpisodeBuffer(client, n_step=N_STEP, gamma=GAMMA)),
        "rllib": fill(PrioritizedEpisodeReplayBuffer(CAPACITY, alpha=ALPHA)),
    }
    sources = {name: chunks("new", CHUNK) for name in buffers}
    calls = take_turns({name: lambda n=name: time_calls(buffers[n], sources[n]) for name in buffers}, rounds)
    ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=2**27, log_to_driver=False)
    try:
        algos = {name: build_dqn(ours=name == "ours") for name in buffers}
        training = take_turns({name: lambda n=name: time_training(algos[n]) for name in algos}, rounds)
        for algo in algos.values():
            algo.stop()
    finally:
        ray.shutdown()
    ours, rllib = ({**calls[name], **training[name]} for name in buffers)
    figures = {"ours": ours, "rllib": rllib, "ratio": {figure: ours[figure] / rllib[figure] for figure in ours}}
    settings = {"ray": ray.__version__, "capacity": CAPACITY, "batch": BATCH, "chunk": CHUNK, "n_step": N_STEP}
    return {**settings, **{name: {k: round(v, 2) for k, v in each.items()} for name, each in figures.items()}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        keep_ray_on_this_host(scratch)
        print(json.dumps(measure(arguments.rounds)))
