"""How much large calls hold up the other callers of a server.

python -m benchmarks.contention [shares] [samples] [clear] [--items 10000000]

shares   the parts of a 7 MB draw's CPU time on the server that pass under the engine's lock, and under the GIL
samples  the waits of a small sampler beside samples of 500k rows, and updates of as many
clear    the same beside the clear of a table of --items items
"""

import argparse
import collections
import contextlib
import multiprocessing
import threading
import time
import types

import numpy as np

import replay_core as rc
from benchmarks import workloads as w

SPAWN = multiprocessing.get_context("spawn")
HUGE_ROWS = 500_000


def serve(tables, is_timed, pipe):
    """If `is_timed`, it sends the shares of each draw at the end."""
    shares = time_the_draws() if is_timed else []
    with rc.Server(tables) as server:
        pipe.send(server.address)
        pipe.recv()
        pipe.send(shares)


def time_the_draws():
    """Only kernels and NumPy's copy into shared memory count as free of the GIL. The clocks themselves hold it."""
    from replay_core.jit import loading

    seconds = collections.Counter()
    draws = []

    def timed(name, function):
        def call(*arguments, **options):
            start = time.thread_time()
            try:
                return function(*arguments, **options)
            finally:
                seconds[name] += time.thread_time() - start

        return call

    link = loading.link
    loading.link = lambda *arguments: timed("free", link(*arguments))
    np.concatenate = timed("free", np.concatenate)

    class ClockedLock(type(threading.RLock())):
        def __enter__(self):
            self.acquire()
            seconds["locked"] -= time.thread_time()

        def __exit__(self, *exception):
            seconds["locked"] += time.thread_time()
            self.release()

    from replay_core.engine import tables

    tables.threading = types.SimpleNamespace(RLock=ClockedLock, Condition=threading.Condition)
    from replay_core.protocol.channel import Channel
    from replay_core.server.service import Connection

    answer = timed("all", Connection.answer)
    send = timed("all", Channel.send)

    def shares():
        return seconds["all"], seconds["locked"] / seconds["all"], 1 - seconds["free"] / seconds["all"]

    def answer_anew(*arguments):
        seconds.clear()
        return answer(*arguments)

    def send_and_note(channel, message, payload):
        before_sending = shares()
        send(channel, message, payload)
        if sum(map(len, payload)) > 7e6:
            draws.append((*shares(), *before_sending))

    Connection.answer = answer_anew
    Channel.send = send_and_note
    return draws


@contextlib.contextmanager
def in_process(function, *arguments):
    """Our end of a pipe, whose other end is the function's last argument."""
    ours, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=function, args=(*arguments, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def shares(items):
    with in_process(serve, [rc.Table("t", 20_000, sampler=rc.Prioritized())], True) as server:
        with rc.connect(server.recv()) as client:
            for _ in range(20):
                client.insert("t", np.ones((1000, 4, 84, 84), np.uint8))
            for _ in range(500):
                client.sample("t", 256)
        server.send(None)
        medians = np.median(server.recv(), axis=0).reshape(2, 3)
    for what, (seconds, locked, gil) in zip(("a 7 MB draw on the server", "the same, but for sending"), medians):
        print(f"{what}: {seconds * 1e6:.0f} µs, {locked:.0%} under the lock, {gil:.0%} under the GIL")


def sample_small(address, pipe):
    with rc.connect(address) as client:
        client.sample("small", 32)
        pipe.send(None)
        calls = []
        while not pipe.poll(0.001):
            start = time.monotonic()
            client.sample("small", 32)
            calls.append((start, time.monotonic()))
        pipe.send(calls)


def beside_a_small_sampler(items, prepare_calls):
    """`prepare_calls(client, keys)` gives the large calls by their names. Only the waits during those count."""
    tables = [rc.Table("large", items, sampler=rc.Prioritized()), rc.Table("small", 1000)]
    with in_process(serve, tables, False) as server, rc.connect(address := server.recv()) as client:
        client.insert("small", w.vector_rows(1000))
        rows = w.vector_rows(min(items, HUGE_ROWS))
        keys = np.concatenate([client.insert("large", rows) for _ in range(-(-items // HUGE_ROWS))])
        spans = {}
        with in_process(sample_small, address) as sampler:
            sampler.recv()
            for name, call in prepare_calls(client, keys).items():
                start = time.monotonic()
                call()
                spans[name] = start, time.monotonic()
            sampler.send(None)
            calls = sampler.recv()
    for name, (start, end) in spans.items():
        waits = [1e3 * (done - begun) for begun, done in calls if done > start and begun < end]
        median, p99, longest = np.percentile(waits, [50, 99, 100])
        print(
            f"beside {name} ({end - start:.2f} s), {len(waits)} small samples: "
            f"median {median:.1f} ms, p99 {p99:.1f} ms, longest {longest:.1f} ms"
        )


def samples(items):
    def calls(client, keys):
        rng = np.random.default_rng(0)
        chosen = rng.choice(keys, HUGE_ROWS)
        return {
            "20 samples of 500k rows": lambda: [len(client.sample("large", HUGE_ROWS).info.key) for _ in range(20)],
            "20 updates of 500k rows": lambda: [
                client.update_priorities("large", chosen, rng.random(HUGE_ROWS)) for _ in range(20)
            ],
        }

    beside_a_small_sampler(w.ITEMS, calls)


def clear(items):
    beside_a_small_sampler(items, lambda client, keys: {f"a clear of {items:,} items": lambda: client.clear("large")})


def main():
    runs = {each.__name__: each for each in (shares, samples, clear)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN")
    parser.add_argument("--items", type=int, default=10_000_000)
    options = parser.parse_args()
    if unknown := set(options.runs) - set(runs):
        parser.error(f"there is no run {unknown.pop()!r}; the runs are {list(runs)}")
    for name in options.runs or runs:
        runs[name](options.items)


if __name__ == "__main__":
    main()
