"""Hindsight replay solves bit flipping, where the only reward is for a goal that random play never reaches.

python examples/hindsight_bits.py            # the same table, drawn under rc.Hindsight
python examples/hindsight_bits.py --plain    # drawn as plain transitions, which learns nothing
"""

import argparse
import copy

import numpy as np
import torch

import replay_core as rc

BITS = 14
ENVS = 64
GAMMA = 0.9


def reward_of(achieved, goal):
    return -np.any(achieved != goal, axis=-1).astype(np.float32)


class BitFlipping:
    """Envs side by side. An action flips one bit, and an episode has as many steps as there are bits."""

    def __init__(self, rng):
        self.rng = rng

    def reset(self):
        self.bits, self.goal = self.rng.integers(2, size=(2, ENVS, BITS), dtype=np.int8)
        self.time = 0
        return self.observe()

    def observe(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}

    def step(self, action):
        self.bits[np.arange(ENVS), action] ^= 1
        self.time += 1
        truncated = np.full(ENVS, self.time == BITS)
        return self.observe(), reward_of(self.bits, self.goal), np.zeros(ENVS, bool), truncated


def q_values(network, obs):
    joined = np.concatenate([obs["achieved_goal"], obs["desired_goal"]], axis=-1)
    return network(torch.from_numpy(joined).float() * 2 - 1)


def learn(network, target, optimizer, data):
    reward = torch.from_numpy(data["reward"])
    with torch.no_grad():
        later = q_values(target, data["next_obs"]).amax(1).clamp(-1 / (1 - GAMMA), 0)
        wanted = reward + torch.from_numpy(data["discount"]) * later * (reward < 0)  # a goal that is met ends the task
    chosen = q_values(network, data["obs"]).gather(1, torch.from_numpy(data["action"])[:, None])[:, 0]
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(chosen, wanted).backward()
    optimizer.step()


def play(envs, network, epsilon, writer=None):
    """One episode of each env. Returns the share that met their goal."""
    obs = envs.reset()
    if writer:
        writer.reset(obs)
    solved = np.zeros(ENVS, bool)
    for _ in range(BITS):
        with torch.no_grad():
            action = q_values(network, obs).argmax(1).numpy()
        action = np.where(envs.rng.random(ENVS) < epsilon, envs.rng.integers(BITS, size=ENVS), action)
        obs, reward, terminated, truncated = envs.step(action)
        if writer:
            writer.step(action, obs, reward, terminated, truncated)
        solved |= reward == 0
    return solved.mean()


def train(hindsight, rounds=60, seed=0):
    """Returns the share of goals that the greedy policy meets at the end."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    envs = BitFlipping(np.random.default_rng(seed))
    network = torch.nn.Sequential(torch.nn.Linear(2 * BITS, 256), torch.nn.ReLU(), torch.nn.Linear(256, BITS))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    view = rc.Hindsight(reward=reward_of, share=0.8, gamma=GAMMA) if hindsight else rc.Transitions(gamma=GAMMA)
    with rc.local([rc.Table("replay", 100_000, seed=seed)]) as client:
        writer = client.env_writer({"replay": rc.Steps(horizon="episode")}, num_envs=ENVS, autoreset="disabled")
        loader = client.loader("replay", 256, view=view)
        for _ in range(rounds):
            play(envs, network, 0.2, writer)
            target = copy.deepcopy(network)
            for _ in range(40):
                learn(network, target, optimizer, next(loader).data)
    return np.mean([play(envs, network, 0.0) for _ in range(4)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain", action="store_true")
    print(f"goals met: {train(hindsight=not parser.parse_args().plain):.0%}")
