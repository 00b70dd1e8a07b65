"""Limiters, queues and what a blocked call says."""

import logging
import sys
import time

import numpy as np
import pytest

import replay_core as rc
from replay_core import waiting
from replay_core.protocol.calls import Blocked, SampleRequest
from replay_core.storage.batches.delivery import pack
from tests.core.support import LONG, contents, eventually, in_thread, numbers


def ratio_table(*settings, **options):
    return rc.Table("t", 100_000, limiter=rc.SampleToInsertRatio(*settings), **options)


def test_min_size_holds_samples_until_the_table_is_large_enough(serve):
    client = serve(rc.Table("t", 100, limiter=rc.MinSize(10)))
    keys = client.insert("t", numbers(9))
    assert not client.can_sample("t", 1) and client.can_insert("t", 10**6)
    with pytest.raises(TimeoutError, match=r"sample\(4\) from 't' timed out .* holds 9 items and MinSize needs 10"):
        client.sample("t", 4, timeout=0)
    blocked = in_thread(client.sample, "t", 32)
    assert "sample(32) has waited" in eventually(lambda: client.info("t").waiting)[0]
    serve.another(client).insert("t", numbers(1))
    assert len(blocked.result(LONG).info.key) == 32
    assert (client.info("t").waiting, client.info("t").num_sampled) == ((), 32)
    client.delete("t", keys[:1])
    assert not client.can_sample("t", 1)


@pytest.mark.parametrize("timeout", [0.2, np.float32(0.2), np.float16(0.2)], ids=lambda value: type(value).__name__)
def test_a_timeout_is_waited_out(serve, timeout):
    client, started = serve(rc.Table("t", 1)), time.monotonic()
    with pytest.raises(rc.WaitTimeoutError):
        client.sample("t", 1, timeout=timeout)
    assert time.monotonic() - started > 0.19


def test_a_long_wait_says_what_it_waits_for(serve, caplog, monkeypatch):
    monkeypatch.setattr(waiting, "_FIRST_NOTICE", 0.1)
    client = serve(rc.Table("t", 2000, limiter=rc.MinSize(1000)))
    client.insert("t", numbers(120))
    with caplog.at_level(logging.WARNING, "replay_core"):
        blocked = in_thread(client.sample, "t", 256)
        eventually(lambda: "the table holds 120 items and MinSize needs 1000" in caplog.text)
    assert "sample(256) from 't' has waited" in caplog.text
    client.close()
    with pytest.raises(rc.ClosedError):
        blocked.result(LONG)


def test_a_blocked_insert_names_its_limiter_and_the_counts(serve):
    client = serve(ratio_table(2, 10, 10))
    for _ in range(15):
        client.insert("t", numbers(1), timeout=0)
    assert not client.can_insert("t", 1)
    with pytest.raises(rc.WaitTimeoutError) as caught:
        client.insert("t", numbers(3), timeout=0.05)
    for part in ("insert(3) into 't'", "SampleToInsertRatio waits for more samples", "15 inserts", "0 samples"):
        assert part in str(caught.value)
    assert (caught.value.inserted, client.info("t").size) == (0, 15)


@pytest.mark.parametrize(
    "table, rows",
    [
        (rc.Table.queue("t", 10), 11),
        (rc.Table("t", 10, max_times_sampled=2), 21),
        (rc.Table("t", 100, limiter=rc.RateLimiter(1, 1, 0, 20, exact=True)), 21),
        (rc.Table("t", 100, max_bytes=80, limiter=rc.MinSize(11)), 1),
        (rc.Table("t", 100, max_bytes=80, max_times_sampled=1), 11),
        (rc.Table.queue("t", 100, max_bytes=80), 11),
    ],
)
def test_a_batch_that_can_never_be_served_fails_at_once(serve, table, rows):
    client = serve(table)
    client.insert("t", numbers(10))
    for call in (client.sample, lambda *arguments, **options: next(client.loader(*arguments, **options))):
        with pytest.raises(rc.InvalidInputError, match=f"table 't': a batch of {rows} can never be served"):
            call("t", rows, timeout=LONG)
    assert not client.can_sample("t", rows) and client.info("t").num_sampled == 0


def test_a_full_queue_of_half_used_items_refuses_a_batch_that_it_cannot_fill(serve):
    client = serve(rc.Table("t", 4, limiter=rc.Queue(4), max_times_sampled=2))
    client.insert("t", numbers(4))
    client.sample("t", 1)
    with pytest.raises(rc.InvalidInputError, match=r"4 items fill Queue.* 7 rows"):
        client.sample("t", 8, timeout=LONG)


@pytest.mark.parametrize("kind", ["numbers", "text"])
def test_a_batch_above_the_limit_of_bytes_is_refused(serve, kind):
    client = serve(rc.Table("t", 1))
    client.insert("t", ["a" * 2**20] if kind == "text" else np.zeros((1, 2**20), np.uint8))
    with pytest.raises(rc.InvalidInputError, match="more than the limit"):
        client.sample("t", 2**14 + 1)


@pytest.mark.parametrize("insert, batch, ratio, slack", [(1024, 256, 8, 800), (1, 256, 8, 8), (64, 3, 0.25, 1)])
def test_one_side_can_always_go_on_and_the_ratio_holds(serve, insert, batch, ratio, slack):
    client, inserted, sampled = serve(ratio_table(ratio, 100, slack)), 0, 0
    for _ in range(400):
        if client.can_insert("t", insert):
            inserted += len(client.insert("t", numbers(insert), timeout=0))
        else:
            sampled += len(client.sample("t", batch, timeout=0).info.key)
        if inserted >= 100:
            assert -slack - batch <= (inserted - 100) * ratio - sampled <= slack + insert * ratio
    assert sampled > 0


def test_threads_with_large_calls_hold_the_ratio_without_deadlock(serve):
    client = serve(ratio_table(8, 1024, 800))
    other = serve.another(client)
    writer = in_thread(lambda: [other.insert("t", numbers(1024)) for _ in range(11)])
    for _ in range(320):
        client.sample("t", 256, timeout=LONG)
    writer.result(LONG)
    while client.can_sample("t", 256):
        client.sample("t", 256)
    assert client.info("t").num_sampled == 8 * 10 * 1024 + 1024  # the buffer, rounded up to whole batches


def test_an_admitted_insert_goes_in_whole_however_many_messages_it_takes(serve):
    client = serve(ratio_table(1, 1, 1))
    assert len(client.insert("t", numbers(70_000), timeout=0)) == client.info("t").size == 70_000


def test_a_sampler_that_lacks_unused_items_lets_inserts_through(serve):
    client = serve(ratio_table(1, 1, 2, max_times_sampled=1))
    blocked = in_thread(serve.another(client).sample, "t", 8)
    for number in range(8):
        client.insert("t", numbers(number, number + 1), timeout=LONG)
    assert sorted(blocked.result(LONG).data["x"]) == list(range(8))


def test_a_draw_that_was_admitted_elsewhere_goes_into_debt_but_needs_min_size():
    with rc.local([ratio_table(1, 2, 1)]) as client:
        engine = client._backend._engine
        client.insert("t", numbers(1))
        assert isinstance(engine.draw([SampleRequest("t", 4, admitted=True)], (), pack), Blocked)
        client.insert("t", numbers(1))
        client.sample("t", 4)
        assert isinstance(engine.draw([SampleRequest("t", 4)], (), pack), Blocked)
        engine.draw([SampleRequest("t", 4, admitted=True)], (), pack)
        assert client.info("t").limiter_samples == 8


def test_clear_resets_the_ratio_and_wakes_an_insert(serve):
    client = serve(ratio_table(1, 5, 2))
    client.insert("t", numbers(50))
    blocked = in_thread(client.insert, "t", numbers(3))
    assert "insert(3) has waited" in eventually(lambda: client.info("t").waiting)[0]
    client.clear("t")
    blocked.result(LONG)
    info = client.info("t")
    assert (info.size, info.limiter_inserts, info.limiter_samples, info.num_inserted) == (3, 3, 0, 53)


def test_an_exact_limiter_never_leaves_its_bounds(serve):
    client = serve(rc.Table("t", 1000, limiter=rc.RateLimiter(1.5, 2, 1, 12, exact=True)))
    random, inserted, sampled = np.random.default_rng(0), 0, 0
    for count in random.integers(1, 10, 100).tolist():
        balance = 1.5 * inserted - sampled
        if random.random() < 0.4:
            room = int((12 - balance) / 1.5)
            try:
                went_in = len(client.insert("t", numbers(count), timeout=0))
            except rc.WaitTimeoutError as error:
                went_in = error.inserted
            assert went_in == min(count, room)
            inserted += went_in
        else:
            admitted = inserted >= 2 and balance - count >= 1
            assert client.can_sample("t", count) == admitted
            if admitted:
                sampled += len(client.sample("t", count, timeout=0).info.key)
    assert (client.info("t").num_inserted, client.info("t").num_sampled) == (inserted, sampled) and sampled > 50


@pytest.mark.parametrize("bound", [sys.float_info.max, np.inf])
def test_a_limiter_without_bounds_holds_nothing(serve, bound):
    client = serve(rc.Table("t", 10, limiter=rc.RateLimiter(0.5, 1, -bound, bound, exact=True)))
    client.insert("t", numbers(1000), timeout=0)
    assert len(client.sample("t", 10_000, timeout=0).info.key) == 10_000


def test_a_queue_takes_a_large_insert_in_pieces(serve):
    client = serve(rc.Table.queue("t", 10))
    writer = in_thread(serve.another(client).insert, "t", numbers(105), priorities=np.arange(105))
    batches = [client.sample("t", 7, timeout=LONG) for _ in range(15)]
    assert [x for batch in batches for x in batch.data["x"]] == list(range(105))
    assert [p for batch in batches for p in batch.info.priority] == list(range(105))
    assert [key for batch in batches for key in batch.info.key] == writer.result(LONG).tolist()


def test_a_timeout_says_how_many_went_in_and_takes_nothing_out(serve):
    client = serve(rc.Table.queue("t", 10))
    client.insert("t", numbers(4))
    with pytest.raises(rc.WaitTimeoutError, match="can give 4 of the 5 rows"):
        client.sample("t", 5, timeout=0.05)
    assert client.can_insert("t", 6) and not client.can_insert("t", 7)
    with pytest.raises(rc.WaitTimeoutError, match="Queue allows 10; 6 of 21 items went in") as caught:
        client.insert("t", numbers(4, 25), timeout=0.05)
    assert (caught.value.inserted, contents(client)) == (6, list(range(10)))


def test_a_stack_gives_the_newest_first(serve):
    client = serve(rc.Table.stack("t", 10))
    client.insert("t", numbers(5))
    assert client.sample("t", 2).data["x"].tolist() == [4, 3]
    client.insert("t", numbers(5, 6))
    assert client.sample("t", 4).data["x"].tolist() == [5, 2, 1, 0]


def test_a_queue_waits_for_bytes_instead_of_evicting(serve):
    client = serve(rc.Table.queue("t", 100, max_bytes=100))
    with pytest.raises(rc.WaitTimeoutError, match="max_bytes allows 100; 1 of 2 items went in"):
        client.insert("t", ["a" * 30, "b" * 90], timeout=0.05)
    client.insert("t", ["small"], timeout=0)
    writer = in_thread(client.insert, "t", ["c" * 90])
    assert [client.sample("t", 1, timeout=LONG).data[0] for _ in range(3)] == ["a" * 30, "small", "c" * 90]
    writer.result(LONG)


def test_many_writers_and_readers_of_a_queue_lose_and_double_nothing(serve):
    client = serve(rc.Table.queue("t", 16))

    def write(start):
        for first in range(start, start + 400, 20):
            client.insert("t", numbers(first, first + 20), timeout=LONG)

    def read(prefetch):
        with client.loader("t", 4, prefetch=prefetch, num_batches=100, timeout=LONG) as loader:
            return [x for batch in loader for x in batch.data["x"]]

    writers = [in_thread(write, start) for start in (0, 400, 800)]
    readers = [in_thread(read, prefetch) for prefetch in (False, True, True)]
    assert sorted(x for reader in readers for x in reader.result(5 * LONG)) == list(range(1200))
    for writer in writers:
        writer.result(LONG)


def test_a_waiting_batch_fails_once_it_has_become_impossible(serve):
    client = serve(rc.Table.queue("t", 100, max_bytes=80))
    blocked = in_thread(client.sample, "t", 11)
    eventually(lambda: client.info("t").waiting)
    client.insert("t", numbers(10))
    with pytest.raises(rc.InvalidInputError, match="can never be served"):
        blocked.result(LONG)
