"""`serve`, as a real process with real signals."""

import json
import shutil
import signal
import socket
import urllib.request

import numpy as np
import pytest

import replay_core as rc
from tests.ops.test_access import make_identity


def address_of(process):
    line = process.stdout.readline().strip()
    assert line.startswith("127.0.0.1:"), process.stderr.read()
    return line


def test_a_signal_saves_and_the_next_start_restores(spawn, run, tmp_path):
    (tmp_path / "a.toml").write_text("[server]\ncheckpoint_dir = 'saved'\n[tables.t]\nmax_size = 100\n")
    for round_, number in enumerate([signal.SIGTERM, signal.SIGINT]):
        server = spawn("serve", "a.toml")
        with rc.connect(address_of(server)) as client:
            assert client.info("t").size == 5 * round_
            client.insert("t", np.arange(5) + 5 * round_)
        server.send_signal(number)
        complaints = server.communicate(timeout=60)[1]
        assert server.returncode == 0 and "saved " in complaints and "Traceback" not in complaints
    assert json.loads(run("info", "saved", "--json"))["t"]["size"] == 10
    run("export", "saved", "t", "out.npz")
    assert np.load("out.npz")["data"].tolist() == list(range(10))
    assert "needs a server" in run("info", "saved", "--watch", code=2)


def test_a_last_save_that_fails_is_a_failure(spawn, tmp_path):
    server = spawn("serve", "--max-size", 10, "--checkpoint-dir", "saved")
    with rc.connect(address_of(server)) as client:
        client.insert("replay", np.arange(5))
    shutil.rmtree("saved")
    (tmp_path / "saved").write_text("in the way")
    server.terminate()
    complaints = server.communicate(timeout=60)[1]
    assert server.returncode == 1 and "replay-core: error:" in complaints and "Traceback" not in complaints


def test_a_token_from_a_file_or_the_environment_and_metrics(spawn, run, tmp_path, monkeypatch):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    server = spawn("serve", "--max-size", 10, "--token-file", "token", "--metrics-port", 0)
    address = address_of(server)
    assert "token" in run("info", address, code=4)
    assert "replay" in run("info", address, "--token-file", "token")
    monkeypatch.setenv("REPLAY_CORE_TOKEN", "sesame")
    assert "replay" in run("info", address)
    url = next(line for line in server.stderr if line.startswith("metrics at")).split()[-1]
    assert url.startswith("http://127.0.0.1:")
    request = urllib.request.Request(url, headers={"Authorization": "Bearer sesame"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as page:
        assert b'table="replay"' in page.read()
    server.terminate()
    assert "sesame" not in "".join(server.communicate(timeout=60)) and server.returncode == 0


def test_tls(spawn, run, tmp_path):
    identity = make_identity(tmp_path)
    server = spawn("serve", "--max-size", 10, "--tls-cert", identity["tls_cert"], "--tls-key", identity["tls_key"])
    address = address_of(server)
    assert "replay" in run("info", address, "--tls-ca", identity["tls_cert"])
    assert address in run("info", address, "--connect-timeout", 0.5, code=3)


def test_a_port_that_is_taken(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert str(port) in run("serve", "--max-size", 10, "--port", port, code=2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "or --max-size"),
        ("absent.toml", "cannot read absent.toml"),
        ("a.toml --max-size 3", "--max-size is for one table"),
        ("--max-size 0", "max_size must be"),
        ("--max-size 9 --limiter min_size(10)", "needs 10 items"),
        ("--max-size 9 --token-file empty", "is empty"),
        ("--max-size 9 --tls-cert empty", "tls_key"),
        ("--max-size 9 --token sesame", "unrecognized arguments"),
    ],
)
def test_mistakes(run, tmp_path, arguments, cause):
    (tmp_path / "empty").write_text("\n")
    assert cause in run("serve", *arguments.split(), code=2)
