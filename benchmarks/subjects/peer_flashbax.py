"""flashbax on the CPU: jitted, with its state donated, and with sample and update fused into one call."""

import functools
from importlib.metadata import version

import flashbax
import jax

from benchmarks import workloads as w


class Subject:
    version = version("flashbax")

    def __init__(self):
        rows = w.vector_rows(w.ITEMS)
        self.rows = {name: column for name, column in rows.items() if name != "next_obs"}  # it pairs steps itself
        self.buffer = flashbax.make_prioritised_flat_buffer(
            w.ITEMS, 1, w.BATCH, add_sequences=True, add_batch_size=w.ENVS, priority_exponent=w.EXPONENT
        )
        self.add = jax.jit(self.buffer.add, donate_argnums=0)
        steps = w.ITEMS // w.ENVS
        self.block = {name: column.reshape(w.ENVS, steps, *column.shape[1:]) for name, column in self.rows.items()}
        self.state, self.key = self.add(self.new(), self.block), jax.random.key(0)

    def new(self):
        return jax.block_until_ready(self.buffer.init({name: column[0] for name, column in self.rows.items()}))

    def bulk(self):
        state = self.new()
        return w.load_rate(w.ITEMS, lambda: jax.block_until_ready(self.add(state, self.block)))

    @functools.cached_property
    def loops(self):
        """Which is quicker depends on whether XLA can update the state in place."""

        def sample(state, key):
            key, draw = jax.random.split(key)
            return self.buffer.sample(state, draw), key

        def apart(sample, update):
            def loop(state, key, priorities):
                batch, key = sample(state, key)
                return update(state, batch.indices, priorities), key, batch

            return loop

        update = self.buffer.set_priorities
        return jax.jit(apart(sample, update), donate_argnums=0), apart(
            jax.jit(sample), jax.jit(update, donate_argnums=0)
        )

    def vector_loop(self):
        priorities = w.priorities(w.BATCH)

        def run(loop):
            self.state, self.key, _ = jax.block_until_ready(loop(self.state, self.key, priorities()))

        return max(w.rate(functools.partial(run, loop), 0.5) for loop in self.loops)

    def window_rate(self, with_write):
        """Its windows ignore where episodes end."""
        buffer = flashbax.make_trajectory_buffer(1, w.WINDOWS, w.WINDOW_STEPS, 1, w.WINDOW_STEPS, w.ITEMS)
        steps = {name: self.rows[name][None] for name in ("obs", "action", "reward")}
        step = {name: column[:, :1] for name, column in steps.items()}
        state = buffer.add(buffer.init({name: column[0, 0] for name, column in steps.items()}), steps)
        key = jax.random.key(0)
        add = jax.jit(buffer.add, donate_argnums=0)
        sample = jax.jit(lambda state, key: (buffer.sample(state, key), jax.random.split(key)[0]))

        def turn():
            nonlocal state, key
            if with_write:
                state = add(state, step)
            batch, key = sample(state, key)
            jax.block_until_ready(batch)

        turn()
        return w.rate(turn)

    def windows(self):
        return self.window_rate(with_write=False)

    def written_windows(self):
        return self.window_rate(with_write=True)

    def envs(self):
        step = {name: column[: w.ENVS, None] for name, column in self.rows.items()}

        def add():
            self.state = self.add(self.state, step)

        return w.ENVS * w.rate(add, finish=lambda: jax.block_until_ready(self.state))
