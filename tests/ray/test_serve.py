"""Shards as actors, on a real local Ray."""

import itertools
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import replay_core as rc
import replay_ray
from tests.ops.tools import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*(has restarted|is down):replay_core.ReplayWarning")
TABLE = rc.Table("t", 1_000_001, sampler=rc.Prioritized(1))


@pytest.fixture(scope="module")
def cluster(loopback_only):
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, connect=True, head_node_args={"include_dashboard": False})
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture
def ray(cluster):
    import ray

    return ray


def within(ray, actor, function):
    return ray.get(actor.__ray_call__.remote(lambda _: function()), timeout=120)


def test_a_killed_shard_comes_back_from_its_checkpoint_under_load(ray, tmp_path):
    stop, numbers, sampled = threading.Event(), itertools.count(0, 8), []

    def write(client):
        while not stop.wait(0.01):
            start = next(numbers)
            client.insert("t", np.arange(start, start + 8)[:, None].repeat(16, 1), timeout=120)

    def read(client):
        with client.loader("t", 32, prefetch=True, timeout=120) as loader:
            while not stop.wait(0.01):
                info, data = next(loader)
                assert (data == data[:, :1]).all()
                loader.update_priorities(info.key, 1.0)
                sampled.append(set(info.key >> 56))

    with replay_ray.serve([TABLE], num_shards=2, checkpoint_dir=tmp_path) as service, service.connect() as client:
        addresses, outsider = service.addresses, rc.connect(service.addresses)
        assert all(address.startswith("127.0.0.1:") for address in addresses)
        assert outsider.info("t").max_size == TABLE.max_size
        with ThreadPoolExecutor() as threads:
            load = [threads.submit(write, client), threads.submit(read, outsider)]
            try:
                eventually(lambda: len(sampled) > 10, 120)
                saved = client.get("t", client.keys("t"))
                client.checkpoint()
                os.kill(within(ray, service.actors[1], os.getpid), signal.SIGKILL)
                np.testing.assert_array_equal(wait_for_items(service, saved.info.key), saved.data)
                inserted, batches = rc.connect(addresses[1]).info("t").num_inserted, len(sampled)
                eventually(lambda: rc.connect(addresses[1]).info("t").num_inserted > inserted, 120)
                eventually(lambda: {0, 1} in sampled[batches + 1 :], 120)
            finally:
                stop.set()
            for each in load:
                each.result()
        assert service.addresses == addresses
        size = client.info("t").size

    with pytest.raises(rc.CheckpointError, match="num_shards=3"):
        replay_ray.serve([TABLE], num_shards=3, checkpoint_dir=tmp_path)
    with replay_ray.serve([TABLE], num_shards=2, checkpoint_dir=tmp_path) as service:  # stopping saved everything
        assert service.connect().info("t").size == size


def test_a_shard_comes_back_once_its_folder_is_free(ray, tmp_path):
    def obstacle():
        try:
            ray.get(service.actors[0].address.remote(), timeout=120)
        except ray.exceptions.RayError as error:
            return str(error)

    with replay_ray.serve([TABLE], checkpoint_dir=tmp_path) as service, service.connect() as client:
        keys = client.insert("t", np.arange(3))
        client.checkpoint()
        pid = within(ray, service.actors[0], os.getpid)
        (tmp_path / "shard-0-of-1").rename(tmp_path / "old")  # its lock goes with it, so that another can be taken
        shutil.copytree(tmp_path / "old", tmp_path / "shard-0-of-1")
        with rc.local([TABLE], checkpoint_dir=tmp_path / "shard-0-of-1"):
            os.kill(pid, signal.SIGKILL)
            eventually(lambda: "in use by another service" in (obstacle() or ""), 120)
        assert wait_for_items(service, keys).tolist() == [0, 1, 2]


def test_a_stop_that_is_cut_short_lets_the_shards_save(ray, tmp_path):
    def hold_until_opened(_):
        (tmp_path / "gate").read_bytes()

    service = replay_ray.serve([TABLE], checkpoint_dir=tmp_path)
    with service.connect() as client:
        client.insert("t", np.arange(3))
    os.mkfifo(tmp_path / "gate")
    service.actors[0].__ray_call__.remote(hold_until_opened)
    with pytest.raises(rc.WaitTimeoutError, match="1 of 1 shards"):
        service.stop(timeout=0)
    with pytest.raises(KeyboardInterrupt), pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray, "wait", lambda *_, **__: signal.raise_signal(signal.SIGINT))
        service.stop()
    (tmp_path / "gate").write_bytes(b"")
    service.stop()
    with rc.open_checkpoint(tmp_path / "shard-0-of-1") as saved:
        assert saved.info("t").size == 3


def test_a_shard_whose_last_save_fails_keeps_its_tables(ray, tmp_path):
    service = replay_ray.serve([TABLE], checkpoint_dir=tmp_path / "folder")
    with service.connect() as client:
        client.insert("t", np.arange(3))
    (tmp_path / "folder").rename(tmp_path / "away")
    with pytest.raises(rc.CheckpointError):
        service.stop()
    (tmp_path / "away").rename(tmp_path / "folder")
    service.stop()
    with rc.open_checkpoint(tmp_path / "folder" / "shard-0-of-1") as saved:
        assert saved.info("t").size == 3


ENDS_WITHOUT_STOP = """
import sys, numpy as np, replay_core as rc
earlier = rc.Server([rc.Table("t", 1)])  # so that Ray's exit hook is the newer one
import ray, replay_ray
ray.init(address="local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=2**27)
service = replay_ray.serve([rc.Table("t", 9)], checkpoint_dir=sys.argv[1])
writer = service.connect().env_writer({"t": rc.Transitions()}, autoreset="disabled", flush_interval=np.inf)
writer.reset(0.0)
writer.step(0, 1.0, 1.0, True, False)
"""


def test_shards_save_when_their_program_ends(tmp_path):
    subprocess.run([sys.executable, "-c", ENDS_WITHOUT_STOP, tmp_path], check=True, timeout=300)
    with rc.open_checkpoint(tmp_path / "shard-0-of-1") as saved:
        assert saved.info("t").size == 1


def test_the_token_reaches_tasks_and_actors_and_no_file(ray):
    with replay_ray.serve([TABLE], token="open-sesame") as service, service.connect() as client:

        @ray.remote(num_cpus=0)
        class Actor:
            def write(self, given):
                return client.insert("t", [1]), given.insert("t", [2])

        task = ray.remote(num_cpus=0)(lambda given: (client.insert("t", [3]), given[0].connect().insert("t", [4])))
        actor = Actor.remote()
        ray.get([actor.write.remote(client), task.remote([service])], timeout=120)
        assert client.info("t").size == 4
        assert b"open-sesame" not in ray.cloudpickle.dumps([client, service])


def wait_for_items(service, keys):
    with service.connect(on_shard_down="raise") as client:
        return client.get("t", keys, timeout=120).data


def test_clients_find_a_shard_that_restarts_on_another_port(ray):
    with replay_ray.serve([TABLE], token="mine") as service, service.connect() as client:
        early = pickle.loads(pickle.dumps(client))  # it shares nothing with `service`
        early.insert("t", np.zeros(3))
        (old,), process = service.addresses, psutil.Process(within(ray, service.actors[0], os.getpid))
        process.kill()
        with socket.socket() as squatter:
            squatter.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            eventually(lambda: takes(squatter, int(old.rpartition(":")[2])))
            eventually(lambda: service.addresses != [old], 120)
        with pytest.warns(rc.ReplayWarning, match="no checkpoint"):
            assert early.info("t", timeout=120).size == 0


def takes(listener, port):
    try:
        listener.bind(("127.0.0.1", port))
    except OSError:
        return False
    listener.listen()
    return True


def test_a_shard_that_cannot_start_says_why(ray, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(rc.ReplayError, match=r"(?s)could not start.*file"):
        replay_ray.serve([TABLE], checkpoint_dir=tmp_path / "file")
    with pytest.raises(rc.ReplayError, match=r"could not start.*not schedulable"):
        replay_ray.serve([TABLE], actor_options={"num_cpus": 64})
    with pytest.raises(rc.UnavailableError, match="only 0 of 1 shards"):
        replay_ray.serve([TABLE], timeout=0.001)


def test_shards_spread_over_nodes_and_ask_for_a_token(cluster, ray):
    node = cluster.add_node()
    try:
        with replay_ray.serve([TABLE], num_shards=2) as service, service.connect() as client:
            assert (
                len({within(ray, each, lambda: ray.get_runtime_context().get_node_id()) for each in service.actors})
                == 2
            )
            with pytest.raises(rc.AuthenticationError):
                rc.connect(service.addresses).info()
            assert service.token not in repr(service) + repr(client)
            ray.get(ray.remote(lambda client: client.insert("t", np.arange(6)).tolist()).remote(client))
            outside = "import pickle, sys; print(pickle.load(sys.stdin.buffer).info('t').size, 'ray' in sys.modules)"
            done = subprocess.run(
                [sys.executable, "-c", outside],
                input=pickle.dumps(client),
                env={**os.environ, "REPLAY_CORE_TOKEN": service.token},
                capture_output=True,
            )
            assert done.stdout.split() == [b"6", b"False"], done.stderr

            cluster.remove_node(node)
            with service.connect(on_shard_down="raise") as strict:  # Ray moves the shard to the node that is left
                assert strict.info("t", timeout=240).size == 3
    finally:
        if node in cluster.worker_nodes:
            cluster.remove_node(node)


@pytest.mark.parametrize(
    "limiter",
    [rc.MinSize(1), rc.MinSize(100), rc.Queue(50), rc.SampleToInsertRatio(4, 100, 5), rc.RateLimiter(1, 9, 30, 90)],
)
def test_a_tables_limits_are_totals(limiter):
    from replay_ray._splitting import part_of

    parts = [part_of(rc.Table("t", 100, limiter=limiter, max_bytes=1001, seed=7), index, 3) for index in range(3)]
    assert sum(part.max_size for part in parts) == 100 and sum(part.max_bytes for part in parts) == 1001
    assert len({part.seed for part in parts}) == 3 and {type(part.limiter) for part in parts} == {type(limiter)}
    assert sum(part.limiter.least_size() for part in parts) == max(limiter.least_size(), 3)
    if isinstance(limiter, rc.Queue):
        assert sum(part.limiter.size for part in parts) == 50
    if type(limiter) is rc.RateLimiter:
        assert {(part.limiter.min_diff, part.limiter.max_diff) for part in parts} == {(10, 30)}


def test_bad_arguments_are_refused_before_anything_starts():
    for tables, count, cause in ([TABLE], 0, "num_shards"), ([], 1, "tables"), ([rc.Table("t", 2)], 3, "max_size=2"):
        with pytest.raises(ValueError, match=cause):
            replay_ray.serve(tables, num_shards=count)


def test_each_shard_takes_its_own_port_for_direct_tcp(ray):
    with replay_ray.serve([TABLE], loopback=True, tcp=False) as service, pytest.raises(ValueError, match="offers no"):
        service.connect(transport="tcp").info()
    first = 20_000 + os.getpid() % 10_000  # below the ports that the system hands out, and above Ray's workers'
    with replay_ray.serve([TABLE], num_shards=2, loopback=True, tcp_port=first) as service:
        ports = [ray.get(actor.__ray_call__.remote(lambda shard: shard._server.tcp_port)) for actor in service.actors]
        assert ports == [first, first + 1]


@pytest.mark.skipif(sys.platform != "linux", reason="disk_dir= needs Linux")
def test_shards_keep_their_data_in_disk_dir(ray, tmp_path):
    def mapped_files():
        with open("/proc/self/maps") as maps:
            return maps.read()

    with replay_ray.serve([TABLE], num_shards=2, disk_dir=tmp_path) as service, service.connect() as client:
        keys = client.insert("t", np.arange(100))
        assert client.get("t", keys).data.tolist() == list(range(100))
        assert all(str(tmp_path) in within(ray, actor, mapped_files) for actor in service.actors)
