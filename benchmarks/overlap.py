"""How much of a batch's draw and transfer hides behind the training step, on the accelerator that there is.

    python -m benchmarks.overlap torch|jax

Prints one line of JSON: steps a second on a batch that stays on the device, and the share of that rate which fresh
batches of 512 Atari transitions keep. Each figure is the median of rounds in which the ways take turns.
"""

import argparse
import functools
import itertools
import json
import statistics
import time

import numpy as np

import replay_core as rc

ROWS = 512
STACK = (4, 84, 84)


def torch_learner(width):
    import torch

    from replay_torch import ReplayDataset

    device = "cpu"
    if torch.cuda.is_available():
        device = "cuda"
    elif torch.backends.mps.is_available():
        device = "mps"
    weights = torch.randn(np.prod(STACK), width, device=device)

    def step(batch):
        hidden = (batch.data["obs"].flatten(1).float() - batch.data["next_obs"].flatten(1).float()) @ weights
        return hidden.abs().mean(1)

    return device, functools.partial(ReplayDataset, device=device), step


def jax_learner(width):
    import jax

    from replay_jax import ReplayIterator

    weights = jax.random.normal(jax.random.key(0), (np.prod(STACK), width))

    @jax.jit
    def errors(weights, data):
        hidden = (data["obs"].astype("float32") - data["next_obs"]).reshape(ROWS, -1) @ weights
        return abs(hidden).mean(1)

    return jax.default_backend(), ReplayIterator, lambda batch: errors(weights, batch.data)


def steps_per_second(batches, step, update, steps):
    start = time.perf_counter()
    for batch in itertools.islice(batches, steps):
        priorities = step(batch)
        update(batch.info.key, priorities)
    float(priorities[0])  # waits for the device
    return steps / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["torch", "jax"])
    parser.add_argument("--width", type=int, default=4096, help="of the step's one layer, which sets its length")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    device, adapter, step = {"torch": torch_learner, "jax": jax_learner}[options.framework](options.width)
    frames = np.random.default_rng(0).integers(256, size=(2001, *STACK), dtype=np.uint8)
    rates = {"resident": [], "max_lag=0": [], "max_lag=1": []}
    with rc.local([rc.Table("t", 2000, sampler=rc.Prioritized())]) as client:
        client.insert("t", {"obs": frames[:-1], "next_obs": frames[1:]})
        resident = itertools.repeat(next(iter(adapter(client, "t", ROWS))))
        step(next(resident))
        for _ in range(options.rounds):
            rates["resident"].append(steps_per_second(resident, step, lambda keys, priorities: None, options.steps))
            for lag in (0, 1):
                with adapter(client, "t", ROWS, max_lag=lag) as fresh:
                    rate = steps_per_second(iter(fresh), step, fresh.update_priorities, options.steps)
                rates[f"max_lag={lag}"].append(rate)
    best = statistics.median(rates.pop("resident"))
    shares = {name: round(statistics.median(each) / best, 3) for name, each in rates.items()}
    print(json.dumps({"device": device, "resident steps/s": round(best, 1), **shares}))


if __name__ == "__main__":
    main()
