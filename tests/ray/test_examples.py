"""The examples run as users run them, and learn."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def run(name, *arguments):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=550)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_two_ddp_ranks_share_a_table():
    output = run("ddp_learners.py", "--steps", "100")
    one, other = re.findall(r"rank \d: slope (\S+), true (\S+)", output)
    assert one == other and float(one[0]) == pytest.approx(float(one[1]), abs=0.01)
    rows, updated = map(int, re.search(r"gave (\d+) rows, and (\d+) items", output).groups())
    assert rows == 2 * 100 * 64 and updated > 1900


def test_actors_shards_and_a_learner_cross_the_lake():
    inserted, score = re.search(r"inserted (\d+), .* return (\S+)", run("actors_and_learner.py", "--ray")).groups()
    assert int(inserted) > 20_000
    assert score == "1"


def test_dqn_learns_cartpole():
    returns = [int(score) for score in re.findall(r"mean return (\d+)", run("rllib_dqn.py", "--target", "100"))]
    assert returns[0] < 40 and returns[-1] >= 100
