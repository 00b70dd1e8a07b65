"""What today's client does about the features that a released server lacks. `make compat` runs this."""

import numpy as np
import pytest

import replay_core as rc


def test_a_later_count_reads_as_zero(other):
    info = other.serve(rc.Table("t", 10)).info("t")
    assert (info.leased, info.num_expired) == (0, 0)


def test_leases_are_refused_by_name_and_nothing_is_taken(other):
    client = other.serve(rc.Table.queue("q", 10))
    keys = client.insert("q", np.arange(4))
    calls = [
        lambda: client.sample("q", 2, lease=60),
        lambda: next(client.loader("q", 2, lease=60)),
        lambda: client.ack("q", keys),
        lambda: client.nack("q", keys),
    ]
    for call in calls:
        with pytest.raises(rc.InvalidInputError, match="too old for lease="):
            call()
    assert client.sample("q", 4, timeout=0).data.tolist() == [0, 1, 2, 3]


def test_steps_views_and_update_are_refused_by_name(other):
    client = other.serve(rc.Table("t", 10))
    writer = client.env_writer({"t": rc.Steps()}, autoreset="disabled")
    writer.reset(0.0)
    writer.step(0, 1.0, 0.0, False, False)
    calls = [
        writer.close,
        lambda: client.sample("t", 1, view=rc.Sequences(2)),
        lambda: client.get("t", [], view=rc.Sequences(2)),
        lambda: client.update("t", [2**40], {"reward": [1.0]}),
    ]
    for call in calls:
        with pytest.raises(rc.InvalidInputError, match=r"too old for rc\.Steps"):
            call()
    assert client.info("t").size == 0


def test_rows_that_old_shards_gave_to_a_failed_batch_go_into_the_next(other, monkeypatch):
    client = other.connect([other.start(rc.Table.queue("q", 10)) for _ in range(2)])
    client.insert("q", np.arange(12))

    def fail_a_batch(rows):
        with monkeypatch.context() as patch, pytest.raises(rc.OutOfMemoryError):
            patch.setattr("replay_core.client.batches.stack", lambda *_: np.empty(2**60, np.uint8))
            client.sample("q", rows)

    fail_a_batch(7)
    assert client.can_sample("q", 12)
    assert sorted(value for _ in range(4) for value in client.sample("q", 3, timeout=0).data) == list(range(12))
    client.insert("q", np.arange(4))
    fail_a_batch(4)
    with pytest.warns(rc.ReplayWarning, match="4 items were taken"):
        client.close()


def test_variables_and_forced_tcp_are_refused_by_name(other):
    client = other.serve(rc.Table("t", 10))
    for call in (lambda: client.publish("weights", np.zeros(2)), lambda: client.latest("weights")):
        with pytest.raises(rc.InvalidInputError, match="too old for publish and latest"):
            call()
    with rc.connect(client.address, transport="tcp") as forced, pytest.raises(rc.InvalidInputError, match="too old"):
        forced.info()


def test_ragged_items_go_in_a_form_that_it_knows(other, tmp_path):
    signature = {"tokens": rc.Field((None,), "int32"), "words": rc.Field((None,), str)}
    client = other.serve(rc.Table("t", 10, signature=signature), rc.Table("plain", 10))
    rows = [[1, 2], [3], [4], []]
    client.insert_items("t", [{"tokens": row, "words": list(map(str, row))} for row in rows])
    rc.export(client, "t", tmp_path / "t.npz")
    rc.load(client, "plain", tmp_path / "t.npz")
    for table in ("t", "plain"):
        assert [row.tolist() for row in client.get(table, client.keys(table), packed=True).data["tokens"]] == rows
    with client.trajectory_writer(1) as writer:
        writer.append({"tokens": [5, 6, 7], "words": ["a"]})
        writer.create_item("t", {name: column[-1] for name, column in writer.history.items()})
    assert client.get("t", client.keys("t")[-1:], packed=True).data["tokens"].lengths.tolist() == [3]


def test_codecs_are_refused_by_name(other):
    client = other.serve(rc.Table("t", 10))
    with pytest.raises(rc.InvalidInputError, match=r"too old for rc\.Jpeg"):
        client.insert("t", {"x": np.ones((2, 8))}, compress={"x": rc.Zstd()})
    assert client.info("t").size == 0
