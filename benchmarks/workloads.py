"""The data and the stopwatch that all subjects share. Needs only NumPy, since each peer has its own environment."""

import time
from pathlib import Path

import numpy as np

CACHE = Path(__file__).parent / ".cache"
VECTOR = {"obs": (17,), "action": (6,), "reward": (), "discount": (), "next_obs": (17,)}  # float32: 168 bytes
ITEMS, BATCH, ENVS, FRAMES = 1_000_000, 256, 64, 30_000
INSERTED_ITEMS = 200
EXPONENT, BETA = 0.6, 0.4
WINDOWS, WINDOW_STEPS, EPISODE_STEPS = 16, 64, 1000
GOAL_STEPS, GOAL_EPISODE_STEPS = 200_000, 50
GOAL_OBS = {"observation": 10, "achieved_goal": 3, "desired_goal": 3}


def vector_rows(count):
    random = np.random.default_rng(0)
    return {name: random.random((count, *shape), np.float32) for name, shape in VECTOR.items()}


def goal_reward(achieved, goal, info=None):
    return -(np.linalg.norm(achieved - goal, axis=-1) > 0.05).astype(np.float32)


def goal_obs(*lead):
    random = np.random.default_rng(0)
    return {name: random.random((*lead, size), np.float32) for name, size in GOAL_OBS.items()}


def priorities(batch):
    """A function that gives new priorities at each call, so that no subject can skip an update as unchanged."""
    pool, turn = list(np.random.default_rng(1).random((251, batch)) + 0.01), [0]

    def draw():
        turn[0] = (turn[0] + 1) % len(pool)
        return pool[turn[0]]

    return draw


def frames():
    """Real Ms. Pac-Man frames, 84 by 84 and grey, under a random policy."""
    path = CACHE / "ms_pacman.npy"
    if not path.exists():
        import ale_py

        env = ale_py.vector_env.AtariVectorEnv("ms_pacman", num_envs=1, stack_num=1)
        env.reset(seed=0)
        actions = np.random.default_rng(0).integers(env.single_action_space.n, size=(FRAMES, 1))
        CACHE.mkdir(exist_ok=True)
        np.save(path, np.stack([env.step(action)[0][0, 0].copy() for action in actions]))
    return np.load(path)


def frame_stacks():
    """A view of the frames as stacks of 4."""
    return np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames(), 4, 0), -1, 1)


def rate(call, seconds=1.0, finish=None):
    """Calls a second, after a warm-up. The time of `finish` counts."""
    for duration in (seconds / 5, seconds):
        count, start = 0, time.perf_counter()
        while time.perf_counter() - start < duration:
            call()
            count += 1
        if finish:
            finish()
    return count / (time.perf_counter() - start)


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def cpu_rate(process, call, seconds=1.5):
    """Calls for each second of CPU time in another process, once its table of `INSERTED_ITEMS` has turned over."""
    for _ in range(2 * INSERTED_ITEMS):
        call()
    before = cpu_seconds(process)
    count = 0
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        call()
        count += 1
    return count / (cpu_seconds(process) - before)


def large_item():
    return {"x": np.random.default_rng(0).random(100_000, np.float32)}  # 400 kB


def warm_memory(nbytes=2**30):
    """Touch and free memory. In a virtual machine, pages that the host has taken back cost far more than a load."""
    np.ones(nbytes, np.uint8)


def load_rate(count, load):
    warm_memory()
    return count / seconds_of(load)


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
