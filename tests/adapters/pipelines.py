"""Every way of reading through an adapter, behind one interface: an iterator of `Batch`es of NumPy arrays."""

import contextlib
import functools

import jax
import numpy as np
import tensorflow as tf
from torch.utils.data import DataLoader

import replay_core as rc
import replay_jax
import replay_tf
import replay_torch


def to_numpy(batch):
    info, data = batch
    return rc.Batch(type(info)(*map(np.asarray, info)), {name: np.asarray(value) for name, value in data.items()})


def one_early(batches):
    """As Lightning and Accelerate do, to learn which batch is the last."""
    held = None
    for batch in batches:
        batch = batch.to("cpu").pin_memory()
        if held is not None:
            yield held
        held = batch
    yield held


@contextlib.contextmanager
def through_torch(client, table, batch_size=None, *, loader=None, wrap=iter, own=None, **options):
    with replay_torch.ReplayDataset(client, table, batch_size, **(own or {}), **options) as dataset:
        batches = dataset if loader is None else DataLoader(dataset, batch_size=None, **loader)
        yield map(to_numpy, wrap(batches)), dataset.update_priorities


def in_function(dataset):
    step, iterator = tf.function(lambda each: each.get_next()), iter(dataset)
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            yield step(iterator)


@contextlib.contextmanager
def through_tf(client, table, batch_size=None, *, wrap=iter, **options):
    dataset = replay_tf.replay_dataset(client, table, batch_size, **options)
    yield map(to_numpy, wrap(dataset)), functools.partial(replay_tf.update_priorities, client, table)


@contextlib.contextmanager
def through_tf_ops(client, table, batch_size=None, *, wrap=lambda function: function, prefetch=None, **options):
    draw = wrap(lambda: replay_tf.sample(client, table, batch_size, **options))
    update = wrap(lambda keys, priorities: replay_tf.update_priorities(client, table, keys, priorities))
    yield (to_numpy(draw()) for _ in iter(int, 1)), update


@contextlib.contextmanager
def through_jax(client, table, batch_size=None, *, own=None, **options):
    with replay_jax.ReplayIterator(client, table, batch_size, **(own or {}), **options) as batches:
        yield map(to_numpy, batches), batches.update_priorities


def _mode(through, **settings):
    return functools.partial(through, **settings)


MAIN = {
    "torch": _mode(through_torch, loader={}),
    "torch-fork": _mode(through_torch, loader={"num_workers": 2, "multiprocessing_context": "fork"}),
    "tf": through_tf,
    "jax": through_jax,
}
DATASETS = {
    **MAIN,
    "torch-bare": through_torch,
    "torch-pinned": _mode(through_torch, loader={"num_workers": 1, "pin_memory": True, "prefetch_factor": 8}),
    "torch-one-early": _mode(through_torch, loader={}, wrap=one_early),
    "torch-transform": _mode(
        through_torch, loader={"num_workers": 1}, own={"device": "cpu", "transform": lambda batch: tuple(batch)}
    ),
    "tf-function": _mode(through_tf, wrap=in_function),
    "tf-numpy": _mode(through_tf, wrap=lambda dataset: dataset.as_numpy_iterator()),
    "tf-map": _mode(
        through_tf,
        wrap=lambda dataset: iter(dataset.map(lambda batch: batch._replace(data={"x": tf.abs(batch.data["x"])}))),
    ),
    "jax-device": _mode(through_jax, own={"sharding": jax.devices()[0]}),
    "jax-lag": _mode(through_jax, own={"max_lag": 2}),
}
# Autograph would wrap an error that is raised while tracing in a class of its own.
OPS = {"tf-op": through_tf_ops, "tf-op-function": _mode(through_tf_ops, wrap=_mode(tf.function, autograph=False))}
SPAWN = {"torch-spawn": _mode(through_torch, loader={"num_workers": 2, "multiprocessing_context": "spawn"})}
ALL = {**DATASETS, **OPS, **SPAWN}
