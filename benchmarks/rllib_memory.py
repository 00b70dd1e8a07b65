"""Memory a step of our RLlib buffer and of RLlib's prioritized one, on Ms. Pac-Man stacks of `[84, 84, 4]` bytes.

Run it as `python -m benchmarks.rllib_memory`. It prints one line of JSON. Each buffer is filled in a process of its
own, and the figure is how much that process's resident memory grew.
"""

import argparse
import gc
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

from benchmarks.rllib import ALPHA, CHUNK, GAMMA, N_STEP, keep_ray_on_this_host
from benchmarks.workloads import frame_stacks

EPISODE = 1000  # steps; the first episode is not counted, since it loads the code


def add_episode(buffer, stacks, number):
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    for t in range(0, EPISODE, CHUNK):
        rows = (number * EPISODE + t + np.arange(CHUNK + 1)) % len(stacks)
        chunk = SingleAgentEpisode(
            str(number),
            observations=list(np.ascontiguousarray(np.moveaxis(stacks[rows], 1, -1))),
            actions=[np.int32(0)] * CHUNK,
            rewards=[0.0] * CHUNK,
            terminated=t + CHUNK == EPISODE,
            t_started=t,
            len_lookback_buffer=0,
        )
        buffer.add([chunk.to_numpy()])


def bytes_a_step(subject, episodes):
    from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer

    import replay_core as rc
    import replay_ray

    capacity = (episodes + 1) * EPISODE
    if subject == "ours":
        client = rc.local([rc.Table("replay", capacity, sampler=rc.Prioritized(ALPHA))])
        buffer = replay_ray.EpisodeBuffer(client, n_step=N_STEP, gamma=GAMMA)
    else:
        buffer = PrioritizedEpisodeReplayBuffer(capacity, alpha=ALPHA)
    stacks = frame_stacks()
    add_episode(buffer, stacks, 0)
    gc.collect()
    before = psutil.Process().memory_info().rss
    for number in range(1, episodes + 1):
        add_episode(buffer, stacks, number)
    gc.collect()
    grown = psutil.Process().memory_info().rss - before
    if buffer.get_num_timesteps() != capacity:
        raise RuntimeError(f"the buffer holds {buffer.get_num_timesteps()} steps of {capacity}")
    return grown / (episodes * EPISODE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=20, help=f"of {EPISODE} steps each")
    arguments = parser.parse_args()
    frame_stacks()  # records the frames, if that has not been done
    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        keep_ray_on_this_host(scratch)
        for subject in ("ours", "rllib"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures[subject] = round(process.submit(bytes_a_step, subject, arguments.episodes).result())
    ratio = round(figures["rllib"] / figures["ours"], 1)
    print(json.dumps({"steps": arguments.episodes * EPISODE, "bytes_a_step": figures, "times_smaller": ratio}))
