"""The commands that talk to a service."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import replay_core as rc
from replay_core.cli.config import make_table
from tests.core.support import eventually
from tests.datasets.support import assert_same_tables, contents, flat, make_episodes, online, save, without

TABLE = rc.Table("t", 20, sampler=rc.Prioritized(0.5), limiter=rc.SampleToInsertRatio(2, 10, 50))


@pytest.fixture
def client():
    with rc.Server([TABLE]) as server, rc.connect(server.address) as client:
        yield client


def test_help_and_version(run):
    assert "exit codes" in run("--help")
    for command in ("serve", "info", "load", "export", "checkpoint", "compile"):
        assert f"  replay-core {command}" in run(command, "--help")
    assert "COMMAND" in run(code=2)
    script = Path(sys.executable).with_name("replay-core")
    assert subprocess.check_output([script, "--version"], text=True) == f"replay-core {rc.__version__}\n"


def test_info_tells_counts_fields_and_what_is_blocked(run, client):
    client.insert("t", {"obs": np.ones((3, 4), np.float32), "\x1b[2J": np.ones(3)})

    def sample():
        with contextlib.suppress(rc.ReplayError):
            client.sample("t", 8)

    threading.Thread(target=sample, daemon=True).start()
    eventually(lambda: client.info("t").waiting)
    text = run("info", client.address)
    assert "leases" not in text
    assert text.splitlines()[1].split()[:3] == ["t", "3", "20"]
    assert "obs: float32 (4,)" in text and "blocked: sample(8)" in text and "\x1b" not in text
    told = json.loads(run("info", client.address, "--json", "--table", "t"))["t"]
    assert told["size"] == 3 and told["signature"]["obs"] == {"dtype": "float32", "shape": [4]}
    assert make_table({key: told[key] for key in ("name", "max_size", "sampler", "remover", "limiter")}) == TABLE


def test_info_counts_leases(run):
    with rc.Server([rc.Table.queue("q", 9)]) as server, rc.connect(server.address) as client:
        client.insert("q", np.arange(9))
        client.sample("q", 2, lease=600)
        client.sample("q", 3, lease=0.01)
        eventually(lambda: client.info("q").num_expired)
        assert "leases: 2 items are out, 3 have expired" in run("info", server.address)
        told = json.loads(run("info", server.address, "--json"))["q"]
        assert (told["leased"], told["num_expired"]) == (2, 3)


def test_watch_shows_rates_until_ctrl_c(spawn, client):
    watches = [spawn("info", client.address, "--watch", "--interval", 0.1, *more) for more in ([], ["--json"])]
    assert "INSERTS/S" in watches[0].stdout.readline() + watches[0].stdout.readline()
    assert "inserts_per_second" not in watches[1].stdout.readline()
    client.insert("t", np.arange(10))
    frame = next(table for line in watches[1].stdout if (table := json.loads(line)["t"])["size"])
    assert 0 < frame["inserts_per_second"] <= 100 and frame["samples_per_second"] == 0
    watches[0].send_signal(signal.SIGINT)
    watches[1].stdout.close()  # as `head` does
    assert [(each.wait(60), each.stderr.read()) for each in watches] == [(0, "")] * 2


def test_load_and_export(run, client):
    save(Path("a.hdf5"), {**without(data := flat(make_episodes()), "rewards"), "infos": {"score": data["rewards"]}})
    load = ["load", client.address, "t", "a.hdf5", "--item", "transitions(n_step=2, gamma=0.5)"]
    assert "--field reward=..." in run(*load, code=2)
    load += ["--field", "reward=infos/score"]
    assert run(*load) == "loaded 11 items into t\n"
    assert_same_tables(client, online(make_episodes(), rc.Transitions(2, 0.5)))
    assert "with --evict" in run(*load, code=2)
    assert run("export", client.address, "t", "out.parquet") == "exported 11 items to out.parquet\n"
    run("load", client.address, "t", "out.parquet", "--evict", "--priorities", 3)
    assert contents(client).info.priority.tolist() == [1] * 9 + [3] * 11


def test_load_compresses(run, client):
    np.savez("a.npz", image=np.ones((4, 64, 64), np.uint8), depth=np.ones((4, 1000)))
    assert "PATH=CODEC" in run("load", client.address, "t", "a.npz", "--compress", "jpeg", code=2)
    run("load", client.address, "t", "a.npz", "--compress", "image=jpeg(quality=80)", "--compress", "depth=zstd")
    assert client.info("t").bytes < 4000 and contents(client).data["depth"].all()


def test_load_takes_a_time_limit(run, client):
    save(Path("a.npz"), without(flat(make_episodes([3, 3], [False, False])), "timeouts", "next_observations"))
    load = ["load", client.address, "t", "a.npz", "--item", "episodes"]
    assert "--max-episode-steps" in run(*load, code=2)
    assert "loaded 2 items" in run(*load, "--max-episode-steps", 3)


def test_several_addresses_are_shards(run):
    np.savez("a.npz", x=np.arange(30), p=np.arange(30.0))
    with rc.Server([TABLE], checkpoint_dir="one") as one, rc.Server([TABLE], checkpoint_dir="two") as two:
        run("load", one.address, two.address, "t", "a.npz", "--priorities", "p")
        assert json.loads(run("info", f"{one.address},{two.address}", "--json"))["t"]["size"] == 30
        assert "30 items" in run("export", one.address, two.address, "t", "b.npz")
        paths = run("checkpoint", one.address, two.address).splitlines()
    sizes = [json.loads(run("info", path, "--json"))["t"]["size"] for path in paths]
    assert len(sizes) == 2 and sum(sizes) == 30 and min(sizes) > 0


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("info @ --table u", 2, "no table 'u'"),
        ("info nowhere", 2, "not an address"),
        ("info .", 1, "checkpoint"),
        ("info @ --timeout -1", 2, "above 0"),
        ("checkpoint @", 1, "--checkpoint-dir"),
        ("load @ t absent.npz", 2, "absent.npz"),
        ("load @ t a.npz --item transitions(nstep=3)", 2, "did you mean 'n_step'"),
        ("load @ t a.npz --item sequences", 2, "length"),
        ("load @ t a.npz --field a=x --field a=y", 2, "each name once"),
        ("export @ t out.csv", 2, "must end in"),
        ("export @ t no/out.npz", 2, "no folder"),
    ],
)
def test_a_mistake_is_one_line_and_an_exit_code(run, client, arguments, code, cause):
    assert cause in run(*arguments.replace("@", client.address).split(), code=code).splitlines()[-1]


def test_a_server_that_is_away(run, spawn):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert address in run("info", address, "--connect-timeout", 0.3, code=3)
        reserved.listen()
        waiting = spawn("info", address, "--connect-timeout", 300)
        with reserved.accept()[0]:
            waiting.send_signal(signal.SIGINT)
            assert (waiting.wait(60), waiting.stderr.read()) == (130, "replay-core: interrupted\n")
