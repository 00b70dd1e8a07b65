"""Counts the stale batches that Acme's `make_reverb_dataset` serves, and the items that it takes from a queue unasked.

    python -m benchmarks.agents.staleness

Real Reverb listens on every interface while it runs.
"""

import multiprocessing
import os
import time

import numpy as np

from benchmarks.agents import stack

BATCH = 32
QUEUE_ITEMS = 4096
SETTLE_SECONDS = 2  # for every buffer to fill
SUBJECTS = {
    "After `install()`": ("replay_reverb", "1"),
    "With `fresh_pipelines=False`": ("replay_reverb", "0"),
    "Reverb": ("reverb", "1"),
}
PIPELINES = {
    "The defaults": {},
    "`prefetch_size=4`": {"prefetch_size": 4},
    "In Acme's `utils.prefetch(iterator, buffer_size=2)`": {"thread_buffer": 2},
}


def serve(table, count):
    """A server whose table holds the numbers below `count`."""
    import reverb

    server = reverb.Server([table])
    with server.localhost_client().trajectory_writer(1) as writer:
        for number in range(count):
            writer.append(np.int64(number))
            writer.create_item(table.name, 1.0, writer.history[-1])
    return server


def batches_of(server, thread_buffer=None, **options):
    from acme.datasets import make_reverb_dataset
    from acme.jax import utils

    batches = make_reverb_dataset(f"localhost:{server.port}", BATCH, table="t", **options).as_numpy_iterator()
    return utils.prefetch(batches, thread_buffer) if thread_buffer else batches


def stale_batches(signature, options):
    """How many batches hold an item after its priority has become zero."""
    import reverb

    selectors = reverb.selectors
    limiter = reverb.rate_limiters.MinSize(1)
    server = serve(reverb.Table("t", selectors.Prioritized(1), selectors.Fifo(), 2, limiter, signature=signature), 2)
    batches = batches_of(server, **options)
    key = next(batches).info.key[0]
    time.sleep(SETTLE_SECONDS)
    server.localhost_client().mutate_priorities("t", {int(key): 0.0})
    return sum(key in next(batches).info.key for _ in range(150))


def items_taken_early(signature, options):
    """How many items have left a queue, beyond the one batch that was read."""
    import reverb

    table = reverb.Table.queue("t", QUEUE_ITEMS, signature=signature)
    server = serve(table, QUEUE_ITEMS)
    batches = batches_of(server, **options)
    next(batches)
    time.sleep(SETTLE_SECONDS)
    return QUEUE_ITEMS - BATCH - table.info.current_size


def measure(module, fresh_pipelines):
    os.environ["REPLAY_REVERB_FRESH_PIPELINES"] = fresh_pipelines
    stack.prepare(module)
    import tensorflow as tf

    signature = tf.TensorSpec((), tf.int64)
    cells = []
    for options in PIPELINES.values():
        stale = stale_batches(signature, options)
        early = items_taken_early(signature, options)
        cells.append(f"{stale}; {early}")
    return cells


def main():
    print(f"| Stale batches of {BATCH}; items taken early | {' | '.join(PIPELINES)} |")
    print("|---" + "|--:" * len(PIPELINES) + "|")
    for title, subject in SUBJECTS.items():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            cells = pool.apply_async(measure, subject).get(timeout=300)
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
