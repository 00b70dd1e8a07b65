"""Loading steps, and comparing them with what other libraries read."""

from pathlib import Path

import numpy as np

import replay_core as rc
from replay_core.datasets import columns
from tests.datasets.support import contents, local, make_episodes

RECORDED = Path(__file__).parent / "recorded"
TRANSITIONS = rc.Transitions()
EPISODES = [{**each, "actions": each["actions"] + np.float32(1)} for each in make_episodes()]  # no action is zero
KIND = rc.Transitions(2, 0.5)


def load(source, item=TRANSITIONS, **options):
    client = local()
    rc.load(client, "t", source, item=item, **options)
    return client


def steps_of(source, item=TRANSITIONS, **options):
    with load(source, item, **options) as client:
        return contents(client).data


def layout_of(source):
    with rc.open_dataset(source) as dataset:
        return dataset.layout


def expected(name):
    with np.load(RECORDED / f"{name}.expected.npz") as file:
        return dict(file)


def padded(episode, action, reward):
    """With a row for each observation. The action and the reward get a row of zeros at the "front" or the "back"."""
    pad = {"front": (1, 0), "back": (0, 1)}
    rows = np.arange(len(episode["observations"]))
    return {
        "action": np.pad(episode["actions"], pad[action]),
        "reward": np.pad(episode["rewards"], pad[reward]),
        "is_first": rows == 0,
        "is_last": rows == rows[-1],
        "is_terminal": np.pad(episode["terminals"], (1, 0)),
    }


def joined(episodes):
    return columns.map_leaves(lambda *arrays: np.concatenate(arrays), *episodes)


def assert_reads_as_its_library(path, name, layout):
    steps = columns.leaves_of(steps_of(RECORDED / path))
    assert layout_of(RECORDED / path) == layout
    for role, want in expected(name).items():
        have = steps[role]
        assert have.shape == want.shape, role
        if name == "d3rlpy" and role.startswith("next_obs"):  # after a terminal it gives zeros, and we the last one
            have = have[~steps["terminated"]]
            want = want[~steps["terminated"]]
        np.testing.assert_array_equal(have, want.astype(have.dtype), role)
