"""replay-core in this process, or with its server in another."""

import contextlib
import functools
import multiprocessing
import os

import numpy as np
import psutil

import replay_core as rc
from benchmarks import workloads as w

WAYS = ("embedded", "socket", "grpc")


def table(max_size=w.ITEMS):
    return rc.Table("t", max_size, sampler=rc.Prioritized(w.EXPONENT))


def _serve(max_size, pipe):
    with rc.Server([table(max_size)]) as server, contextlib.suppress(EOFError):
        pipe.send(server.address)
        pipe.recv()


@contextlib.contextmanager
def server(max_size=w.ITEMS):
    """The address and the process of a new server."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(max_size, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv(), psutil.Process(process.pid)
    finally:
        ours.close()
        process.join()


@contextlib.contextmanager
def service(way, max_size=w.ITEMS):
    """A connected client of a new table "t", and the process that holds it."""
    if way == "embedded":
        with rc.local([table(max_size)]) as client:
            yield client, psutil.Process(os.getpid())
    else:
        with server(max_size) as (address, process), rc.connect(address, same_host=way == "socket") as client:
            client.info()
            yield client, process


def write_frames(client, frames):
    zero = np.zeros(len(frames) - 1, np.int64)
    with client.env_writer({"t": rc.Transitions(frame_stack=4)}, autoreset="disabled") as writer:
        writer.reset(frames[0])
        for start in range(0, len(zero), 100):
            none = zero[start : start + 100]
            writer.steps(none, frames[start + 1 : start + 101], none, none, none)


def write_steps(client, kind, rows, repeats=1):
    """One env's steps, in episodes. Returns a function that writes one more, for as long as it is kept."""
    writer = client.env_writer({"t": kind}, num_envs=1, autoreset="disabled")
    obs, action, reward = (rows[name][:, None] for name in ("obs", "action", "reward"))
    no = np.zeros((w.EPISODE_STEPS, 1), bool)
    for start in list(range(0, len(obs), w.EPISODE_STEPS)) * repeats:
        episode = slice(start, start + w.EPISODE_STEPS)
        writer.reset(obs[start])
        writer.steps(action[episode], obs[episode], reward[episode], no, no)
    writer.flush()
    return functools.partial(writer.step, action[0], obs[0], reward[0], no[0], no[0])


def step_loop_rate(client, step):
    """Turns a second of one env step, a fresh batch that reflects it, and its update if the table has priorities."""
    priorities = w.priorities(w.BATCH)

    def uniform_turn():
        step()
        next(loader)

    def prioritized_turn():
        step()
        loader.update_priorities(next(loader).info.key, priorities())

    with client.loader("t", w.BATCH, beta=w.BETA) as loader:
        is_uniform = client.info("t").sampler == rc.Uniform()
        return w.rate(uniform_turn if is_uniform else prioritized_turn, finish=loader.flush)


def loop_rate(client, batch, seconds=1.0):
    """Fresh batches a second, each followed by a priority update."""
    priorities = w.priorities(batch)
    with client.loader("t", batch, beta=w.BETA) as loader:
        return w.rate(lambda: loader.update_priorities(next(loader).info.key, priorities()), seconds, loader.flush)
