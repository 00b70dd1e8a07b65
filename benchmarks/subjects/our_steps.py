"""replay-core with tables of `Steps`."""

import functools

import numpy as np

import replay_core as rc
from benchmarks import services
from benchmarks import workloads as w
from benchmarks.subjects import ours


class Subject:
    version = rc.__version__

    def __init__(self, way):
        self.ours = ours.Subject(way)
        self.ours.kind = rc.Steps()
        self.step_loop = self.ours.step_loop
        self.uniform_loop = self.ours.uniform_loop
        self.envs = self.ours.envs
        self.is_embedded = way == "embedded"

    def local(self, max_size):
        return self.ours.stack.enter_context(rc.local([rc.Table("t", max_size)]))

    @functools.cached_property
    def large(self):
        client = self.local(10 * w.ITEMS)
        return client, services.write_steps(client, rc.Steps(), self.ours.rows, repeats=10)

    @functools.cached_property
    def goals(self):
        client = self.local(w.GOAL_STEPS)
        lead = (w.GOAL_EPISODE_STEPS, 1)
        no = np.zeros(lead, bool)
        with client.env_writer({"t": rc.Steps(horizon="episode")}, num_envs=1, autoreset="disabled") as writer:
            first, obs = w.goal_obs(1), w.goal_obs(*lead)
            for _ in range(w.GOAL_STEPS // w.GOAL_EPISODE_STEPS):
                writer.reset(first)
                writer.steps(np.zeros((*lead, 4), np.float32), obs, np.zeros(lead), no, no)
        return client

    @staticmethod
    def window_loader(client):
        return client.loader("t", w.WINDOWS, view=rc.Sequences(w.WINDOW_STEPS))

    def windows(self):
        return w.rate(self.window_loader(self.ours.uniform[0]).__next__) if self.is_embedded else None

    def written_windows(self):
        if not self.is_embedded:
            return None
        client, step = self.ours.uniform
        loader = self.window_loader(client)
        return w.rate(lambda: (step(), next(loader)))

    def windows_of_10m(self):
        return w.rate(self.window_loader(self.large[0]).__next__) if self.is_embedded else None

    def hindsight(self):
        if not self.is_embedded:
            return None
        return w.rate(self.goals.loader("t", w.BATCH, view=rc.Hindsight(reward=w.goal_reward)).__next__)

    def step_bytes(self):
        """In a prioritized table, after its longest windows have been drawn."""

        def write(client):
            services.write_steps(client, rc.Steps(), self.ours.rows)
            client.sample("t", w.WINDOWS, view=rc.Sequences(256))

        grown = self.ours.grown_by(write)
        return grown and grown / w.ITEMS
