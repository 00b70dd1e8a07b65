"""Tables of numbers, and datasets over them."""

import time

import tensorflow as tf

import replay_reverb as reverb

SCALAR = tf.TensorSpec([], tf.int64)


def fill(client, name, priorities, start=0):
    """Inserts an item for each priority: `start`, and the numbers after it."""
    with client.trajectory_writer(1) as writer:
        for value, priority in enumerate(priorities, start):
            writer.append(value)
            writer.create_item(name, priority, writer.history[-1])


def dataset(client, name, **options):
    return reverb.TrajectoryDataset.from_table_signature(client.server_address, name, 512, **options)


def queue(size=100, name="q"):
    return reverb.Table.queue(name, size, signature=SCALAR)


def keep(sample):
    return sample


def settle():
    """Gives a thread that reads ahead the time to do so. There is no event to wait for, since none should."""
    time.sleep(0.1)


def wait_until(is_true):
    deadline = time.monotonic() + 60
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.01)
