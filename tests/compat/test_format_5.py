"""Checkpoint format 5 stays readable. `format-5/` was written by `write_fixture`, and is never written again."""

import shutil
import tempfile
from pathlib import Path

import numpy as np

import replay_core as rc
from tests.compat import stored

FIXTURE = Path(__file__).with_name("format-5")
TABLES = [
    rc.Table("vector", 40, sampler=rc.Prioritized(0.7), seed=1),
    rc.Table("texts", 12, max_times_sampled=2, seed=2),
    rc.Table("frames", 8, seed=3),
]


def shown(client):
    """All that the tables hold, and what they draw next."""
    state = stored.state(client)
    return {"state": state, "drawn": {name: client.sample(name, 3).info.key for name in state}}


def write_fixture(folder):
    vector = rc.Steps(horizon=3, mutable=("reward", "extras/state"), default_view=rc.Transitions(3, 0.9))
    with tempfile.TemporaryDirectory() as scratch, rc.local(TABLES, checkpoint_dir=scratch) as client:
        closed = stored.Envs(client, {"vector": vector}, [11], stored.vectors, stored.with_state, first=500)
        closed.run(2)
        running = [
            stored.Envs(client, {"vector": vector}, [4, 100], stored.vectors, stored.with_state),
            stored.Envs(client, {"texts": rc.Steps(horizon=2)}, [3], stored.texts, stored.with_texts),
            stored.Envs(client, {"frames": rc.Steps(frame_stack={"pixels": 3})}, [5], stored.screens),
        ]
        closed.writer.close()
        for steps in (26, 3):
            for envs in running:
                envs.run(steps)
            stored.use(client)
            client.checkpoint()
        shutil.copytree(scratch, folder)
        stored.write_expected(folder / "expected.npz.xz", shown(client))


def test_the_stored_checkpoint_opens_and_draws_as_its_run_went_on():
    assert (FIXTURE / "checkpoint-00000002.ckpt").read_bytes()[12] == 5
    with rc.open_checkpoint(FIXTURE) as client:
        stored.assert_as_recorded(shown(client), FIXTURE / "expected.npz.xz")


def test_a_writer_goes_on_in_its_tables():
    with rc.local(TABLES, restore=FIXTURE) as client:
        old = client.keys("frames")
        kind = client.info("frames").steps
        stored.Envs(client, {"frames": kind}, [100], stored.screens, first=2000).run(5)
        keys = client.keys("frames")
        assert len(keys) > 5 and np.isin(keys[:-5], old).all()
        assert client.get("frames", keys[-5:]).data["obs"]["lives"].tolist() == list(range(2000, 2005))
