"""Real signals: Ctrl-C at random moments, and saving on SIGTERM."""

import signal
import subprocess
import sys

import pytest

import replay_core as rc
from tests.core.support import LONG, run_python

CTRL_C_AT_RANDOM = """
import collections, faulthandler, random, signal, sys, threading, traceback
import numpy as np, replay_core as rc

tables = [rc.Table.queue("q", 8), rc.Table("steps", 10**6), rc.Table("busy", 100)]
if sys.argv[1] == "embedded":
    client = rc.local(tables)
else:
    client = rc.connect(rc.Server(tables).address, same_host=sys.argv[1] == "socket")
stop, armed = threading.Event(), False

def produce():
    count = 0
    while not stop.is_set():
        try:
            client.insert("q", np.array([count]), timeout=0.1)
            count += 1
        except rc.WaitTimeoutError:
            pass

def keep_busy():
    while not stop.wait(0.001):
        client.insert("busy", np.arange(4))
        client.sample("busy", 4)

def ctrl_c(*_):
    if armed:
        raise KeyboardInterrupt

def may_be_at_return(interrupt):
    # Python 3.10 handles signals after every call, so also between the hand-over and the store of its batch.
    frames = {frame.name for frame in traceback.extract_tb(interrupt.__traceback__)}
    return sys.version_info < (3, 11) and frames <= {"<module>", "__next__", "ctrl_c"}

loader = client.loader("q", 2, prefetch=True)
writer = client.env_writer({"steps": rc.Transitions()}, autoreset="disabled")
writer.reset(-2)
writer.step(-2, -1, 0.0, False, False)
threads = [threading.Thread(target=target) for target in (produce, keep_busy)]
for thread in threads:
    thread.start()
batches, accepted, time = [next(loader)], [], 0
signal.signal(signal.SIGALRM, ctrl_c)
sys.unraisablehook = lambda each: each.exc_type is KeyboardInterrupt or sys.__unraisablehook__(each)
faulthandler.dump_traceback_later(240, exit=True)
writer.reset(time)  # on a busy machine, every later step may be interrupted
writer.step(time, time + 1, 0.0, False, False)
rng, excused = random.Random(0), collections.Counter()
for _ in range(150):
    time += 10
    writer.reset(time)
    try:
        armed = True
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 5e-3), 1.0)  # repeats: a finalizer may swallow one
        while True:
            batches += (loader.__next__(),)
            writer.step(time, time + 1, 0.0, False, False)
            accepted.append(time)
            time += 1
    except KeyboardInterrupt as interrupt:
        armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        excused[len(batches)] += may_be_at_return(interrupt)
stop.set()
for thread in threads:
    thread.join()
writer.close()
due = 0
for index, batch in enumerate(batches):
    first, second = batch.data.tolist()
    assert 0 <= first - due <= 2 * excused[index] and second == first + 1, "the queue lost or repeated an item"
    due = second + 1
data = client.get("steps", client.keys("steps")).data
assert set(accepted) <= set(data["action"].tolist()) and len(set(data["action"].tolist())) == len(data["action"])
assert (data["obs"] == data["action"]).all() and (data["next_obs"] == data["obs"] + 1).all()
print("done")
"""


@pytest.mark.parametrize("kind", ["embedded", "socket", "grpc"])
def test_ctrl_c_at_random_moments_beside_other_threads(kind):
    assert run_python(CTRL_C_AT_RANDOM, kind) == "done\n"


BUSY_LOOP = """
import itertools, signal, sys
import numpy as np, replay_core as rc

client = rc.local([rc.Table("t", 1000)])
{setup}
writer = client.env_writer({{"t": rc.Transitions()}}, autoreset="disabled")
writer.reset(0)
for time in itertools.count():
    writer.step(time, time + 1, 0.0, False, False)
    client.sample("t", 64)
    if time == 20:
        print("running", flush=True)
"""


def terminate_busy_loop(setup, folder):
    command = [sys.executable, "-c", BUSY_LOOP.format(setup=setup), str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "running\n"
            process.terminate()
            _, errors = process.communicate(timeout=LONG)
        finally:
            process.kill()
    return process.returncode, errors


@pytest.mark.parametrize(
    ("earlier", "code"), [("", -signal.SIGTERM), ("signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))\n", 7)]
)
def test_sigterm_saves_and_then_takes_its_course(tmp_path, earlier, code):
    assert terminate_busy_loop(earlier + "client.checkpoint_on_signal(path=sys.argv[1])", tmp_path) == (code, "")
    with rc.open_checkpoint(tmp_path) as saved:
        assert saved.info("t").num_inserted > 20


@pytest.mark.parametrize("owner", ["client", "other"])
def test_sigterm_saves_the_tables_that_a_client_has_taken_over(tmp_path, owner):
    setup = f"other = rc.local([rc.Table('t', 77)])\n{owner}.checkpoint_on_signal(path=sys.argv[1])\n"
    assert terminate_busy_loop(setup + "client.take_over(other)", tmp_path) == (-signal.SIGTERM, "")
    with rc.open_checkpoint(tmp_path) as saved:
        assert saved.info("t").max_size == 77


def test_a_checkpoint_in_a_handler_saves_or_names_the_cure_wherever_the_signal_lands(tmp_path):
    outcomes = set()

    def handler(*_):
        sys.setprofile(None)
        try:
            client.checkpoint(tmp_path, timeout=LONG)
            outcomes.add("saved")
        except rc.ReentrantCallError as error:
            assert "checkpoint_on_signal" in str(error)
            outcomes.add("refused")
        sys.setprofile(send_signal)

    def send_signal(frame, event, argument):
        name = frame.f_code.co_filename
        if event == "call" and name.startswith(rc.__path__[0]) and not name.endswith("gate.py"):
            signal.raise_signal(signal.SIGUSR1)

    with rc.local([rc.Table("t", 10)]) as client:
        writer = client.env_writer({"t": rc.Transitions()}, autoreset="disabled")
        writer.reset(0)
        writer.step(0, 1, 0.0, False, False)
        client.sample("t", 1)
        earlier = signal.signal(signal.SIGUSR1, handler)
        sys.setprofile(send_signal)
        try:
            writer.step(1, 2, 0.0, False, False)
            client.sample("t", 1)
        finally:
            sys.setprofile(None)
            signal.signal(signal.SIGUSR1, earlier)
        assert client.info("t").size == 2
    assert outcomes == {"saved", "refused"}


def test_checkpoint_on_signal_refuses_at_once_what_could_not_work(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with rc.local([rc.Table("t", 10)]) as client:
        with pytest.raises(rc.CheckpointError, match="checkpoint_dir"):
            client.checkpoint_on_signal()
        with pytest.raises(rc.InvalidInputError, match="a signal is given as"):
            client.checkpoint_on_signal(signal.SIGTERM, "SIGINT", path=tmp_path)
        with pytest.raises(rc.InvalidInputError, match="SIGKILL cannot be handled"):
            client.checkpoint_on_signal(signal.SIGKILL, path=tmp_path)
    assert signal.getsignal(signal.SIGTERM) is before
