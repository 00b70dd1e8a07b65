"""A repeated draw of items is bound, and gives just what the general path would."""

import time

import numpy as np
import pytest

import replay_core as rc
from replay_core.engine.bound.calls import BoundCalls
from replay_core.engine.engine import Engine
from tests.steps.support import Counting

TABLES = {
    "uniform": {},
    "prioritized": {"sampler": rc.Prioritized()},
    "heap": {"sampler": rc.MaxHeap()},
    "queue": {"sampler": rc.Fifo(), "max_times_sampled": 1},
    "twice": {"sampler": rc.Prioritized(), "max_times_sampled": 2},
}


def play(options, normalize, through_loader):
    random = np.random.default_rng(0)
    batches = []
    with rc.local([rc.Table("t", 50, seed=1, **options)]) as client:
        loader = client.loader("t", (2, 3), normalize=normalize)
        for turn in range(30):
            if turn == 15:
                client.clear("t")
            data = {"x": random.random((8, 3)), "y": np.full(8, turn)}
            client.insert("t", data, priorities=random.random(8) + 0.1)
            batch = next(loader) if through_loader else client.sample("t", 6, normalize=normalize)
            batches.append([*batch.info, *batch.data.values()])
        return batches, client.info("t")


@pytest.mark.parametrize("through_loader", [False, True])
@pytest.mark.parametrize("normalize", ["batch", "table"])
@pytest.mark.parametrize("table", TABLES)
def test_it_gives_the_batches_of_the_general_path(table, normalize, through_loader, monkeypatch):
    general = []
    draw = Engine.draw
    monkeypatch.setattr(Engine, "draw", lambda *given: general.append(None) or draw(*given))
    bound = play(TABLES[table], normalize, through_loader)
    assert len(general) < 5
    monkeypatch.setattr(BoundCalls, "note", lambda *given: None)
    unbound = play(TABLES[table], normalize, through_loader)
    np.testing.assert_equal(bound[0], unbound[0])
    assert bound[1] == unbound[1]


def test_items_of_another_shape_end_it():
    with rc.local([rc.Table("t", 1, flexible=True)]) as client:
        for width in (2, 5, 2):
            client.insert("t", np.ones((1, width)))
            assert [client.sample("t", 3).data.shape for _ in range(4)] == [(3, width)] * 4


def test_a_queue_keeps_its_order_through_failures_and_leases_that_run_out():
    with rc.local([rc.Table.queue("q", 10)]) as client:
        client.insert("q", np.arange(6))
        assert [client.sample("q", 1).data[0] for _ in range(3)] == [0, 1, 2]
        with pytest.raises(ZeroDivisionError):
            client.sample("q", 1, convert=lambda batch: 1 / 0)
        assert client.sample("q", 1, lease=0.001).data[0] == 3
        time.sleep(0.002)
        assert [client.sample("q", 1).data[0] for _ in range(3)] == [3, 4, 5]
        with pytest.raises(rc.WaitTimeoutError):
            client.sample("q", 1, timeout=0)
        assert client.info("q").service_rows == 0


def play_others(case, normalize):
    random = np.random.default_rng(0)
    options = {"max_times_sampled": 2} if case == "steps used up" else {}
    tables = [rc.Table(name, 50, sampler=rc.Prioritized(), seed=1, **options) for name in "tu"]
    sampler = {"another sampler": rc.Prioritized(0.3), "by age": rc.Recent(half_life=9)}.get(case)
    with rc.local(tables) as client:
        if options:
            Counting(client, rc.Steps()).step(60).writer.close()
        for name in "" if options else "tu":
            client.insert(name, {"x": random.random((40, 3))})
        for name in "tu":
            client.update_priorities(name, client.keys(name), random.random(client.info(name).size) + 0.1)
        source = {"t": 2, "u": 1} if case == "mix" else "t"
        batches = [client.sample(source, (2, 3), sampler=sampler, normalize=normalize) for _ in range(8)]
        return [(tuple(info), data) for info, data in batches], client.info("t")


@pytest.mark.parametrize("normalize", ["batch", "table"])
@pytest.mark.parametrize("case", ["mix", "another sampler", "by age", "steps used up"])
def test_other_draws_are_bound_too(case, normalize, monkeypatch):
    general = []
    draw = Engine.draw
    monkeypatch.setattr(Engine, "draw", lambda *given: general.append(None) or draw(*given))
    bound = play_others(case, normalize)
    assert len(general) == 2
    monkeypatch.setattr(BoundCalls, "note", lambda *given: None)
    unbound = play_others(case, normalize)
    assert len(general) == 10
    np.testing.assert_equal(bound[0], unbound[0])
    assert bound[1] == unbound[1]


def test_a_refused_sampler_names_its_table_though_the_shape_is_bound():
    view = rc.Sequences(3, whole=True)
    with rc.local([rc.Table("t", 50, sampler=rc.MaxHeap())]) as client:
        Counting(client, rc.Steps()).step(20).writer.close()
        for _ in range(3):
            client.sample("t", 2, view=view, sampler=rc.Uniform())
        with pytest.raises(rc.InvalidInputError, match=r"table 't': MaxHeap\(\) serves only"):
            client.sample("t", 2, view=view)
