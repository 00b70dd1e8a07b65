"""Two torch DDP ranks learn from one prioritized table.

The task is the value of a state under a fixed policy, by TD(0). A state is a number that halves at every step and is
paid out as the reward, so its true value is `state / (1 - GAMMA / 2)`.

    python examples/ddp_learners.py
"""

import argparse
import datetime
import os
import sys
import tempfile

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import replay_core as rc
import replay_torch

RANKS, BATCH, GAMMA, BETA = 2, 64, 0.9, 0.4


def learn(rank: int, address: str, rendezvous: str, steps: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"  # both ranks are on this host
    torch.set_num_threads(1)
    # A rank that waits for replay must time out first, so that the error names the cause.
    dist.init_process_group("gloo", f"file://{rendezvous}", datetime.timedelta(seconds=300), RANKS, rank)
    try:
        value = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        optimizer = torch.optim.SGD(value.parameters(), lr=1.0)
        # Each rank draws its own rows, so there is no DistributedSampler. Every rank takes the same number of steps,
        # and weights are normalised by the table, so that they have one scale on all ranks.
        options = {"beta": BETA, "normalize": "table", "num_batches": steps, "timeout": 120}
        with replay_torch.ReplayDataset(address, "replay", BATCH, **options) as dataset:
            for info, data in dataset:
                with torch.no_grad():
                    target = data["reward"] + data["discount"] * value.module(data["next_obs"]).squeeze(1)
                error = value(data["obs"]).squeeze(1) - target
                optimizer.zero_grad()
                (info.weight * error**2).mean().backward()
                optimizer.step()
                dataset.update_priorities(info.key, error.detach().abs() + 0.01)
        print(f"rank {rank}: slope {value.module.weight.item():.6f}, true {1 / (1 - GAMMA / 2):.6f}\n", end="")
    finally:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    table = rc.Table("replay", 10_000, sampler=rc.Prioritized(0.6))
    with rc.Server([table]) as server, rc.connect(server.address) as client, tempfile.TemporaryDirectory() as scratch:
        obs = np.random.default_rng(0).uniform(-1, 1, (2000, 1)).astype(np.float32)
        discount = np.full(len(obs), GAMMA, np.float32)
        keys = client.insert("replay", {"obs": obs, "reward": obs[:, 0], "discount": discount, "next_obs": obs / 2})
        # Spawned, not forked: gRPC does not survive a fork.
        torch.multiprocessing.spawn(learn, (server.address, f"{scratch}/rendezvous", steps), nprocs=RANKS)
        updated = np.count_nonzero(client.get("replay", keys).info.priority != 1)
        print(f"the table gave {client.info('replay').num_sampled} rows, and {updated} items have new priorities")


if __name__ == "__main__":
    main()
