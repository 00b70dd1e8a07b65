"""Whether memory follows the data. Each figure comes from a process of its own.

python -m benchmarks.memory [--megabytes 16 256]
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

import replay_core as rc
from benchmarks import workloads as w

SIZES = range(128, 1025, 32)


def resident_megabytes():
    return psutil.Process().memory_info().rss / 1e6


def drift(megabytes, remover):
    """Item sizes go from 128 B to 1 kB, and each size replaces half of the table."""
    signature = rc.Field((None,), np.uint8)
    tables = [rc.Table("t", 10**8, max_bytes=megabytes * 10**6, remover=remover, signature=signature)]
    with rc.local([*tables, rc.Table("other", 10)]) as client:
        client.insert("t", np.zeros((1, 1), np.uint8))
        before = resident_megabytes()
        most = 0.0
        count = 0
        start = time.process_time()
        for size in SIZES:
            rows = np.zeros((1000, size), np.uint8)
            for _ in range(megabytes * (1000 if size == SIZES[0] else 500) // size):
                count += len(client.insert("t", rows))
                most = max(most, resident_megabytes() - before)
        seconds = time.process_time() - start
        last = resident_megabytes() - before
        client.insert("other", np.zeros(1))
        client.clear("t")
        return (
            f"{megabytes} MB under {remover}: the process grew by at most {most:.0f} MB (1.5× + 32 MB is "
            f"{1.5 * megabytes + 32:.0f}), by {last:.0f} MB at the end, and by {resident_megabytes() - before:.0f} MB "
            f"after clear; {seconds / count * 1e9:.0f} ns an item"
        )


def mass_delete(kind):
    """A uniform batch from 2,000 items that are left of 2M, and from a new table of 2,000."""
    with rc.local([rc.Table("new", 2_000_000), rc.Table("old", 2_000_000)]) as client:
        for table, count in (("new", 2000), ("old", 2_000_000)):
            if kind == "items":
                client.insert(table, np.zeros(count))
                continue
            with client.env_writer({table: rc.Steps()}, num_envs=1000, autoreset="disabled") as writer:
                zeros = np.zeros((count // 1000, 1000), np.float32)
                writer.reset(zeros[0])
                writer.steps(zeros, zeros, zeros, zeros > 0, zeros > 0)
        client.delete("old", np.delete(client.keys("old"), np.s_[::1000]))
        ratios = [
            w.rate(lambda: client.sample("new", 256), 0.2) / w.rate(lambda: client.sample("old", 256), 0.2)
            for _ in range(5)
        ]
    return f"a batch from 2,000 {kind} that are left of 2M costs {np.median(ratios):.2f}× one from a new table"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[16, 256])
    runs = [(drift, each, remover) for each in parser.parse_args().megabytes for remover in (rc.Fifo(), rc.Uniform())]
    for run in [*runs, (mass_delete, "items"), (mass_delete, "steps")]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(*run).result(), flush=True)


if __name__ == "__main__":
    main()
