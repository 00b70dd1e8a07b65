"""`TrajectoryWriter` and the older `Writer`."""

import collections
import random

import numpy as np

from tests.reverb.oracle.support import digest, drain, outcome, refusal, serving

_Pair = collections.namedtuple("Pair", "second first")


def _cells(column):
    return [None if cell is None else cell.numpy() for cell in column]


def history_indices(reverb):
    indices = [0, 2, 4, 6, -1, -3, -4, -6, [2, 4], [-1, -1, 3], [0], (1,), "x"]
    indices += [np.s_[:], np.s_[-3:], np.s_[-4:], np.s_[2:], np.s_[2:4], np.s_[:-1], np.s_[-3::2]]
    indices += [np.s_[-1:-3:-1], np.s_[-3:-1]]
    with serving(reverb) as client, client.trajectory_writer(3) as writer:
        results = {"before": refusal(lambda: writer.history)}
        writer.append(0)
        results["short"] = refusal(lambda: writer.history[-2:])
        for step in range(1, 5):
            writer.append(step)
        for index in indices:
            results[repr(index)] = outcome(lambda index=index: writer.history[index].numpy())
        return [results, len(writer.history), _cells(writer.history)]


def columns(reverb):
    with serving(reverb) as client, client.trajectory_writer(4) as writer:
        for step in range(4):
            writer.append({"a": np.full(2, step, np.int16), "b": np.full(2, -step, np.int16), "s": "x" * step})
        a, b, text = (writer.history[name][:] for name in "abs")
        joined = reverb.TrajectoryColumn([*a[-1:], *b[:2]])
        writer.create_item("q", 1.0, [joined, a[[3, 0]], a[1], text, text[-1]])
        writer.flush()
        facts = [[len(c), list(c.shape), str(c.dtype), c.is_squeezed] for c in (a, a[0], a[1:3], text)]
        mixed = reverb.TrajectoryColumn([*a, *text])
        return [
            facts,
            text.numpy(),
            drain(client),
            refusal(writer.create_item, "q", 1.0, mixed),
            refusal(reverb.TrajectoryColumn, list(a), squeeze=True),
            refusal(reverb.TrajectoryColumn, [None]),
        ]


def structure_grows(reverb):
    with serving(reverb) as client, client.trajectory_writer(5) as writer:
        writer.append({"m": 1, "pair": _Pair(2, 3.0), "list": [4]})
        writer.append({"a": 5, "m": None, "list": [None, 6]})
        writer.append({"z": {"deep": 7}, "m": 8})
        history = writer.history
        pair, items = history["pair"], history["list"]
        leaves = [history["a"], history["m"], pair.second, pair.first, *items, history["z"]["deep"]]
        return [sorted(history), type(pair).__name__, [_cells(leaf) for leaf in leaves]]


def partial_steps(reverb):
    with serving(reverb) as client, client.trajectory_writer(3) as writer:
        writer.append({"obs": 0}, partial_step=True)
        results = [writer.episode_steps, refusal(writer.append, {"obs": 9})]
        writer.append({"obs": None, "action": 10})
        writer.append({"obs": 1}, partial_step=True)
        history = writer.history
        results += [writer.episode_steps, refusal(lambda: history["action"][-1])]
        writer.create_item("q", 1.0, (history["obs"][-2:], history["action"][-2]))
        writer.flush()
        return [*results, drain(client)]


def episodes_and_expiry(reverb):
    with serving(reverb) as client, client.trajectory_writer(2) as writer:
        writer.append(0)
        first = writer.history[-1]
        writer.end_episode(clear_buffers=False)
        results = [writer.episode_steps, len(writer.history)]
        writer.append(1)
        writer.create_item("q", 1.0, writer.history[:])
        writer.flush()
        writer.append(2)
        last = writer.history[-1]
        results += [outcome(first.numpy), refusal(writer.create_item, "q", 1.0, first)]
        writer.end_episode()
        return [*results, outcome(last.numpy), len(writer.history), drain(client)]


def configure_shortens_a_column(reverb):
    with serving(reverb) as client, client.trajectory_writer(4) as writer:
        writer.configure(("late",), num_keep_alive_refs=1, max_chunk_length=1)
        for step in range(4):
            writer.append({"full": step, "late": step})
        history = writer.history
        return [
            history["full"][:].numpy(),
            history["late"][-1].numpy(),
            refusal(lambda: writer.create_item("q", 1.0, history["late"][-2:])),
            refusal(writer.configure, ("full",), num_keep_alive_refs=0, max_chunk_length=None),
            refusal(writer.configure, ("full",), num_keep_alive_refs=2, max_chunk_length=3),
        ]


def values_are_copied(reverb):
    with serving(reverb) as client, client.trajectory_writer(3) as writer:
        reused = np.zeros(2)
        for step in range(3):
            reused[:] = step
            writer.append(reused)
        writer.create_item("q", 1.0, writer.history[:])
        writer.flush()
        return drain(client)


def refused_steps_and_items(reverb):
    with serving(reverb) as client:
        writer = client.trajectory_writer(2)
        writer.append({"a": np.zeros(2, np.float32)})
        column = writer.history["a"][-1]
        results = [
            refusal(writer.append, {"a": np.zeros(2)}),
            refusal(writer.append, {"a": np.zeros(3, np.float32)}),
            refusal(writer.create_item, "q", 1.0, {"a": np.zeros(2)}),
            refusal(writer.create_item, "q", 1.0, []),
            refusal(writer.create_item, "q", float("nan"), column),
            refusal(writer.create_item, "absent", 1.0, column),
            refusal(writer.flush, -1),
        ]
        writer.close()
        return [*results, refusal(writer.append, {"a": np.zeros(2, np.float32)}), refusal(writer.flush)]


def blocked_items_go_in_later(reverb):
    with serving(reverb, reverb.Table.queue("q", 2)) as client, client.trajectory_writer(1) as writer:
        for step in range(8):
            writer.append(step)
            writer.create_item("q", 1.0, writer.history[-1])
        results = [outcome(writer.flush, timeout_ms=50), outcome(writer.end_episode, timeout_ms=50)]
        results.append(outcome(writer.flush, 8, timeout_ms=5000))
        return [*results, [sample.data for sample in client.sample("q", 8, emit_timesteps=False)]]


def timesteps_need_equal_lengths(reverb):
    with serving(reverb) as client, client.trajectory_writer(3) as writer:
        for step in range(3):
            writer.append([step, step / 2])
        a, b = writer.history
        writer.create_item("q", 1.0, [a[:], b[:]])
        writer.create_item("q", 1.0, [a[:], b[-2:]])
        writer.flush()
        return [[step.data for step in next(client.sample("q"))], refusal(next, client.sample("q"))]


def random_trajectories(reverb):
    results = []
    with serving(reverb) as client:
        for seed in range(8):
            rng = random.Random(seed)
            with client.trajectory_writer(4) as writer:
                free, outcomes = "abc", []
                for tick in range(60):
                    names = [name for name in free if tick == 0 or rng.random() < 0.8]
                    partial = rng.random() < 0.3
                    step = {name: np.full("abc".index(name), tick) for name in names}
                    writer.append(step, partial_step=partial)
                    free = [name for name in free if name not in names] if partial else "abc"
                    picks = {name: rng.choice([-1, -3, np.s_[-2:], np.s_[-4:-1], [-2, -1]]) for name in "bc"}
                    columns = outcome(lambda w=writer, picks=picks: [w.history[k][i] for k, i in picks.items()])
                    outcomes.append([writer.episode_steps, refusal(writer.create_item, "q", 1.0, columns)])
                    if not partial and rng.random() < 0.08:
                        writer.end_episode(clear_buffers=rng.random() < 0.7)
            results.append([digest(outcomes), digest(drain(client))])
    return results


def legacy_writer(reverb):
    with serving(reverb) as client:
        with client.writer(3, delta_encoded=True, chunk_length=2) as writer:
            writer.append({"b": 0, "a": np.zeros(2, np.float32)})
            results = [refusal(writer.create_item, "q", count, 1.0) for count in (0, 2, 1)]
            results.append(refusal(writer.append, [1]))
            writer.append_sequence({"b": np.arange(1, 4), "a": np.ones((3, 2), np.float32)})
            writer.create_item("q", 3, 1.0)
            results.append(refusal(writer.append_sequence, [1, 2]))
            results.append(refusal(writer.append_sequence, [np.zeros((2, 2), np.float32), np.arange(3)]))
        results += [refusal(writer.close), refusal(writer.__enter__), refusal(writer.append, [1, 2])]
        return [results, drain(client)]


def legacy_writer_changes_shape(reverb):
    with serving(reverb) as client:
        writer = client.writer(1)
        for size in (1, 3, 2):
            writer.append(np.arange(size))
            writer.create_item("q", 1, 1.0)
        writer.close()
        return drain(client)
