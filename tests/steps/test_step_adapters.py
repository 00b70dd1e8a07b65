"""Views, schedules and write-backs through torch, JAX and TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
import torch

import replay_core as rc
import replay_jax
import replay_tf
import replay_torch
from tests.steps.support import Counting

WINDOW = rc.Window({"action": range(3), "extras/state": [0, 1]})


@pytest.fixture
def client(serve_both):
    client = serve_both(rc.Table("t", 100))
    Counting(client, rc.Steps(horizon=4, mutable="extras/state")).step(4)
    return client


@pytest.mark.parametrize("adapter", [replay_torch.ReplayDataset, replay_jax.ReplayIterator])
def test_an_iterator_writes_back_what_its_view_gave(client, adapter):
    with adapter(client, "t", 5, view=WINDOW, prefetch=True) as source:
        batches = iter(source)
        for count in range(3):
            info, data = next(batches)
            assert data["action"].tolist() == [[0, 1, 2]] * 5 and data["mask"]["action"].all()
            assert data["extras"]["state"].tolist() == [[count, count]] * 5
            source.update(info.key, {"extras/state": data["extras"]["state"] + 1})


def test_a_data_loader_and_a_tf_dataset_follow_a_schedule(client):
    def schedule(step):
        return rc.Transitions(n_step=step + 1, gamma=1)

    dataset = replay_torch.ReplayDataset(client, "t", 2, view=schedule, num_batches=3)
    of_torch = [batch.data["reward"].tolist() for batch in torch.utils.data.DataLoader(dataset, batch_size=None)]
    tf_dataset = replay_tf.replay_dataset(client, "t", 2, view=schedule, num_batches=3)
    assert of_torch == [batch.data["reward"].numpy().tolist() for batch in tf_dataset] == [[1, 1], [2, 2], [3, 3]]


def test_a_graph_samples_a_view_and_writes_back(client):
    @tf.function
    def train():
        info, data = replay_tf.sample(client, "t", 5, view=WINDOW)
        assert data["action"].shape == (5, 3)
        values = {"extras/state": data["extras"]["state"] + 1}
        return replay_tf.update(client, "t", info.key, values, view=WINDOW, mask=data["mask"])

    assert [int(train()) for _ in range(2)] == [5, 5]
    np.testing.assert_equal(client.sample("t", 1, view=rc.Sequences(3)).data["extras"]["state"], [[2, 2, 0]])


def test_tensorflow_needs_a_step_to_know_a_views_shapes():
    with rc.local([rc.Table("t", 9)]) as client, pytest.raises(rc.SignatureError, match="no signature yet"):
        replay_tf.replay_dataset(client, "t", 2, view=WINDOW)
