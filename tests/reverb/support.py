"""Tables of numbers, and datasets over them."""

import re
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


def graph_of(pipeline):
    serialized = pipeline._as_serialized_graph(external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE)
    return tf.compat.v1.GraphDef.FromString(serialized.numpy())


def threaded_ops(pipeline):
    """The ops that would read ahead on a thread. Unlike a count of early draws, this takes no waiting."""
    graph = graph_of(pipeline)
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    ops = {node.op for node in nodes if re.search("Prefetch|Parallel|MapAndBatch", node.op)}
    if pipeline.options().experimental_optimization.inject_prefetch is not False:
        ops.add("the prefetch that tf.data adds")
    return ops


def wait_until(is_true):
    deadline = time.monotonic() + 60
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.01)
