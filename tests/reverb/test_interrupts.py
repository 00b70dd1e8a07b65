"""Ctrl-C before each line of the adapters' own code, in turn."""

import functools
import itertools
import math

import numpy as np
import pytest

import replay_core as rc
import replay_reverb as reverb
from replay_core import interrupts
from replay_reverb._datasets import ops
from replay_reverb._datasets.reader import TableReader, TableSource
from replay_reverb._specs import LeafSpec
from replay_tf._spec import BatchSpec
from tests.interrupts.tracing import Interrupt
from tests.reverb.oracle.support import drain, serving
from tests.reverb.support import fill, queue


def interrupted(line, call):
    """Makes the call, with Ctrl-C before that line, counted from 0. Returns whether it got that far."""
    interrupt = Interrupt(line, files=("replay_reverb", "replay_tf"))
    interrupt.call(call)
    return interrupt.where is not None


def at_every_line(call, after):
    for line in itertools.count():
        if not interrupted(line, call):
            break
        after()
    assert line > 5


@pytest.mark.parametrize("timesteps", [False, True])
def test_a_dataset_hands_over_each_item_of_a_queue_once(timesteps):
    with serving(reverb, reverb.Table.queue("q", 5000)) as client:
        with client.trajectory_writer(1) as writer:
            for number in range(5000):
                writer.append(number)
                writer.create_item("q", 1.0, writer.history[-1:])
        spec = LeafSpec(() if timesteps else (1,), np.dtype(np.int64))
        source = TableSource(client.server_address, "q", None, (spec,), timesteps, math.inf, math.inf, batched=True)
        reader = TableReader(client._native, source, 2, {})
        seen = []

        def read():
            seen.extend(ops.poll_once(reader, [])[-1].ravel().tolist())

        at_every_line(read, after=read)
        assert seen + np.ravel(drain(client)).tolist() == list(range(5000))
        assert not interrupts._watch.calls


def test_a_native_dataset_hands_over_each_item_of_a_queue_once():
    with rc.local([rc.Table.queue("q", 1000)]) as client:
        client.insert("q", np.arange(1000))
        loader = client.loader("q", 2)
        spec = BatchSpec(loader, "q", None, {})
        seen = []

        def read():
            seen.extend(spec.read(loader)[-1].tolist())

        at_every_line(read, after=read)
        assert seen == list(range(1000 - client.info("q").size))


def test_a_step_is_appended_whole_or_not_at_all():
    with serving(reverb) as client, client.trajectory_writer(1) as writer:
        writer.append({"obs": -1, "action": -1})
        writer.end_episode()
        for step in itertools.count():
            writer.append({"obs": step}, partial_step=True)
            close_step = functools.partial(writer.append, {"action": step})
            was_interrupted = interrupted(step, close_step)
            if writer.episode_steps == step:
                close_step()
            writer.create_item("q", 1.0, [writer.history["obs"][-1], writer.history["action"][-1]])
            if not was_interrupted:
                break
        writer.flush()
        assert np.array(drain(client)).tolist() == [[each, each] for each in range(step + 1)]


def test_a_client_hands_over_each_item_of_a_queue_once():
    with serving(reverb) as client:
        fill(client, "q", [1] * 500)
        seen = []

        def read():
            seen.append(int(next(client.sample("q", emit_timesteps=False)).data[0]))

        at_every_line(read, after=read)
        assert seen + np.ravel(drain(client)).tolist() == list(range(500))


def test_the_older_writer_knows_every_step_that_it_kept():
    with serving(reverb) as client:
        for line in itertools.count():
            with client.writer(2) as writer:
                writer.append(0)
                was_interrupted = interrupted(line, functools.partial(writer.append, 1))
                steps = writer._writer.episode_steps
                writer.create_item("q", steps, 1.0)
            assert np.ravel(drain(client)).tolist() == list(range(steps))
            if not was_interrupted:
                break


@pytest.mark.parametrize("partial", [False, True])
def test_a_structured_writer_keeps_count_and_makes_no_item_twice(partial):
    pattern = reverb.structured.create_reference_step([0, 0])[0][-1]
    config = reverb.structured.create_config(pattern, "q", [reverb.structured.Condition.step_index() % 2 == 1])
    with serving(reverb) as client:
        writer = client.structured_writer([config])
        history = writer._writer.column(0)
        for line in itertools.count():
            writer.append([0, None])
            was_interrupted = interrupted(line, functools.partial(writer.append, [1, None], partial_step=partial))
            was_kept = len(history) == 2
            assert writer.step_is_open == (partial and was_kept)
            if writer.step_is_open:
                writer.append([None, None])
            for step in range(len(history), 4):
                writer.append([step, None])
            writer.end_episode()
            items = np.ravel(drain(client)).tolist()
            assert items == [1, 3] or (items == [3] and was_interrupted and was_kept)
            if not was_interrupted:
                break


def test_a_client_goes_on_inserting():
    with serving(reverb) as client:
        at_every_line(lambda: client.insert([1, 1], {"q": 1.0}), after=lambda: client.insert([2, 2], {"q": 1.0}))
        assert {tuple(np.ravel(item)) for item in drain(client)} == {(1, 1), (2, 2)}


def test_a_stop_can_be_made_again():
    for line in itertools.count():
        served = queue()
        server = reverb.Server([served])
        fill(server.localhost_client(), "q", [1])
        was_interrupted = interrupted(line, server.stop)
        server.stop()
        server.wait()
        assert served.info.current_size == 1
        if not was_interrupted:
            break
