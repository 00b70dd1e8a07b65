"""A client uses its native writers again, and no program can tell."""

import gc

import numpy as np
import pytest

import replay_core as rc
import replay_reverb as reverb
from tests.reverb.oracle.support import drain, serving, table


@pytest.fixture
def opened(monkeypatch):
    """The `keep` of each native writer that is opened."""
    keeps = []
    open_writer = rc.Client.trajectory_writer

    def counting(client, keep):
        keeps.append(keep)
        return open_writer(client, keep)

    monkeypatch.setattr(rc.Client, "trajectory_writer", counting)
    return keeps


def write_one(client, value, name="q"):
    with client.trajectory_writer(1) as writer:
        writer.append(value)
        assert len(writer.history) == 1
        assert writer.episode_steps == 1
        writer.create_item(name, 1.0, writer.history[-1:])


def write_one_step(client, value):
    with client.writer(1) as writer:
        writer.append(value)
        writer.create_item("q", 1, 1.0)


def test_writers_in_turn_share_a_native_one_but_no_steps_or_episodes(opened):
    with serving(reverb) as client:
        write_one(client, 7)
        write_one(client, np.ones(2, np.float32))
        write_one_step(client, b"text")
        client.insert(True, {"q": 1.0})
        assert client.server_info()["q"].num_episodes == 4
        assert [data.tolist() for (data,) in drain(client)] == [[7], [[1, 1]], [b"text"], [True]]
    assert opened == [1]


def test_a_history_that_outlives_its_writer_stays_its_own():
    with serving(reverb) as client:
        writer = client.trajectory_writer(1)
        writer.append(1)
        history = writer.history
        writer.close()
        with pytest.raises(rc.ClosedError):
            writer.append(2)
        del writer
        write_one(client, 3)
        assert history[-1].numpy() == 1


def test_a_writer_whose_item_is_held_up_holds_up_no_other():
    with serving(reverb, reverb.Table.queue("q", 1), table(reverb)) as client:
        write_one(client, 1)
        held = client.trajectory_writer(1)
        held.append(2)
        held.create_item("q", 1.0, held.history[-1:])
        del held
        write_one(client, 3, "t")
        assert [int(step.data[0]) for (step,) in client.sample("q", 2)] == [1, 2]


def test_the_next_writer_keeps_as_many_steps_as_it_asked_for():
    with serving(reverb) as client:
        write_one(client, 0)
        client.trajectory_writer(2).configure((), num_keep_alive_refs=1, max_chunk_length=None)
        with client.trajectory_writer(2) as writer:
            writer.append(1)
            writer.append(2)
            writer.create_item("q", 1.0, writer.history[-2:])
        assert drain(client)[1][0].tolist() == [1, 2]
        del writer
        with client.trajectory_writer(1) as writer, pytest.raises(ValueError, match="no longer kept"):
            writer.append(1)
            writer.append(2)
            writer.history[-2:]


def test_an_owner_that_is_collected_with_its_writer_can_still_close_it():
    closed = []

    class Owner:
        def __init__(self, writer):
            self.writer = writer
            self.cycle = self

        def __del__(self):
            self.writer.close()
            closed.append(True)

    with serving(reverb) as client:
        Owner(client.writer(1))
        gc.collect()
    assert closed
