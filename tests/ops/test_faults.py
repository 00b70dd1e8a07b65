"""Clients and servers that come late, go away, or lose their connection."""

import concurrent.futures
import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replay_core as rc
from replay_core.client.remote.backend import Remote
from replay_core.protocol import runtime
from tests.ops.tools import Proxy, eventually, free_port, kill, play, proxy_of, python, server_process

TABLE = rc.Table("t", 100_000)
every_link = pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"], ids=["socket", "tcp", "grpc"])
remote_links = pytest.mark.parametrize("transport", ["tcp", "grpc"])


def steps_in(client):
    return [step for batch in client.scan("t") for step in batch.data["obs"]["step"].tolist()]


@contextlib.contextmanager
def threads(count):
    pool = ThreadPoolExecutor(count)
    yield pool
    pool.shutdown()  # not after a failure, when a thread may never end


def test_a_client_waits_for_a_server_that_is_not_up_yet():
    port = free_port()
    attempts = []

    def address():
        attempts.append(port)
        return f"127.0.0.1:{port}"

    with rc.connect(address) as client, threads(1) as pool:
        with pytest.raises(rc.UnavailableError, match=f"127.0.0.1:{port} is unreachable"):
            client.info(timeout=0.2)
        before = len(attempts)
        inserted = pool.submit(client.insert, "t", np.arange(3))
        eventually(lambda: len(attempts) >= before + 2)
        with rc.Server([TABLE], port=port):
            assert len(inserted.result(30)) == 3


def test_a_call_without_a_timeout_gives_a_missing_server_up():
    with pytest.raises(ConnectionError, match="gave up"):
        rc.connect(f"127.0.0.1:{free_port()}", connect_timeout=0.2).sample("t", 1)


@pytest.mark.parametrize(("transport", "seed"), [("grpc", 0), ("tcp", 1)])
def test_cut_connections_double_and_lose_nothing(transport, seed):
    writers, each, width = 3, 400, 40

    def write(first):
        return [
            client.insert("q", np.arange(at, at + 20).repeat(width).reshape(20, width))
            for at in range(first, first + each, 20)
        ]

    def read(prefetch):
        with client.loader("q", 10, num_batches=writers * each // 20, prefetch=prefetch, timeout=60) as loader:
            return list(loader)

    with (
        rc.Server([rc.Table.queue("q", 70)]) as server,
        proxy_of(server, transport, cut_after=25_000, seed=seed) as proxy,
        rc.connect(proxy.address, transport=transport) as client,
        threads(5) as pool,
    ):
        written, got = pool.map(write, range(0, writers * each, each)), pool.map(read, [False, True])
        keys, batches = np.concatenate([np.concatenate(part) for part in written]), [b for part in got for b in part]
        data = np.concatenate([batch.data for batch in batches])
        assert (np.sort(data, axis=0) == np.arange(writers * each)[:, None]).all()
        assert (np.concatenate([batch.info.key for batch in batches]) == keys[data[:, 0]]).all()
        info = client.info("q")
        assert (info.size, info.num_inserted, info.num_sampled) == (0, len(keys), len(keys))
        assert proxy.cuts > 20


@remote_links
def test_a_writers_shared_rows_survive_cut_connections(transport):
    items = {"t": rc.Transitions(frame_stack={"pixels": 3})}
    with rc.Server([TABLE]) as server, rc.local([TABLE]) as model, proxy_of(server, transport, cut_after=6000) as proxy:
        for client in (rc.connect(proxy.address, transport=transport), model):
            with client.env_writer(items, autoreset="disabled") as writer:
                for step in range(0, 600, 5):
                    play(writer, 5, step, resume=step > 0)
                    writer.flush()
        with rc.connect(server.address) as direct:
            assert steps_in(direct) == list(range(600))
            mine, theirs = (each.get("t", each.keys("t")).data["next_obs"]["pixels"] for each in (direct, model))
        assert (mine == theirs).all()
        assert proxy.cuts > 5


@remote_links
def test_queue_items_whose_reply_never_came_go_to_the_next_call(transport):
    with (
        rc.Server([rc.Table.queue("q", 50)]) as server,
        proxy_of(server, transport) as proxy,
        rc.connect(proxy.address, transport=transport) as client,
    ):
        client.insert("q", np.arange(20))
        proxy.swallow_replies = True
        with pytest.raises(rc.UnavailableError, match="does not answer"):
            client.sample("q", 5, timeout=0.5)
        proxy.swallow_replies = False
        assert client.info("q").size == 20
        assert [client.sample("q", 5).data[0] for _ in range(4)] == [0, 5, 10, 15]


def test_a_loader_gets_the_batch_that_it_gave_up_while_its_read_ahead_was_late(monkeypatch):
    late = threading.Event()
    run = Remote.run

    def run_late(self, call, deadline):
        if call.kind.method == "fetch":
            late.wait(60)
        return run(self, call, deadline)

    monkeypatch.setattr(Remote, "run", run_late)
    with (
        rc.Server([rc.Table.queue("q", 50)]) as server,
        Proxy(server.port) as proxy,
        rc.connect(proxy.address) as client,
    ):
        client.insert("q", np.arange(30))
        loader = client.loader("q", 5, prefetch=True, timeout=2)
        assert next(loader).data[0] == 0
        proxy.swallow_replies = True
        with pytest.raises(rc.UnavailableError):
            next(loader)
        proxy.swallow_replies = False
        assert client.info("q").size == 25
        late.set()
        assert [value for _ in range(3) for value in next(loader).data] == list(range(5, 20))


@remote_links
def test_an_insert_that_is_retried_across_a_restart_goes_in_once(tmp_path, transport):
    with (
        rc.Server([TABLE], checkpoint_dir=tmp_path) as server,
        proxy_of(server, transport) as proxy,
        threads(1) as pool,
    ):
        client = rc.connect(proxy.address, transport=transport)
        client.insert("t", np.arange(2))
        client.insert("t", np.arange(2, 4))
        proxy.swallow_replies = True
        inserted = pool.submit(client.insert, "t", np.arange(4, 6))
        with rc.connect(server.address) as direct:
            eventually(lambda: direct.info("t").size == 6)
        server.stop(checkpoint=True)
        ports = {"port": server.port, "tcp_port": server.tcp_port}
        with pytest.warns(rc.ReplayWarning, match="restarted"), rc.Server([TABLE], restore=tmp_path, **ports):
            proxy.swallow_replies = False
            proxy.cut()
            assert client.get("t", inserted.result(30)).data.tolist() == [4, 5]
            assert client.info("t").size == 6


@pytest.mark.filterwarnings("ignore::replay_core.ReplayWarning")
@every_link
def test_orderly_restarts_under_load_lose_nothing(tmp_path, transport):
    port, done = free_port(), threading.Event()

    def write():
        count = 0
        while not done.is_set():
            client.insert("q", np.arange(count, count + 4).repeat(20_000).reshape(4, -1))
            count += 4
        client.insert("q", np.full((4, 20_000), -1))
        return count

    def read():
        seen = []
        while (batch := client.sample("q", 4, timeout=60).data[:, 0].tolist())[0] >= 0:
            seen += batch
        return seen

    with rc.connect(f"127.0.0.1:{port}", transport=transport) as client, threads(2) as pool:
        written, seen = pool.submit(write), pool.submit(read)
        for restart in range(8, -1, -1):
            with rc.Server([rc.Table.queue("q", 40)], port=port, checkpoint_dir=tmp_path) as server:
                goal = client.info("q").num_sampled + 40
                eventually(lambda goal=goal: client.info("q").num_sampled > goal)
                if restart:
                    server.stop(checkpoint=True)
                else:
                    done.set()
                    assert seen.result(60) == list(range(written.result(60)))


@every_link
def test_loaders_and_writers_go_on_after_a_kill_and_warn(tmp_path, transport):
    arguments = f"[rc.Table('t', 999, sampler=rc.Prioritized())], port={free_port()}, checkpoint_dir={str(tmp_path)!r}"
    with server_process(arguments) as server:
        client = rc.connect(server.address, transport=transport)
        writer = client.env_writer({"t": rc.Transitions()}, autoreset="disabled")
        loader = client.loader("t", 64, prefetch=True)
        play(writer, 10)
        client.checkpoint()
        play(writer, 20, 10, resume=True)
        lost = client.keys("t")[10:]
        next(loader)
        kill(server)
    with server_process(arguments), client:
        with pytest.warns(rc.ReplayWarning, match="has restarted: what followed its last checkpoint is gone") as caught:
            assert set(next(loader).data["obs"]["step"]) <= set(range(10))
            play(writer, 5, 30, resume=True)
            assert steps_in(client) == [*range(10), *range(30, 35)]
        assert len(caught) == 1
        assert len(lost) == 20
        assert client.update_priorities("t", lost, np.ones(20)) == 0


def test_a_restart_without_a_checkpoint_is_reported():
    with rc.Server([TABLE]) as server:
        client = rc.connect(server.address)
        client.insert("t", np.arange(3))
    with rc.Server([TABLE], port=server.port), client, pytest.warns(rc.ReplayWarning, match="all that it held is gone"):
        assert client.info("t").size == 0


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@every_link
def test_a_writer_names_the_server_that_went_and_what_is_unconfirmed(transport, how):
    with server_process("[rc.Table('t', 999)]") as server:
        client = rc.connect(server.address, transport=transport)
        writer = client.env_writer({"t": rc.Transitions()}, autoreset="disabled")
        play(writer, 3)
        writer.flush()
        server.send_signal(how)
        os.waitid(os.P_PID, server.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        play(writer, 3, 3, resume=True)
        started = time.monotonic()
        with pytest.raises(rc.UnavailableError, match=f"{server.address}.* 3 items are unconfirmed"), client:
            writer.flush(timeout=2)
        assert time.monotonic() - started < 10


WRITER = """
import os, sys, replay_core as rc
from tests.ops.tools import play
client = rc.connect(sys.argv[1], transport=sys.argv[2])
writer = client.env_writer({"t": rc.Transitions(frame_stack={"pixels": 3})}, autoreset="disabled")
play(writer, 5)
writer.flush()
if sys.argv[2] != "grpc" and os.fork() == 0:  # a worker that outlives its parent
    sys.stdin.read()
    os._exit(0)
print("written", flush=True)
client.sample("t", 1)
"""


@every_link
def test_a_killed_client_leaves_nothing_pinned(transport):
    table = rc.Table("t", 99, limiter=rc.MinSize(99))
    with (
        rc.Server([table]) as server,
        rc.connect(server.address) as client,
        python(WRITER, server.address, transport) as process,
    ):
        assert process.stdout.readline() == "written\n"
        client.clear("t")
        eventually(lambda: client.info("t").waiting)
        assert client.info("t").service_rows > 0
        kill(process)
        eventually(lambda: not client.info("t").service_rows and not client.info("t").waiting)


def test_keep_alives_find_a_dead_peer_at_both_ends(monkeypatch):
    quick = [(name, 500 if name.endswith("_ms") else value) for name, value in runtime.OPTIONS]
    for module in ("server.grpc_listener", "client.remote.grpc_link"):
        monkeypatch.setattr(f"replay_core.{module}.OPTIONS", quick)
    with rc.Server([TABLE]) as server, Proxy(server.port) as proxy, rc.connect(server.address) as direct:
        address = proxy.address
        with rc.connect(lambda: address, connect_timeout=None) as client:
            writer = client.env_writer({"t": rc.Transitions()}, autoreset="disabled")
            play(writer, 3)
            writer.flush()
            direct.clear("t")
            assert direct.info("t").service_rows > 0
            proxy.swallow_requests = proxy.swallow_replies = True
            address = server.address
            play(writer, 2, 3, resume=True)
            writer.close()  # returns only if the client drops the silent connection
        assert steps_in(direct) == [3, 4]
        direct.clear("t")
        eventually(lambda: direct.info("t").service_rows == 0)


def test_sigterm_saves_what_was_confirmed(tmp_path):
    with server_process(f"[rc.Table('t', 99)], checkpoint_dir={str(tmp_path)!r}") as server:
        keys = rc.connect(server.address).insert("t", np.arange(5))
        assert kill(server, signal.SIGTERM) == 0
    assert rc.open_checkpoint(tmp_path).get("t", keys).data.tolist() == list(range(5))


def test_a_writer_outlasts_a_stranger_on_its_servers_port():
    import grpc

    tables = [rc.Table("t", 10)]
    with rc.Server(tables) as server, rc.connect(server.address, same_host=False) as client:
        writer = client.env_writer({"t": rc.Transitions()}, autoreset="disabled")
        writer.reset(0)
        writer.step(0, 1, 0.0, False, False)
        writer.flush()
        server.stop()
        with concurrent.futures.ThreadPoolExecutor(1) as threads:
            stranger = grpc.server(threads)
            stranger.add_insecure_port(server.address)
            stranger.start()
            try:
                writer.step(0, 2, 0.0, False, False)
                with pytest.raises(rc.UnavailableError, match="not replay-core"):
                    client.info(timeout=2)
                with rc.connect(server.address) as new, pytest.raises(rc.InvalidInputError, match="not replay-core"):
                    new.info()
            finally:
                stranger.stop(None).wait()
        with pytest.warns(rc.ReplayWarning, match="restarted"), rc.Server(tables, port=server.port):
            writer.close()
            assert client.info("t").size == 1
