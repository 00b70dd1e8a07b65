"""What a table keeps, and what it must not repeat, when its service starts again."""

import numpy as np
import pytest

import replay_core as rc


def test_a_seeded_server_repeats_its_draws_but_not_its_keys():
    runs = []
    for _ in range(2):
        with rc.Server([rc.Table("t", 100, seed=0)]) as server, rc.connect(server.address) as client:
            runs.append((client.insert("t", np.arange(100)), client.sample("t", 20).data.tolist()))
    (old_keys, old_draws), (new_keys, new_draws) = runs
    assert new_draws == old_draws
    assert new_keys.min() > old_keys.max()


def test_a_cleared_table_of_items_is_restored_as_one(tmp_path):
    rows = {"obs": [0.0], "action": [0], "reward": [0.0], "next_obs": [1.0], "terminated": [True]}
    with rc.local([rc.Table("t", 100)]) as client:
        rc.load(client, "t", rows, item=rc.Transitions())
        client.clear("t")
        client.checkpoint(tmp_path / "saved")
    with rc.local([rc.Table("t", 100)], restore=tmp_path / "saved") as client:  # noqa: SIM117
        with pytest.raises(rc.InvalidInputError, match="its first write was of other items"):
            rc.load(client, "t", rows, item=rc.Steps())
