"""A process that ends without `close` delivers what its writers and loaders hold, or fails its exit code."""

import subprocess
import sys
import time

import pytest

import replay_core as rc
from tests.core.support import LONG, numbers, priorities

pytestmark = pytest.mark.slow

ACTOR = """
import math, multiprocessing, sys, threading, replay_core as rc

kept = []

def act(address, keep):
    client = rc.connect(address)
    writer = client.env_writer({"steps": rc.Transitions(3)}, autoreset="disabled", flush_interval=math.inf)
    writer.reset(0)
    for step in range(50):
        writer.step(step, step, 0.0, False, False)
    loader = client.loader("t", 1, max_lag=1)
    loader.update_priorities(client.keys("t"), [7])
    writer.step(50, 50, 0.0, False, False)
    if keep:
        kept.extend([writer, loader])

def act_later(address, keep):
    writer = rc.connect(address).trajectory_writer(1)
    def outlive():
        threading.main_thread().join()
        writer.append(0)
        act(address, keep)
    threading.Thread(target=outlive).start()

if __name__ == "__main__":
    address, method, how, keep = sys.argv[1:]
    context = multiprocessing.get_context(method)
    if how == "pool":
        with context.Pool(1) as pool:
            pool.apply(act, (address, keep))
    else:
        process = context.Process(target=act_later if how == "thread" else act, args=(address, keep))
        process.start()
        process.join()
        sys.exit(process.exitcode)
"""


def run_script(folder, source, *arguments):
    (folder / "script.py").write_text(source)
    command = [sys.executable, str(folder / "script.py"), *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def outcome(process):
    output, errors = process.communicate(timeout=LONG)
    return process.returncode, output, errors


@pytest.mark.parametrize(
    ("method", "how", "keep"),
    [
        ("fork", "process", ""),
        ("fork", "process", "keep"),
        ("spawn", "process", ""),
        ("forkserver", "process", "keep"),
        ("fork", "thread", "keep"),
        ("fork", "pool", ""),
        ("fork", "pool", "keep"),
        ("spawn", "pool", "keep"),
    ],
)
def test_a_child_that_returns_delivers_its_steps_and_updates(tmp_path, method, how, keep):
    tables = [rc.Table("steps", 100), rc.Table("t", 1, sampler=rc.Prioritized())]
    with rc.Server(tables) as server, rc.connect(server.address) as client:
        keys = client.insert("t", numbers(1))
        assert outcome(run_script(tmp_path, ACTOR, server.address, method, how, keep)) == (0, "", "")
        assert (client.info("steps").size, priorities(client, keys)) == (51, [7])


WRITER = """
import atexit, multiprocessing, sys
atexit.register(print, "the other hooks ran")
import numpy as np, replay_core as rc
from replay_core import exiting

exiting.PATIENCE_SECONDS = float(sys.argv[3])

def write(address, kind):
    global writer
    if kind == "reverb":
        import replay_reverb
        writer = replay_reverb.Client(address).trajectory_writer(1)
        for step in range(8):
            writer.append({"x": np.float32(step)})
            writer.create_item("q", 1.0, {"x": writer.history["x"][-1]})
    elif kind == "trajectory":
        writer = rc.connect(address).trajectory_writer(1)
        for step in range(8):
            writer.append({"x": step})
            writer.create_item("q", {"x": writer.history["x"][-1]})
    else:
        writer = rc.connect(address).env_writer({"q": rc.Transitions()}, autoreset="disabled")
        writer.reset(0)
        for step in range(8):
            writer.step(step, step, 0.0, False, False)
    if kind == "dropped":
        del writer
    elif kind == "sys.exit":
        with writer:
            sys.exit()

if sys.argv[2] == "forked":
    process = multiprocessing.get_context("fork").Process(target=write, args=sys.argv[1:3])
    process.start()
    process.join()
    sys.exit(process.exitcode)
write(*sys.argv[1:3])
"""


@pytest.mark.parametrize("kind", ["env", "trajectory", "reverb", "dropped", "sys.exit"])
def test_an_exit_waits_for_as_long_as_a_consumer_reads(tmp_path, kind):
    with rc.Server([rc.Table.queue("q", 2)]) as server, rc.connect(server.address) as client:
        actor = run_script(tmp_path, WRITER, server.address, kind, str(LONG))
        for _ in range(4):
            client.sample("q", 2, timeout=LONG)
            time.sleep(0.4)  # a training step
        assert outcome(actor) == (0, "the other hooks ran\n", "")


@pytest.mark.parametrize("kind", ["env", "dropped", "forked"])
def test_items_that_no_one_makes_room_for_fail_the_exit_code(tmp_path, kind):
    with rc.Server([rc.Table.queue("q", 2)]) as server:
        code, output, errors = outcome(run_script(tmp_path, WRITER, server.address, kind, "0.5"))
    assert (code, output) == (120, "the other hooks ran\n")
    assert "has lost items" in errors and "6 items are unconfirmed" in errors


def test_an_exit_passes_a_ratio_that_no_one_samples_under(tmp_path):
    tables = [rc.Table("q", 100, limiter=rc.SampleToInsertRatio(1, 1, 1))]
    with rc.Server(tables) as server, rc.connect(server.address) as client:
        client.insert("q", {"x": [0] * 10})
        assert not client.can_insert("q")
        assert outcome(run_script(tmp_path, WRITER, server.address, "trajectory", str(LONG)))[0] == 0
        assert client.info("q").size == 18


FAULTY = """
import sys, replay_core as rc
from replay_core import exiting

exiting.PATIENCE_SECONDS = 0.5
server = rc.Server([rc.Table("t", 10, sampler=rc.Prioritized())])
client = rc.connect(server.address)
if sys.argv[1] == "loader":
    loader = client.loader("t", 1)
    loader.update_priorities(client.insert("t", [0]), [2])
    server.stop()
elif sys.argv[1] == "flushed":
    writer = client.env_writer({"t": rc.Steps()}, autoreset="disabled")
    writer.reset(0)
    writer.step(0, 1, 0.0, False, False)
    writer.flush()
    server.stop()
else:
    writer = client.env_writer({"t": rc.Transitions()}, autoreset="disabled", priority=lambda items: 1 / 0)
    writer.reset(0)
    writer.step(0, 1, 0.0, False, False)
if sys.argv[1] == "caught":
    try:
        writer.flush()
    except ZeroDivisionError:
        pass
"""


@pytest.mark.parametrize(
    ("case", "code", "message"),
    [("loader", 120, "unreachable"), ("writer", 120, "by zero"), ("caught", 0, ""), ("flushed", 0, "")],
)
def test_a_loss_that_no_call_has_raised_fails_the_exit_code(tmp_path, case, code, message):
    ended, _, errors = outcome(run_script(tmp_path, FAULTY, case))
    assert ended == code and message in errors
