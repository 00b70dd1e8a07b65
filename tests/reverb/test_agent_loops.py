"""What an agent's own loop relies on: `can_sample` while a thread waits for a batch, and a silent exit."""

import contextlib
import functools
import math
import subprocess
import sys
import threading

import pytest

import replay_core as rc
import replay_reverb as reverb
from tests.adapters.scripts import ROOT, command
from tests.reverb.oracle.support import serving, table
from tests.reverb.support import SCALAR, dataset, fill, queue, wait_until


def one_sample_an_insert():
    limiter = reverb.rate_limiters.RateLimiter(1.0, 1, 0.0, sys.float_info.max)
    return table(reverb, "q", limiter=limiter, signature=SCALAR)


@contextlib.contextmanager
def in_a_thread(read):
    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    yield
    thread.join()


@pytest.mark.parametrize("make_table", [one_sample_an_insert, queue])
@pytest.mark.parametrize("reader", ["dataset", "another client"])
def test_can_sample_is_false_while_a_batch_lacks_items(make_table, reader):
    served = make_table()
    with serving(reverb, served) as client, rc.connect(client.server_address) as native:
        fill(client, "q", [1] * 5)
        assert served.can_sample(2)
        batches = iter(dataset(client, "q").batch(8))
        with in_a_thread(batches.get_next if reader == "dataset" else lambda: native.sample("q", 8)):
            wait_until(lambda: not served.can_sample(2))
            fill(client, "q", [1] * 5)
        assert served.can_sample(2)
        assert not served.can_sample(3)


def test_can_insert_counts_what_a_waiting_batch_would_have_taken():
    served = queue(10)
    with serving(reverb, served) as client:
        fill(client, "q", [1] * 5)
        assert not served.can_insert(10)
        with in_a_thread(iter(dataset(client, "q").batch(8)).get_next):
            wait_until(lambda: served.can_insert(10))
            fill(client, "q", [1] * 3)


@pytest.mark.timeout(120)
def test_a_loop_that_acts_only_while_it_cannot_sample_goes_on():
    served = one_sample_an_insert()
    with serving(reverb, served) as client:
        batches = []
        with in_a_thread(lambda: batches.extend(dataset(client, "q").batch(8).take(3))):
            for _ in range(24):
                wait_until(lambda: not served.can_sample(2))
                fill(client, "q", [1])
        assert len(batches) == 3


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_server_that_stops_first_takes_what_local_writers_hold(is_dropped):
    served = queue()
    with serving(reverb, served) as client:
        writer = reverb.Client(client.server_address).trajectory_writer(1)
        writer.append(0)
        writer.create_item("q", 1.0, writer.history[-1])
        if is_dropped:
            del writer
    assert served.info.current_size == 1


@pytest.mark.filterwarnings("ignore:the server at .* has restarted")
def test_so_does_the_next_server_on_that_port(monkeypatch):
    without_timer = functools.partialmethod(rc.Client.trajectory_writer, flush_interval=math.inf)
    monkeypatch.setattr(rc.Client, "trajectory_writer", without_timer)
    with serving(reverb, queue()) as client:
        fill(client, "q", [1])
    served = queue()
    with serving(reverb, served, port=int(client.server_address.rpartition(":")[2])):
        client.server_info()
        writer = client.trajectory_writer(1)
        writer.append(0)
        writer.create_item("q", 1.0, writer.history[-1])
    assert served.info.current_size == 1


START = """
    import threading
    import replay_reverb as reverb

    class Adder:
        def __init__(self, client):
            self.writer = client.trajectory_writer(1)
            self.writer.append(0)

        def __del__(self):
            self.writer.end_episode()

    def start():
        server = reverb.Server([reverb.Table.queue("q", 9)])
        return server, Adder(server.localhost_client())
"""
ENDINGS = {
    "kept": "server, adder = start()",
    "dropped at the end": "start()",
    "in a cycle": "cycle = [start()]; cycle.append(cycle)",
    "with an unsent item, and the server dropped first": """
        server, adder = start()
        writer = server.localhost_client().trajectory_writer(1)
        writer.append(0)
        writer.create_item("q", 1.0, writer.history[-1])
        del server, writer
    """,
    "with a thread that waits for a batch": """
        import tensorflow as tf
        import replay_core as rc
        from tests.reverb.support import wait_until

        def main():
            server, adder = start()
            rows = reverb.TrajectoryDataset(f"localhost:{server.port}", "q", tf.int64, tf.TensorShape([]), 1)
            threading.Thread(target=list, args=(rows.batch(2).as_numpy_iterator(),), daemon=True).start()
            with rc.connect(f"localhost:{server.port}") as native:
                wait_until(lambda: native.info("q").waiting)

        main()
    """,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_script_that_never_stops_its_server_exits_in_silence(ending):
    done = subprocess.run(command(START, ENDINGS[ending]), cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    assert "Exception ignored" not in done.stderr
