"""What other calls cost, and what they give, while a checkpoint is being written."""

import numpy as np
import pytest

import replay_core as rc
from replay_core.engine.pieces import MOST_ROWS_AT_ONCE
from tests.stateful.saves import HeldSave


def store_of(client):
    return client._backend._engine.store


@pytest.mark.parametrize("rows", [5000, MOST_ROWS_AT_ONCE + 1])
@pytest.mark.parametrize("has_texts", [False, True])
def test_large_draws_of_steps_leave_nothing_in_the_store(tmp_path, rows, has_texts):
    def obs(time):
        return {"time": np.array([time]), "text": np.array([str(time)], object) if has_texts else np.zeros(1)}

    with rc.local([rc.Table("t", 100)]) as client:
        with client.env_writer({"t": rc.Steps()}, num_envs=1, autoreset="disabled") as writer:
            writer.reset(obs(0))
            for time in range(50):
                writer.step([time], obs(time + 1), [0.0], [False], [False])
        state = store_of(client).state
        before = (state.high, state.deferred_count)
        with HeldSave(lambda: client.checkpoint(tmp_path)):
            data = client.sample("t", rows).data
            assert (state.high, state.deferred_count) == before
        assert np.array_equal(data["obs"]["time"], data["action"])
        assert not has_texts or list(data["next_obs"]["text"]) == [str(time + 1) for time in data["action"]]
