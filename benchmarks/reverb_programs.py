"""Two Reverb programs, timed on whichever module is named, with the server in its own process.

    python benchmarks/reverb_programs.py replay_reverb
    python benchmarks/reverb_programs.py reverb    # with dm-reverb 0.14.0 and tensorflow-cpu 2.15.1

Prints one line of JSON. Real Reverb listens on every interface while it runs.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import time

import numpy as np

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

SHAPES = {"obs": (17,), "action": (6,), "reward": (), "discount": (), "next_obs": (17,)}
BATCH = 256


def serve(module, ports):
    import tensorflow as tf

    reverb = importlib.import_module(module)
    table = reverb.Table(
        name="replay",
        sampler=reverb.selectors.Prioritized(0.6),
        remover=reverb.selectors.Fifo(),
        max_size=1_000_000,
        rate_limiter=reverb.rate_limiters.MinSize(1),
        signature={name: tf.TensorSpec(shape, tf.float32) for name, shape in SHAPES.items()},
    )
    server = reverb.Server([table])
    ports.put(server.port)
    server.wait()


def write(client, count):
    """Steps a second: one `append` and one `create_item` a step, until the server has them all."""
    rng = np.random.default_rng(0)
    data = {name: rng.random((count + 1, *shape), np.float32) for name, shape in SHAPES.items() if name != "next_obs"}
    start = time.perf_counter()
    with client.trajectory_writer(num_keep_alive_refs=2) as writer:
        for step in range(count + 1):
            writer.append({name: column[step] for name, column in data.items()})
            if step:
                history = writer.history
                item = {name: history[name][-2] for name in data}
                writer.create_item("replay", 1.0, {**item, "next_obs": history["obs"][-1]})
            if step % 1000 == 999:
                writer.flush(500)
    return count / (time.perf_counter() - start)


def learn(reverb, client, seconds):
    """Loops a second: one batch from a dataset, then new priorities for its keys."""
    dataset = reverb.TrajectoryDataset.from_table_signature(
        client.server_address, "replay", max_in_flight_samples_per_worker=2 * BATCH
    )
    batches = dataset.batch(BATCH, drop_remainder=True).as_numpy_iterator()
    rng = np.random.default_rng(0)

    def loop():
        keys = next(batches).info.key.tolist()
        client.mutate_priorities("replay", dict(zip(keys, (rng.random(BATCH) + 0.01).tolist(), strict=True)))

    for _ in range(20):
        loop()
    loops = 0
    start = time.perf_counter()
    while time.perf_counter() - start < seconds:
        loop()
        loops += 1
    return loops / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("module", choices=["reverb", "replay_reverb"])
    parser.add_argument("--steps", type=int, default=100_000, help="steps to write, and so the table's size")
    parser.add_argument("--seconds", type=float, default=5.0, help="how long to time the learner's loop")
    args = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    ports = context.Queue()
    server = context.Process(target=serve, args=(args.module, ports), daemon=True)
    server.start()
    try:
        reverb = importlib.import_module(args.module)
        client = reverb.Client(f"localhost:{ports.get(timeout=300)}")
        write(client, 1000)
        client.reset("replay")
        steps_per_s = write(client, args.steps)
        stored = client.server_info()["replay"].current_size
        if stored != min(args.steps, 1_000_000):
            raise SystemExit(f"wrote {args.steps} items, but the table holds {stored}")
        loops_per_s = learn(reverb, client, args.seconds)
        rates = {"writer_steps_per_s": round(steps_per_s), "dataset_loops_per_s": round(loops_per_s, 1)}
        print(json.dumps({"module": args.module, **rates}), flush=True)
    finally:
        server.kill()
        server.join()


if __name__ == "__main__":
    main()
