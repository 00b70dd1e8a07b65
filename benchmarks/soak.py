"""Long runs with exact accounting. Each prints one line of JSON, and exits with 1 if anything was wrong.

python benchmarks/soak.py kills --count 50     # SIGKILL at random moments; every restart must be whole
python benchmarks/soak.py load --seconds 600   # 100 env writers and 4 loaders; nothing lost or doubled
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import replay_core as rc

SPAWN = multiprocessing.get_context("spawn")
CAPACITY, BATCH, EPISODE, WRITER_PROCESSES = 100_000, 1024, 200, 4


def serve(tables, options, pipe):
    warnings.simplefilter("error", rc.ReplayWarning)  # a kill must never make a restart pass over a checkpoint
    with rc.Server(tables, **options) as server, contextlib.suppress(EOFError):
        pipe.send(server.address)
        pipe.recv()


@contextlib.contextmanager
def server_process(tables, **options):
    near, far = SPAWN.Pipe()
    process = SPAWN.Process(target=serve, args=(tables, options, far), daemon=True)
    process.start()
    far.close()
    try:
        yield process, near.recv()
    finally:
        process.kill()
        process.join()


def items_of(numbers):
    """Every field follows from the item's number. The text is a shared row of its own."""
    return {"number": numbers, "vector": numbers[:, None] * np.arange(40), "text": numbers.astype(str).astype(object)}


def is_whole(client, saved):
    """Whether the table is one of its past states, and no older than the last checkpoint that was confirmed."""
    info, keys = client.info("replay"), client.keys("replay")
    if info.num_inserted < saved or info.size != min(info.num_inserted, CAPACITY):
        return False
    if not info.size:
        return True
    numbers, (found, data) = np.arange(info.num_inserted - info.size, info.num_inserted), client.get("replay", keys)
    same = all(np.array_equal(data[name], column) for name, column in items_of(numbers).items())
    return same and np.array_equal(found.priority, numbers % 7 + 1)


def insert_until_killed(client, progress):
    with contextlib.suppress(rc.UnavailableError):
        while True:
            numbers = np.arange(progress["inserted"], progress["inserted"] + 500)
            keys = client.insert("replay", items_of(numbers), priorities=numbers % 7 + 1)
            progress["reused_keys"] += int((keys <= progress["last_key"]).sum())
            progress.update(inserted=progress["inserted"] + 500, last_key=keys[-1])


def save_until_killed(client, progress, pause):
    with contextlib.suppress(rc.UnavailableError):
        while True:
            inserted = progress["inserted"]
            client.checkpoint()
            progress["saved"] = inserted
            time.sleep(pause)


def kills(count, seed, folder):
    rng, tables = random.Random(seed), [rc.Table("replay", CAPACITY, sampler=rc.Prioritized(), seed=seed)]
    progress, whole, during_a_save = {"inserted": 0, "saved": 0, "last_key": 0, "reused_keys": 0}, 0, 0
    for start in range(count + 1):
        with (
            ThreadPoolExecutor(2) as pool,
            server_process(tables, checkpoint_dir=folder) as (process, address),
            rc.connect(address, connect_timeout=None) as checker,
            rc.connect(address, connect_timeout=2) as client,
        ):
            whole += bool(start) and is_whole(checker, progress["saved"])
            if start == count:
                break
            progress["inserted"] = progress["saved"] = checker.info("replay").num_inserted
            jobs = [
                pool.submit(insert_until_killed, client, progress),
                pool.submit(save_until_killed, client, progress, rng.uniform(0, 0.1)),
            ]
            time.sleep(rng.uniform(0.2, 1.5))
            process.kill()
            for job in jobs:
                job.result()
        during_a_save += any(Path(folder).glob("*.unfinished"))
    result = {"kills": count, "during_a_save": during_a_save, "whole_restarts": whole}
    result.update(items_inserted=progress["inserted"], reused_keys=progress["reused_keys"])
    return {**result, "ok": whole == count and not progress["reused_keys"]}


def observe(writer, steps):
    return np.column_stack([np.full(len(steps), writer), *[steps] * 16])


def count_bad(data):
    obs = data["obs"]
    return int(((obs[:, 1:] != obs[:, 1:2]) | (data["next_obs"][:, 1:] != obs[:, 1:2] + 1)).any(1).sum())


def write(address, writer_id, signs):
    """Returns the number of steps, all confirmed."""
    items, step = {"replay": rc.Transitions(), "queue": rc.Transitions()}, 0
    with (
        rc.connect(address, same_host=writer_id % 2 == 0) as client,
        client.env_writer(items, autoreset="disabled", max_buffer_bytes=2**20) as writer,
    ):
        (signs / f"writer-{writer_id}").touch()
        while not (signs / "stop-writing").exists():
            obs = observe(writer_id, np.arange(step, step + EPISODE + 1))
            writer.reset(obs[0])
            for index in range(1, EPISODE + 1):
                writer.step(0, obs[index], 1.0, index == EPISODE, False)
                if index % 50 == 0:
                    time.sleep(0.2)  # the env's own time; without it, the writers of a process fight for the GIL
            step += EPISODE
    return step


def write_many(address, writer_ids, signs):
    with ThreadPoolExecutor(len(writer_ids)) as pool:
        return dict(zip(writer_ids, pool.map(lambda each: write(address, each, signs), writer_ids)))


def tally(seen, obs):
    """Count each (step, writer). Returns `seen`, which may have grown."""
    if (most := obs[:, 1].max()) >= len(seen):
        seen = np.pad(seen, [(0, most + 1), (0, 0)])
    np.add.at(seen, (obs[:, 1], obs[:, 0]), 1)
    return seen


def load_batches(address, table, writers, prefetch, signs):
    seen, rows, bad, rng = np.zeros((0, writers), np.uint8), 0, 0, np.random.default_rng(0)
    with rc.connect(address) as client, client.loader(table, BATCH, prefetch=prefetch, timeout=1) as loader:
        while True:
            try:
                info, data = next(loader)
            except rc.UnavailableError:
                continue  # the server may have drawn the batch, and keeps it for the next call
            except rc.WaitTimeoutError:
                pass
            else:
                rows, bad = rows + BATCH, bad + count_bad(data)
                if table == "queue":
                    seen = tally(seen, data["obs"])
                else:
                    loader.update_priorities(info.key, rng.random(BATCH) + 0.01)
                    time.sleep(0.02)  # a learner's step
            if (signs / "stop-loading").exists():
                return seen, rows, bad


def load(seconds, writers, folder):
    tables = [rc.Table("replay", CAPACITY, sampler=rc.Prioritized()), rc.Table.queue("queue", CAPACITY // 4)]
    signs, memory = Path(folder), []  # empty files there tell the processes when to start and stop
    with (
        ProcessPoolExecutor(WRITER_PROCESSES + 4, SPAWN) as pool,
        server_process(tables, checkpoint_dir=folder, checkpoint_interval=20) as (process, address),
        rc.connect(address) as client,
    ):
        groups = np.array_split(np.arange(writers), WRITER_PROCESSES)
        loading = [
            pool.submit(load_batches, address, table, writers, prefetch, signs)
            for table in ("queue", "replay")
            for prefetch in (True, False)
        ]
        try:
            writing = [pool.submit(write_many, address, group.tolist(), signs) for group in groups if len(group)]
            while len(list(signs.glob("writer-*"))) < writers and not any(job.done() for job in writing):
                time.sleep(0.2)
            until, server = time.monotonic() + seconds, psutil.Process(process.pid)
            while time.monotonic() < until:
                time.sleep(min(1.0, seconds / 20))
                memory.append(server.memory_info().rss / 1e6)
            (signs / "stop-writing").touch()
            written = {writer: steps for job in writing for writer, steps in job.result().items()}
        finally:
            (signs / "stop-writing").touch()
            (signs / "stop-loading").touch()
        tallies, rows, bad = zip(*(job.result() for job in loading))
        cpu_seconds = sum(server.cpu_times()[:2])
        rest, infos = [batch.data["obs"] for batch in client.scan("queue")], client.info()
    total, steps = sum(written.values()), np.array([written[writer] for writer in range(writers)])
    seen = np.zeros((max(steps.max(), *map(len, tallies)), writers), np.uint8)
    for part in tallies:
        seen[: len(part)] += part
    for obs in rest:
        seen = tally(seen, obs)
    expected = np.arange(len(seen))[:, None] < steps
    faults = {"lost": int((seen < expected).sum()), "doubled": int((seen > expected).sum()), "wrong_rows": sum(bad)}
    faults["miscounted"] = sum(abs(info.num_inserted - total) for info in infos.values())
    tenths = [round(statistics.median(part), 1) for part in np.array_split(memory, 10)]
    return {
        "seconds": seconds,
        "writers": writers,
        "steps": total,
        "turnovers": round(total / CAPACITY, 1),
        "rows_loaded": sum(rows),
        **faults,
        "server_cpu_seconds": round(cpu_seconds, 1),
        "server_mb_by_tenth": tenths,
        "memory_spread_after_first_tenth": round(max(tenths[1:]) / min(tenths[1:]) - 1, 4),
        "ok": total > 0 and not any(faults.values()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    runs = parser.add_subparsers(required=True)
    killing, loading = runs.add_parser("kills"), runs.add_parser("load")
    killing.add_argument("--count", type=int, default=50)
    killing.add_argument("--seed", type=int, default=0)
    killing.set_defaults(run=kills)
    loading.add_argument("--seconds", type=float, default=600)
    loading.add_argument("--writers", type=int, default=100)
    loading.set_defaults(run=load)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as folder:
        result = options.pop("run")(**options, folder=folder)
    print(json.dumps(result))
    raise SystemExit(not result["ok"])


if __name__ == "__main__":
    main()
