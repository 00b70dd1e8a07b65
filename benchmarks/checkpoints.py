"""Checkpoints of a full prioritized table of 168-byte items, with the server in its own process.

    python benchmarks/checkpoints.py [--items 1000000] [--folder DIR]

Prints one line of JSON. The stall is the longest `sample(256)` of a client that samples without pause while a full
checkpoint is written; `longest_idle_sample_ms` is the same with no checkpoint. Saves include their fsyncs. A restore
is timed from `rc.Server(...)` to the first batch, in a new process, with the files in the page cache.
"""

import argparse
import contextlib
import json
import multiprocessing
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import replay_core as rc

SHAPES = {"obs": (17,), "action": (6,), "reward": (), "discount": (), "next_obs": (17,)}


def serve(items, folder, pipe):
    tables = [rc.Table("replay", items, sampler=rc.Prioritized(0.6))]
    rc.Server(tables).stop()  # imports are no part of a restore
    started = time.perf_counter()
    with rc.Server(tables, checkpoint_dir=folder) as server:
        pipe.send((server.address, time.perf_counter() - started))
        with contextlib.suppress(EOFError):
            pipe.recv()


@contextlib.contextmanager
def service(items, folder):
    """A client, and the seconds that its server took to start."""
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    process = context.Process(target=serve, args=(items, folder, far), daemon=True)
    process.start()
    far.close()
    try:
        address, seconds = near.recv()
        with rc.connect(address) as client:
            yield client, seconds
    finally:
        near.close()
        process.join()


def fill(client, count):
    rng = np.random.default_rng(0)
    for start in range(0, count, 50_000):
        rows = min(50_000, count - start)
        data = {name: rng.random((rows, *shape), np.float32) for name, shape in SHAPES.items()}
        client.insert("replay", data, priorities=rng.random(rows) + 0.01)


def timed(call, *arguments):
    started = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - started


def longest_sample_ms(client, meanwhile, *arguments):
    with ThreadPoolExecutor(1) as pool:
        longest, job = 0.0, pool.submit(meanwhile, *arguments)
        while not longest or not job.done():
            longest = max(longest, timed(client.sample, "replay", 256))
        job.result()
    return 1000 * longest


def measure(items, folder):
    result = {}
    with service(items, folder) as (client, _):
        fill(client, items)
        result["longest_idle_sample_ms"] = longest_sample_ms(client, time.sleep, 1.0)
        result["longest_stall_ms"] = longest_sample_ms(client, client.checkpoint)
    shutil.rmtree(folder)
    with service(items, folder) as (client, _):
        fill(client, items)
        result["save_seconds"] = timed(client.checkpoint)
        result["disk_bytes"] = sum(path.stat().st_size for path in folder.iterdir())
    with service(items, folder) as (client, seconds):
        result["restore_seconds"] = seconds + timed(client.sample, "replay", 256)
        if client.info("replay").size != items:
            raise SystemExit("the restored table is not whole")
        fill(client, items // 10)
        result["save_after_a_tenth_changed_seconds"] = timed(client.checkpoint)
    shutil.rmtree(folder)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3, help="times are medians, and stalls the worst")
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        runs = [measure(options.items, Path(scratch, "checkpoints")) for _ in range(options.repeats)]
    summary = {name: (max if "longest" in name else statistics.median)(run[name] for run in runs) for name in runs[0]}
    print(json.dumps({"items": options.items, **{name: round(value, 4) for name, value in summary.items()}}))


if __name__ == "__main__":
    main()
