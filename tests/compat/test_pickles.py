"""What a release pickled loads and works, wherever its classes have moved."""

import contextlib
import functools
import gc
import importlib
import io
import pickle
import pkgutil
import sys
from pathlib import Path

import numpy as np
import pytest

import replay_core as rc
import replay_reverb as reverb
from replay_core import moved
from tests.compat import specimens
from tests.compat.processes import Process

RELEASES = ["released-0.1.0", "released-2158061"]


class Release:
    """The pickles that a release wrote."""

    def __init__(self, name):
        self._folder = Path(__file__).with_name(name)

    def read(self, name, address=None):
        """With an `address`, the pickle's clients lead there."""
        content = (self._folder / f"{name}.pickle").read_bytes()
        if address is None:
            return content
        recorded = (self._folder / "address.txt").read_text()
        host, _, port = address.rpartition(":")
        same_length = f"{host}:{port:0>5}"
        assert len(same_length) == len(recorded)
        return content.replace(recorded.encode(), same_length.encode())

    def load(self, name, address=None):
        return pickle.loads(self.read(name, address))


@pytest.fixture(params=RELEASES)
def release(request):
    return Release(request.param)


@pytest.fixture
def address():
    with rc.Server([rc.Table("t", 10)], token=specimens.TOKEN) as server:
        with rc.connect(server.address, token=specimens.TOKEN) as client:
            client.insert("t", {"x": np.full(4, 7)})
        yield server.address


def test_settings_equal_todays(release):
    assert release.load("settings") == specimens.settings()


def test_tables_serve(release, serve):
    tables = release.load("settings")["tables"]
    client = serve(*tables)
    for table in tables:
        client.insert(table.name, {"x": np.full(3, 7)})
        assert client.sample(table.name, 2, timeout=0).data["x"].tolist() == [7, 7]
        assert client.info(table.name).limiter == table.limiter


def test_item_kinds_make_items(release):
    kinds = dict(zip(("transitions", "sequences", "episodes"), release.load("settings")["kinds"]))
    with rc.local([rc.Table.queue(name, 10) for name in kinds]) as client:
        with client.env_writer(kinds, autoreset="disabled") as writer:
            writer.reset(np.float32(0))
            for step in (1, 2, 3):
                writer.step(step, np.float32(step), 1.0, step == 3, False)
        assert client.sample("transitions", 3).data["reward"].tolist() == [1.75, 1.5, 1]
        assert client.sample("sequences", 1).data["mask"].tolist() == [[False, True, True]]
        assert client.sample("episodes", 1).data["action"].tolist() == [[1, 2, 3]]


def test_batches_and_info(release):
    results = release.load("results")
    batch, mixed, info = results["batch"], results["mixed"], results["info"]
    assert [type(batch), type(batch.info), type(batch.data)] == [rc.Batch, rc.SampleInfo, specimens.Step]
    assert batch.data.obs.tolist() == [0, 1]
    assert type(mixed.info) is rc.MixedInfo
    assert mixed.info.table.tolist() == [0, 1, 1]
    assert type(info) is rc.TableInfo
    assert (info.size, info.num_sampled, info.limiter) == (1, 3, rc.Queue(10))
    assert info.signature.obs == rc.Field((), "int64")
    assert "num_inserted=4" in repr(info)  # reads every field, so one that came later needs a default


def test_an_item_of_a_class_that_the_reader_lacked(release):
    item = release.load("stand-in")
    assert type(item).__name__ == "Foreign"
    assert (item.left.tolist(), item.right.tolist()) == ([1], [2])


def test_errors(release):
    errors = release.load("errors")
    assert isinstance(errors.pop("missing file"), FileNotFoundError)
    assert isinstance(errors.pop("expired step"), rc.ReplayError)
    assert errors["WaitTimeoutError"].inserted == 3
    for name, error in errors.items():
        assert type(error) is getattr(rc, name)
        assert str(error) == "the cause"


def test_classes_and_functions(release):
    names = release.load("names")
    assert len(names) >= 46
    assert names == {name: getattr(rc, name) for name in names}


def test_remote_clients(release, address):
    for client in release.load("clients", address).values():
        with client:
            assert client.sample("t", 2).data["x"].tolist() == [7, 7]


def test_reverb_objects(release, request):
    request.addfinalizer(gc.collect)  # Reverb's clients have no `close`
    recorded = release.load("reverb")
    assert recorded["table"].info == recorded["info"]
    server = reverb.Server([recorded["table"]])
    try:
        address = f"127.0.0.1:{server.port}"
        client = release.load("reverb", address)["client"]
        fresh = specimens.of_reverb(address)
        for name in ("selectors", "limiters", "errors", "info", "sample", "config"):
            assert repr(recorded[name]) == repr(fresh[name])
        assert vars(recorded["checkpointer"]) == vars(fresh["checkpointer"])
        writer = client.structured_writer([recorded["config"]])
        for _ in range(2):
            writer.append({"x": 7})
        writer.end_episode()
        assert next(client.sample("t", emit_timesteps=False)).data == [7]
    finally:
        server.stop()


@pytest.mark.filterwarnings("ignore:.*os.fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_torch_datasets(release, address, workers):
    from torch.utils.data import DataLoader

    recorded = release.load("torch", address)
    assert recorded["batch"].data["x"].tolist() == [7, 7]
    for name, sizes in (("sampled", [2, 2, 2]), ("shuffled", [3, 1])):
        with recorded[name] as dataset:
            batches = DataLoader(dataset, batch_size=None, num_workers=workers)
            assert [batch.data["x"].tolist() for batch in batches] == [[7] * size for size in sizes]


def train_with(content):
    """In a process with Ray's loopback settings. Returns the class of an algorithm and the size of its table."""
    import ray

    from tests.ray.configs import dqn

    recorded = pickle.loads(content)
    with recorded["served"]["replay_core"].client as client:
        assert client.info(recorded["served"]["replay_core"].table).size == 4
    config = dqn()
    vars(config).update(recorded["embedded"])
    ray.init(address="local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=2**27)
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        algorithm = config.build_algo()
        stack.callback(algorithm.stop)
        algorithm.train()
        return type(algorithm).__name__, algorithm.local_replay_buffer.client.info("replay").size


def test_what_rllibs_checkpoints_hold(release, address):
    with Process() as process:
        name, size = process.call("tests.compat.test_pickles:train_with", release.read("rllib", address))
    assert name == "ReplayDQN"
    assert size > 0


class Spy(pickle.Unpickler):
    def __init__(self, content):
        super().__init__(io.BytesIO(content))
        self.names = set()

    def find_class(self, module, name):
        self.names.add(f"{module}:{name}")
        return super().find_class(module, name)


def core_names_in(content):
    spy = Spy(content)
    spy.load()
    return {name for name in spy.names if name.startswith("replay_core")}


@pytest.mark.parametrize("name", ["settings", "results", "stand-in", "errors", "names", "clients", "reverb"])
def test_the_table_of_moves_has_every_name_that_was_pickled(name):
    assert set() < core_names_in(Release(RELEASES[0]).read(name)) <= moved.MOVED.keys()


@pytest.mark.parametrize("released", moved.MOVED)
def test_a_released_name_leads_to_todays(released):
    assert pkgutil.resolve_name(released) is pkgutil.resolve_name(moved.MOVED[released])


def test_todays_pickles_name_no_module_that_could_move(address):
    objects = [specimens.settings(), specimens.results(), specimens.names(), specimens.clients(address)]
    assert {name.partition(":")[0] for name in core_names_in(pickle.dumps(objects))} == {"replay_core"}


def test_a_module_that_is_gone_forwards_only_its_listed_names(monkeypatch, request):
    monkeypatch.setitem(moved.MOVED, "replay_core.gone.inner:OldName", "replay_core:Fifo")
    for module in ("replay_core.gone", "replay_core.gone.inner"):
        request.addfinalizer(functools.partial(sys.modules.pop, module, None))
    assert pickle.loads(b"creplay_core.gone.inner\nOldName\n.") is rc.Fifo
    del rc.gone
    with pytest.raises(AttributeError, match="Lifo"):
        pickle.loads(b"creplay_core.gone.inner\nLifo\n.")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("replay_core.gone.other")
