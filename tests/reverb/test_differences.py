"""Where the layer departs from Reverb on purpose, and what it adds."""

import json
import logging
import pickle
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import replay_core as rc
import replay_reverb as reverb
from replay_reverb import _structure_codec
from replay_reverb._client_cache import ClientCache
from tests.adapters.scripts import ROOT
from tests.reverb.oracle.support import drain, serving, table
from tests.reverb.support import wait_until


def run(program):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result.stdout


def priorities(client):
    with rc.connect(client.server_address) as native:
        return native.get_items("t", native.keys("t")).info.priority.tolist()


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1.0])
def test_a_bad_priority_refuses_the_whole_call(bad):
    with serving(reverb, table(reverb, sampler=reverb.selectors.Lifo()), table(reverb, "other")) as client:
        keys = []
        for value in range(3):
            client.insert(value, {"t": 1.0})
            keys.append(next(client.sample("t"))[0].info.key)
        with pytest.raises(ValueError, match=r"priorities\[1\]"):
            client.mutate_priorities("t", dict(zip(keys, (2.0, bad, 3.0))), deletes=keys)
        with pytest.raises(ValueError, match="table 'other'"):
            client.insert(9, {"t": 1.0, "other": bad})
        with client.trajectory_writer(1) as writer, pytest.raises(ValueError, match="priorit"):
            writer.append(0)
            writer.create_item("t", bad, writer.history[-1])
        assert priorities(client) == [1, 1, 1]


def test_keys_that_were_cut_to_32_bits_are_refused():
    with serving(reverb, table(reverb)) as client:
        client.insert(0, {"t": 1.0})
        key = next(client.sample("t"))[0].info.key
        with pytest.raises(ValueError, match="truncated"):
            client.mutate_priorities("t", {key % 2**32: 5.0})
        with pytest.raises(ValueError, match="truncated"):
            client.mutate_priorities("t", {key: 5.0}, deletes=[key % 2**32])
        assert priorities(client) == [1]


def test_an_abandoned_sample_generator_takes_nothing_more():
    with serving(reverb) as client:
        for value in range(5):
            client.insert(value, {"q": 1.0})
        assert next(client.sample("q", 5))[0].data == [0]
        assert np.ravel(drain(client)).tolist() == [1, 2, 3, 4]


def test_a_delete_frees_a_place_in_a_queue():
    queue = reverb.Table.queue("q", 1)
    with serving(reverb, queue) as client, rc.connect(client.server_address) as native:
        client.insert(0, {"q": 1.0})
        assert not queue.can_insert(1)
        client.mutate_priorities("q", deletes=native.keys("q").tolist())
        assert queue.can_insert(1) and not queue.can_sample(1)
        client.insert(1, {"q": 1.0})
    assert queue.info.current_size == 1


def test_history_selects_the_steps_that_a_list_would():
    with serving(reverb) as client:
        with client.trajectory_writer(5) as writer:
            writer.configure((), num_keep_alive_refs=5, max_chunk_length=5)
            for step in range(5):
                writer.append(step)
            history = writer.history
            writer.create_item("q", 1.0, [history[-3::2], history[[4, 0]], history[2:5]])
            with pytest.raises(IndexError):
                history[5]
            with pytest.raises(ValueError, match="no steps"):
                writer.create_item("q", 1.0, history[3:3])
        assert [column.tolist() for column in drain(client)[0]] == [[2, 4], [4, 0], [2, 3, 4]]


def test_end_episode_closes_an_open_step():
    with serving(reverb) as client, client.trajectory_writer(2) as writer:
        writer.append({"obs": 0}, partial_step=True)
        writer.end_episode()
        writer.append({"obs": 1})
        assert writer.history["obs"][:].numpy().tolist() == [1]


def test_close_sends_what_it_can_and_does_not_wait_for_a_limiter(caplog):
    with serving(reverb, reverb.Table.queue("q", 2)) as client:
        client.insert(-1, {"q": 1.0})
        drain(client)
        writer = client.trajectory_writer(1)
        for step in range(5):
            writer.append(step)
            writer.create_item("q", 1.0, writer.history[-1])
        writer.close()
        assert drain(client)[:2] == [[0], [1]]
    assert "items are unconfirmed" in caplog.text


def test_inferred_signatures_fit_strided_items():
    spec = {"x": np.zeros((), np.int64)}
    config = reverb.structured.create_config([reverb.structured.create_reference_step(spec)["x"][-3::2]], "q")
    signature = reverb.structured.infer_signature([config], spec)
    with serving(reverb, reverb.Table.queue("q", 9, signature=signature)) as client:
        writer = client.structured_writer([config])
        for step in range(3):
            writer.append({"x": step})
        writer.flush()
        assert drain(client)[0][0].tolist() == [0, 2]


def test_a_condition_on_a_float_is_refused():
    structured = reverb.structured
    condition = structured.Condition.data(None) > 0
    with serving(reverb) as client:
        writer = client.structured_writer(
            [structured.create_config(structured.create_reference_step(None)[-1], "q", [condition])]
        )
        with pytest.raises(ValueError, match="one integer or bool"):
            writer.append(0.5)


def test_items_share_steps_in_the_engine():
    with serving(reverb, table(reverb)) as client, rc.connect(client.server_address) as native:
        with client.trajectory_writer(10) as writer:
            for step in range(40):
                writer.append(np.full(1000, step))
                if step >= 9:
                    writer.create_item("t", 1.0, writer.history[-10:])
        assert 40 * 8000 <= native.info("t").bytes < 41 * 8000


def test_many_threads_share_a_client():
    def write(client, number):
        for value in range(number, 64, 8):
            client.insert(value, {"q": 1.0})
            with client.writer(1) as writer:
                writer.append(value + 64)
                writer.create_item("q", 1, 1.0)

    with serving(reverb) as client:
        threads = [threading.Thread(target=write, args=(client, number)) for number in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sorted(np.ravel(drain(client))) == list(range(128))


def test_a_client_waits_for_its_server(caplog):
    caplog.set_level(logging.INFO, "replay_core")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    early = threading.Thread(target=reverb.Client(f"localhost:{port}").insert, args=(7, {"q": 1.0}), daemon=True)
    early.start()
    wait_until(lambda: f"no connection to localhost:{port}" in caplog.text)
    with serving(reverb, port=port) as client:
        assert next(client.sample("q"))[0].data == [7]
        early.join()


def test_a_server_that_is_dropped_stops():
    server = reverb.Server([table(reverb)])
    native = server._server
    del server
    assert native.wait(60)


def test_the_default_folder_outlives_the_server_only_with_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with serving(reverb):
        assert list(tmp_path.iterdir())
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="needs 101 items"):
        reverb.Server([table(reverb, limiter=reverb.rate_limiters.MinSize(101))])
    assert not list(tmp_path.iterdir())
    with serving(reverb) as client:
        saved = client.checkpoint()
    assert Path(saved).exists()


def test_a_table_that_no_server_would_take_still_has_an_info():
    info = table(reverb, max_size=10, limiter=reverb.rate_limiters.MinSize(20)).info
    assert (info.max_size, info.rate_limiter_info.min_size_to_sample, info.current_size) == (10, 20, 0)


def test_the_server_stays_on_loopback_unless_it_is_told_and_guarded(monkeypatch):
    server = reverb.Server([table(reverb)])
    assert server._server.address.startswith("127.0.0.1:")
    server.stop()
    monkeypatch.setenv("REPLAY_REVERB_HOST", "0.0.0.0")
    with pytest.raises(ValueError, match="REPLAY_CORE_TOKEN"):
        reverb.Server([table(reverb)])


def test_the_token_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("REPLAY_CORE_TOKEN", "only-for-this-test")
    with serving(reverb) as client:
        assert list(client.server_info()) == ["q"]
        monkeypatch.delenv("REPLAY_CORE_TOKEN")
        with pytest.raises(PermissionError):
            reverb.Client(client.server_address).server_info()


def test_extensions_and_pattern_datasets_are_refused_by_name():
    with pytest.raises(NotImplementedError, match="extensions"):
        reverb.Table.queue("q", 1, extensions=[object()])
    with pytest.raises(AttributeError, match="StructuredWriter"):
        reverb.PatternDataset  # noqa: B018


def test_a_table_that_was_made_natively_works_too():
    signature = {"obs": rc.Field((2,), "float32"), "name": rc.Field((), str)}
    with rc.Server([rc.Table("t", 5, sampler=rc.Prioritized(0.5), signature=signature)]) as server:
        client = reverb.Client(server.address)
        with client.trajectory_writer(2) as writer:
            for step in range(2):
                writer.append({"obs": np.float32(step), "name": "é"})
            writer.create_item("t", 1.0, {"obs": writer.history["obs"][:], "name": writer.history["name"][-1]})
        data = next(client.sample("t", emit_timesteps=False, unpack_as_table_signature=True)).data
        assert (data["obs"].tolist(), data["name"].item()) == ([0, 1], "é".encode())
        assert client.server_info()["t"].sampler_options.prioritized.priority_exponent == 0.5


def test_the_stored_form_of_a_signature_is_still_read():
    stored = json.loads(Path(__file__).with_name("metadata_v1.json").read_text())
    with rc.Server([rc.Table("t", 1, flexible=True, metadata=json.dumps(stored))]) as server:
        cache = ClientCache(server.address)
        with cache.native:
            specs = cache.table("t").specs
    assert [(spec.name, spec.shape, spec.dtype.name) for spec in specs] == [
        ("obs/pixels", (None, 2), "uint8"),
        ("extras/0", (), "object"),
    ]
    signature = _structure_codec.read_metadata(json.dumps(stored))
    assert pickle.loads(pickle.dumps(signature))._fields == ("obs", "extras")
    with pytest.raises(reverb.ReverbError, match="version 2"):
        _structure_codec.read_metadata(json.dumps(stored | {"replay_reverb": 2}))


def test_table_info_is_read_from_what_reverb_serialized():
    import tensorflow as tf

    with_signature = bytes.fromhex(
        "0a0b1a0909000000000000e03f120408013801180720032a2109000000000000f03f11ffffffffffffefff19ffffffffffffef7f2002"
        "2a0032003215aa03120a100a0178120b8a020812041202080218034201746200"
    )
    without = bytes.fromhex(
        "0a0408013801120408013801180320012a1809000000000000f03f19000000000000084020012a0032004201716200"
    )
    prioritized = table(
        reverb,
        sampler=reverb.selectors.Prioritized(0.5),
        max_size=7,
        limiter=reverb.rate_limiters.MinSize(2),
        max_times_sampled=3,
        signature={"x": tf.TensorSpec([2], tf.int32)},
    )
    read = reverb.reverb_types.TableInfo.from_serialized_proto
    assert read(with_signature) == prioritized.info
    assert read(without) == reverb.Table.queue("q", 3).info


def test_reference_step_can_be_called_as_reverbs_can():
    step = reverb.structured.create_reference_step({"x": None})
    assert reverb.structured_writer.ReferenceStep(step) is step


def test_install_registers_every_module_once_and_imports_no_framework():
    run("""
import sys
import replay_reverb
replay_reverb.install()
replay_reverb.install()
import reverb
import reverb.cc.patterns_pb2
from reverb import structured_writer, reverb_types, item_selectors
from reverb.platform.default import checkpointers
from reverb.server import Table
assert reverb is replay_reverb and Table is replay_reverb.Table and checkpointers is reverb.checkpointers
assert reverb.platform.checkpointers_lib.DefaultCheckpointer is checkpointers.DefaultCheckpointer
assert "tensorflow" not in sys.modules
try:
    import reverb.pattern_dataset
except ModuleNotFoundError:
    pass
else:
    raise AssertionError("a module that does not exist was imported")
from reverb.trajectory_dataset import TrajectoryDataset
assert TrajectoryDataset is reverb.TrajectoryDataset is replay_reverb.trajectory_dataset.TrajectoryDataset
assert replay_reverb.trajectory_dataset.__spec__.name == "replay_reverb.trajectory_dataset"
""")


def test_install_leaves_another_reverb_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "reverb", json)
    with pytest.raises(RuntimeError, match="already imported"):
        reverb.install()
    assert sys.modules["reverb"] is json


def test_without_tensorflow_the_datasets_name_the_extra():
    output = run("""
import sys
sys.modules["tensorflow"] = None
import replay_core as rc, replay_reverb as reverb
print(reverb.Table.queue("q", 1, signature=[rc.Field((2,), "int8")]).info.signature)
try:
    reverb.TrajectoryDataset
except ImportError as error:
    print(error)
""")
    assert "[Field((2,), 'int8')]" in output and "replay-core[tf]" in output


BLOCKED_CALLS = """
import sys, threading, traceback
import replay_core as rc
import replay_reverb as reverb
import tensorflow as tf
from tests.reverb.support import wait_until
server = reverb.Server([reverb.Table.queue("full", 1), reverb.Table.queue("empty", 1)])
client = server.localhost_client()
client.insert(0, {"full": 1.0})
dataset = reverb.TrajectoryDataset(client.server_address, "empty", tf.int64, tf.TensorShape([]), 1)
batches = iter(dataset.batch(1))

def write():
    with client.trajectory_writer(1) as writer:
        writer.append(0)
        writer.create_item("full", 1.0, writer.history[-1])
        writer.flush()

def wait_for_stop():
    client.reset("full")  # or the writer's item would be lost with the server
    wait_until(lambda: native.info("full").size)
    server.wait()

def is_waiting_in(table):
    return bool(native.info(table).waiting)

def is_waiting_for_stop():
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident])
    # Not `Thread.start`, whose waits come before the `try`.
    return sum(frame.name == "wait" and frame.filename != threading.__file__ for frame in stack) > 1

def announce(is_waiting):
    wait_until(is_waiting)
    print("waiting", flush=True)

native = rc.connect(client.server_address)
for call, is_waiting in (
    (lambda: next(client.sample("empty")), lambda: is_waiting_in("empty")),
    (write, lambda: is_waiting_in("full")),
    (lambda: next(batches), lambda: is_waiting_in("empty")),
    (wait_for_stop, is_waiting_for_stop),
):
    wait_until(lambda: not is_waiting())
    threading.Thread(target=announce, args=(is_waiting,), daemon=True).start()
    try:
        call()
    except KeyboardInterrupt:
        print("interrupted", flush=True)
"""


@pytest.mark.timeout(240)
def test_ctrl_c_ends_every_wait():
    program = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + BLOCKED_CALLS
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stdout=subprocess.PIPE, text=True) as child:
        try:
            for _ in range(4):
                assert child.stdout.readline() == "waiting\n"
                child.send_signal(signal.SIGINT)
                assert child.stdout.readline() == "interrupted\n"
            assert child.wait(120) == 0
        finally:
            child.kill()
