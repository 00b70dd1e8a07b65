"""replay-core, reached in one of `services.WAYS`."""

import contextlib
import functools
import tempfile

import numpy as np

import replay_core as rc
from benchmarks import services
from benchmarks import workloads as w

SAVED_ITEMS = 100_000  # as many as Reverb saves


class Subject:
    version = rc.__version__
    kind = rc.Transitions()

    def __init__(self, way):
        self.way, self.rows, self.stack = way, w.vector_rows(w.ITEMS), contextlib.ExitStack()

    def start(self):
        return self.stack.enter_context(services.service(self.way))[0]

    @functools.cached_property
    def vector(self):
        client = self.start()
        rc.load(client, "t", self.rows)
        return client

    @functools.cached_property
    def atari(self):
        client = self.start()
        services.write_frames(client, w.frames())
        return client

    @functools.cached_property
    def written(self):
        return self.start()

    @functools.cached_property
    def stepped(self):
        client = self.start()
        return client, services.write_steps(client, self.kind, self.rows)

    @functools.cached_property
    def uniform(self):
        client = self.stack.enter_context(rc.local([rc.Table("t", w.ITEMS)]))
        return client, services.write_steps(client, self.kind, self.rows)

    def step_loop(self):
        return services.step_loop_rate(*self.stepped)

    def uniform_loop(self):
        return services.step_loop_rate(*self.uniform) if self.way == "embedded" else None

    def bulk(self):
        with services.service(self.way) as (client, _):
            return w.load_rate(w.ITEMS, lambda: rc.load(client, "t", self.rows))

    def vector_loop(self):
        return services.loop_rate(self.vector, w.BATCH)

    def atari_32(self):
        return services.loop_rate(self.atari, 32)

    def atari_512(self):
        return services.loop_rate(self.atari, 512)

    @functools.cached_property
    def sharded(self):
        client, _ = self.stack.enter_context(services.shards(self.way, 8))
        rc.load(client, "t", self.rows)
        return client

    def shards_8(self):
        return None if self.way == "embedded" else services.loop_rate(self.sharded, w.BATCH)

    def insert_rate(self, rows):
        if self.way == "embedded":
            return None
        with services.service(self.way, w.INSERTED_ITEMS) as (client, process):
            return w.cpu_rate(process, lambda: client.insert("t", rows))

    def small_inserts(self):
        return self.insert_rate(w.vector_rows(1))

    def large_inserts(self):
        return self.insert_rate({name: value[None] for name, value in w.large_item().items()})

    def envs(self):
        obs, action, reward = (self.rows[name][: w.ENVS] for name in ("obs", "action", "reward"))
        running = np.zeros(w.ENVS, bool)
        with self.written.env_writer({"t": self.kind}, num_envs=w.ENVS, autoreset="next_step") as writer:
            writer.reset(obs)
            return w.ENVS * w.rate(lambda: writer.step(action, obs, reward, running, running), finish=writer.flush)

    def save(self):
        if self.way != "embedded":
            return None
        self.folder = self.stack.enter_context(tempfile.TemporaryDirectory())
        with rc.local([services.table()], checkpoint_dir=self.folder) as client:
            rc.load(client, "t", {name: column[:SAVED_ITEMS] for name, column in self.rows.items()})
            return w.load_rate(SAVED_ITEMS, client.checkpoint)

    def restore(self):
        if self.save() is None:
            return None
        return w.load_rate(SAVED_ITEMS, lambda: rc.local([services.table()], checkpoint_dir=self.folder).close())

    def grown_by(self, write):
        """A new server's resident memory after `write`, less what it took when empty."""
        if self.way == "embedded":
            return None
        with services.service(self.way) as (client, process):
            before = process.memory_info().rss
            write(client)
            return process.memory_info().rss - before

    def vector_bytes(self):
        grown = self.grown_by(lambda client: rc.load(client, "t", self.rows))
        return grown and grown / w.ITEMS

    def atari_bytes(self):
        grown = self.grown_by(lambda client: services.write_frames(client, w.frames()))
        return grown and grown / w.FRAMES
