"""replay-core in this process, or with its server in another."""

import contextlib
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


def loop_rate(client, batch, seconds=1.0):
    """Fresh batches a second, each followed by a priority update."""
    priorities = w.priorities(batch)
    with client.loader("t", batch, beta=w.BETA) as loader:
        return w.rate(lambda: loader.update_priorities(next(loader).info.key, priorities()), seconds, loader.flush)
