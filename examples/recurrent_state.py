"""A recurrent Q-learner that starts each window from a stored state, and writes its fresher states back.

The task shows a cue at an episode's first step, and rewards every later action that repeats it. Windows are much
shorter than episodes, so most of them know the cue only through the stored state.
"""

import numpy as np
import torch

import replay_core as rc

CUES = 4
ENVS = 32
EPISODE = 24
WINDOW = 6
HIDDEN = 32
GAMMA = 0.5


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = torch.nn.GRU(CUES, HIDDEN, batch_first=True)
        self.head = torch.nn.Linear(HIDDEN, CUES)

    def forward(self, obs, state):
        """Q-values, and the state after each of the observations."""
        states, _ = self.memory(obs, state[None])
        return self.head(states), states


def play(network, rng, epsilon, writer=None):
    """One episode of each env. Returns the mean reward of a step."""
    cue = rng.integers(CUES, size=ENVS)
    obs = np.eye(CUES, dtype=np.float32)[cue]
    if writer:
        writer.reset(obs)
    state = torch.zeros(ENVS, HIDDEN)
    total = 0.0
    for time in range(1, EPISODE + 1):
        with torch.no_grad():
            q, after = network(torch.from_numpy(obs)[:, None], state)
        action = np.where(rng.random(ENVS) < epsilon, rng.integers(CUES, size=ENVS), q[:, 0].argmax(1).numpy())
        obs = np.zeros_like(obs)
        reward = (action == cue).astype(np.float32)
        if writer:
            is_last = np.full(ENVS, time == EPISODE)
            writer.step(action, obs, reward, np.zeros(ENVS, bool), is_last, extras={"state": state})
        state = after[:, 0]
        total += reward.mean()
    return total / EPISODE


def learn(network, optimizer, loader):
    info, data = next(loader)
    stored = torch.from_numpy(data["extras"]["state"][:, 0])
    q, states = network(torch.from_numpy(data["obs"]), stored)
    chosen = q[:, :-1].gather(2, torch.from_numpy(data["action"])[..., None])[..., 0]
    wanted = torch.from_numpy(data["reward"]) + GAMMA * q[:, 1:].detach().amax(2)
    optimizer.zero_grad()
    (torch.from_numpy(data["mask"]) * (chosen - wanted) ** 2).mean().backward()
    optimizer.step()
    # Each step's state is the one from before its observation.
    loader.update(info.key, {"extras/state": torch.cat([stored[:, None], states[:, :-2].detach()], dim=1)})


def train(rounds=30, seed=0):
    """Returns the greedy policy's mean reward, where chance gives 1 / CUES."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    rng = np.random.default_rng(seed)
    network = Network()
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    with rc.local([rc.Table("replay", 5_000, seed=seed)]) as client:
        steps = rc.Steps(horizon=WINDOW, mutable="extras/state")
        writer = client.env_writer({"replay": steps}, num_envs=ENVS, autoreset="disabled")
        loader = client.loader("replay", 128, view=rc.Sequences(WINDOW))
        for _ in range(rounds):
            play(network, rng, 0.3, writer)
            for _ in range(20):
                learn(network, optimizer, loader)
    return play(network, rng, 0.0)


if __name__ == "__main__":
    print(f"mean reward: {train():.2f}, where chance gives {1 / CUES:.2f}")
