"""`Client.sample` draws many items in a request, where no program can be harmed by that."""

import math

import numpy as np
import pytest

import replay_core as rc
import replay_reverb as reverb
from tests.reverb.oracle.support import serving


@pytest.fixture(autouse=True)
def blocks_never_age(monkeypatch):
    monkeypatch.setattr("replay_reverb.client._BLOCK_SECONDS", math.inf)


def table(limiter=None, **options):
    selectors = reverb.selectors.Prioritized(1), reverb.selectors.Fifo()
    return reverb.Table("t", *selectors, 100, limiter or reverb.rate_limiters.MinSize(1), **options)


def write(client, lengths):
    """Item i has `lengths[i]` steps, which hold i, and the priority i + 1."""
    with client.writer(max(lengths)) as writer:
        for number, length in enumerate(lengths):
            for step in range(length):
                writer.append({"item": number, "text": b"x" * step, "vector": np.full(2, step, np.float32)})
            writer.create_item("t", length, number + 1.0)


@pytest.mark.parametrize("lengths", [[2, 2, 2], [1, 2, 3]])
def test_each_item_of_a_block_has_its_own_steps_and_info(requests, lengths):
    signature = {"item": rc.Field((), "int64"), "text": rc.Field((), bytes), "vector": rc.Field((2,), "float32")}
    with serving(reverb, table(signature=signature)) as client:
        write(client, lengths)
        items = list(client.sample("t", 300, unpack_as_table_signature=True))
        assert len(items) == 300
        for steps in items:
            number = int(steps[0].info.priority) - 1
            assert [(data["item"], data["text"], data["vector"][1]) for _, data in steps] == [
                (number, b"x" * step, step) for step in range(lengths[number])
            ]
            assert isinstance(steps[0].data["item"], np.ndarray)
        assert client.server_info()["t"].rate_limiter_info.sample_stats.completed == 300
    assert requests == ([1, 256, 43] if len(set(lengths)) == 1 else [1])


def test_a_changed_priority_counts_from_the_next_item_on():
    with serving(reverb, table()) as client:
        write(client, [1, 1])
        samples = client.sample("t", 100, emit_timesteps=False)
        next(samples)
        key = next(samples).info.key
        reverb.Client(client.server_address).mutate_priorities("t", {key: 0.0})
        rest = [sample.info.key for sample in samples]
        assert len(rest) == 98
        assert key not in rest


def test_an_old_block_is_drawn_anew(monkeypatch):
    monkeypatch.setattr("replay_reverb.client._BLOCK_SECONDS", -1.0)
    with serving(reverb, table()) as client:
        write(client, [1, 1])
        samples = client.sample("t", 100, emit_timesteps=False)
        next(samples)
        key = next(samples).info.key
        client._native.delete("t", [key])  # as another process would
        assert key not in [sample.info.key for sample in samples]


@pytest.mark.parametrize(
    "options", [{"max_times_sampled": 9}, {"limiter": reverb.rate_limiters.SampleToInsertRatio(9, 1, 100)}]
)
def test_draws_that_use_something_up_are_made_one_by_one(options):
    with serving(reverb, table(**options)) as client:
        write(client, [1, 1])
        samples = client.sample("t", 10)
        for _ in range(3):
            next(samples)
        assert client.server_info()["t"].rate_limiter_info.sample_stats.completed == 3
