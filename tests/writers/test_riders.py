"""A served draw travels in one message with the same client's pending steps."""

import contextlib
import math

import numpy as np
import pytest

import replay_core as rc
from replay_core.server.service import Connection
from replay_core.storage.batches import reading
from tests.core.support import LONG
from tests.ops.tools import proxy_of


@pytest.fixture
def requests(monkeypatch):
    """The calls that servers in this process answer."""
    seen = []
    answer = Connection._answer
    monkeypatch.setattr(Connection, "_answer", lambda self, *given: (seen.append(given[0]), answer(self, *given))[1])
    return seen


@contextlib.contextmanager
def served(*tables):
    with rc.Server(tables) as server, rc.connect(server.address) as client:
        yield client


def stepper(client, tables, kind=None):
    """A function that writes the next step, whose `obs` counts from 0. The first has been written and flushed."""
    items = dict.fromkeys(tables, kind or rc.Transitions())
    writer = client.env_writer(items, autoreset="disabled", flush_interval=math.inf)
    writer.reset(0)
    times = iter(range(10**6))

    def step():
        time = next(times)
        writer.step(0, time + 1, 0.0, False, False)
        return time

    step()
    writer.flush()
    return step


@pytest.mark.filterwarnings("ignore:update_priorities changes no draw")
@pytest.mark.parametrize("kind", [rc.Transitions(), rc.Steps()], ids=["transitions", "steps"])
def test_a_step_its_batch_and_the_last_update_are_one_request(requests, kind):
    with served(rc.Table("t", 1000, sampler=rc.Lifo())) as client:
        step = stepper(client, ["t"], kind)
        counts = []
        with client.loader("t", 1) as loader:
            for _ in range(20):
                time = step()
                requests.clear()
                info, data = next(loader)
                counts.append(len(requests))
                assert data["obs"].tolist() == [time]
                loader.update_priorities(info.key, [time + 1])
        assert np.median(counts) == 1  # the first batch looks at the table, and the writer's thread may make room
        assert client.get("t", client.keys("t")).info.priority.tolist() == list(range(1, 22))


def test_a_sample_sees_the_last_step_of_every_table_and_writer(requests):
    with served(*(rc.Table(name, 100, sampler=rc.Lifo()) for name in "abc")) as client:
        steps = [stepper(client, ["a"]), stepper(client, ["b", "c"])]
        counts = []
        for name in "abc" * 5:
            times = [step() for step in steps]
            requests.clear()
            assert client.sample(name, 1).data["obs"].tolist() == times[:1]
            counts.append(len(requests))
        assert np.median(counts) == 3


def test_steps_that_a_limiter_holds_do_not_hold_the_draw():
    with served(rc.Table.queue("q", 2)) as client:
        step = stepper(client, ["q"])
        seen = []
        for _ in range(10):
            step()
            step()
            seen += client.sample("q", 1, timeout=LONG).data["obs"].tolist()
        seen += [client.sample("q", 1, timeout=LONG).data["obs"][0] for _ in range(11)]
        assert seen == list(range(21))


def test_a_draw_that_is_refused_or_must_wait_leaves_the_step_stored_once():
    with served(rc.Table("t", 100, limiter=rc.MinSize(50))) as client:
        step = stepper(client, ["t"])
        for table, error in [("other", rc.NotFoundError), ("t", rc.WaitTimeoutError)] * 2:
            step()
            with pytest.raises(error):
                client.sample(table, 1, timeout=0.2)
        assert client.get("t", client.keys("t")).data["obs"].tolist() == list(range(5))


def test_queue_items_go_back_if_a_riders_reply_cannot_be_read(monkeypatch):
    unpack = reading.read
    failures = [MemoryError()]

    def unpack_or_fail(*given):
        if failures:
            raise failures.pop()
        return unpack(*given)

    with served(rc.Table.queue("q", 100)) as client:
        step = stepper(client, ["q"])
        step()
        client.sample("q", 1)
        step()
        monkeypatch.setattr(reading, "read", unpack_or_fail)
        assert client.sample("q", 2, timeout=LONG).data["obs"].tolist() == [1, 2]
        assert not failures


def test_cut_connections_double_and_lose_nothing():
    with (
        rc.Server([rc.Table.queue("q", 100)]) as server,
        proxy_of(server, "tcp", cut_after=8000) as proxy,
        rc.connect(proxy.address, transport="tcp") as client,
    ):
        step = stepper(client, ["q"])
        loader = client.loader("q", 1, timeout=LONG)
        for _ in range(200):
            time = step()
            assert next(loader).data["obs"].tolist() == [time - 1]
        assert client.info("q").num_inserted == 201
        assert proxy.cuts > 5
