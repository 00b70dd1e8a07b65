"""Reverb, with its server in another process. Loops report its fastest pipeline, whose batches are stale."""

import contextlib
import functools
import multiprocessing
import tempfile
import time
from importlib.metadata import version

import numpy as np
import psutil
import reverb
import tensorflow as tf

from benchmarks import relay
from benchmarks import workloads as w

LOOP_ITEMS, BULK_ITEMS = 100_000, 20_000  # a million would take minutes to write
VECTOR = {name: tf.TensorSpec(shape, tf.float32) for name, shape in w.VECTOR.items()}
STACK = tf.TensorSpec((4, 84, 84), tf.uint8)
ATARI = {
    "obs": STACK,
    "next_obs": STACK,
    "action": tf.TensorSpec((), tf.int64),
    "reward": tf.TensorSpec((), tf.float32),
}


def new_table(signature, max_size):
    selectors = reverb.selectors.Prioritized(w.EXPONENT), reverb.selectors.Fifo()
    return reverb.Table("t", *selectors, max_size, reverb.rate_limiters.MinSize(1), signature=signature)


def new_server(signature, max_size, folder):
    return reverb.Server(
        [new_table(signature, max_size)], checkpointer=reverb.checkpointers.DefaultCheckpointer(folder)
    )


def serve(signature, max_size, pipe):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(EOFError):
        server = new_server(signature, max_size, folder)
        pipe.send(server.port)
        while pipe.recv():  # a request to time a restore, which is a new server on the same folder
            start = time.perf_counter()
            restored = new_server(signature, max_size, folder)
            pipe.send(time.perf_counter() - start)
            restored.stop()


class Service:
    def __init__(self, signature, max_size=w.ITEMS):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        process = context.Process(target=serve, args=(signature, max_size, theirs), daemon=True)
        process.start()
        self.stack = contextlib.ExitStack()
        self.address = self.stack.enter_context(relay.delayed(self.pipe.recv()))
        self.process = psutil.Process(process.pid)
        self.client = reverb.Client(self.address)

    def grown_by(self, write):
        before = self.process.memory_info().rss
        write()
        return self.process.memory_info().rss - before

    def load(self, rows, count):
        with self.client.trajectory_writer(1) as writer:
            for index in range(count):
                writer.append({name: column[index] for name, column in rows.items()})
                writer.create_item("t", 1.0, {name: column[-1] for name, column in writer.history.items()})
                if index % 1000 == 999:
                    writer.flush(500)

    def write_frames(self):
        with self.client.trajectory_writer(5) as writer:
            for index, frame in enumerate(w.frames()):
                writer.append({"frame": frame, "action": np.int64(0), "reward": np.float32(0)})
                if index >= 4:
                    past = writer.history
                    item = {"obs": past["frame"][-5:-1], "next_obs": past["frame"][-4:]}
                    writer.create_item("t", 1.0, {**item, "action": past["action"][-2], "reward": past["reward"][-2]})
                if index % 1000 == 999:
                    writer.flush(500)

    def loop(self, batch, seconds):
        def batches(_=None):
            rows = reverb.TrajectoryDataset.from_table_signature(self.address, "t", 2 * batch)
            return rows.batch(batch, drop_remainder=True)

        def step(iterator):
            keys = next(iterator).info.key
            self.client.mutate_priorities("t", dict(zip(keys.tolist(), priorities().tolist())))

        priorities, repeated = w.priorities(batch), tf.data.Dataset.from_tensors(0).repeat()
        pipelines = [batches(), repeated.interleave(batches, 12, num_parallel_calls=12, deterministic=False)]
        return max(w.rate(functools.partial(step, each.as_numpy_iterator()), seconds) for each in pipelines)


class Subject:
    version = version("dm-reverb")

    def __init__(self):
        self.rows, self.bytes = w.vector_rows(LOOP_ITEMS), {}

    @functools.cached_property
    def vector(self):
        service = Service(VECTOR)
        self.bytes["vector"] = service.grown_by(lambda: service.load(self.rows, LOOP_ITEMS)) / LOOP_ITEMS
        return service

    @functools.cached_property
    def atari(self):
        service = Service(ATARI)
        self.bytes["atari"] = service.grown_by(service.write_frames) / w.FRAMES
        return service

    @functools.cached_property
    def written(self):
        return Service(VECTOR)

    def bulk(self):
        service = self.written
        return w.load_rate(BULK_ITEMS, lambda: service.load(self.rows, BULK_ITEMS))

    def vector_loop(self):
        return self.vector.loop(w.BATCH, 2.0)

    def atari_32(self):
        return self.atari.loop(32, 2.0)

    def atari_512(self):
        return self.atari.loop(512, 2.0)

    @functools.cached_property
    def small(self):
        return Service(None, w.INSERTED_ITEMS)

    def insert_rate(self, item):
        """Each insert is confirmed, as ours is, through a writer that stays open."""
        service = self.small
        with service.client.trajectory_writer(1) as writer:

            def insert():
                writer.append(item)
                writer.create_item("t", 1.0, {name: column[-1] for name, column in writer.history.items()})
                writer.flush()

            return w.cpu_rate(service.process, insert)

    def small_inserts(self):
        return self.insert_rate({name: column[0] for name, column in self.rows.items()})

    def large_inserts(self):
        return self.insert_rate(w.large_item())

    def envs(self):
        writers = [self.written.client.trajectory_writer(2) for _ in range(w.ENVS)]
        names = ("obs", "action", "reward", "discount")

        def step():
            for env, writer in enumerate(writers):
                writer.append({name: self.rows[name][env] for name in names})
                if writer.episode_steps > 1:
                    past = writer.history
                    writer.create_item(
                        "t", 1.0, {"next_obs": past["obs"][-1], **{name: past[name][-2] for name in names}}
                    )

        figure = w.ENVS * w.rate(step, finish=lambda: [writer.flush() for writer in writers])
        for writer in writers:
            writer.close()
        return figure

    def vector_bytes(self):
        return self.vector and self.bytes["vector"]

    def atari_bytes(self):
        return self.atari and self.bytes["atari"]

    def save(self):
        return w.load_rate(LOOP_ITEMS, self.vector.client.checkpoint)

    def restore(self):
        self.vector.pipe.send(True)
        return LOOP_ITEMS / self.vector.pipe.recv()
