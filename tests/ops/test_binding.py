"""Where a server listens. Whatever is not loopback is tried in a network namespace, which has nothing else."""

import contextlib
import shutil
import socket
import subprocess
import sys

import pytest

import replay_core as rc
from replay_core.server import binding
from tests.ops.tools import free_port

TABLE = rc.Table("t", 1)
LOOPBACKS = {"127.0.0.1": socket.AF_INET, "::1": socket.AF_INET6}
PRELUDE = """
import socket, replay_core as rc

def serve(host, port=0):
    return rc.Server([rc.Table("t", 1)], host=host, port=port, token="secret")

def answers(address, port):
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        return probe.connect_ex((address, port)) == 0

def refusal(host, port=0):
    try:
        serve(host, port).stop()
    except rc.InvalidInputError as error:
        return error
"""


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def in_namespace(source):
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if shutil.which("unshare") is None or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made here")
    result = subprocess.run([*isolated, sys.executable, "-c", PRELUDE + source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


pytestmark = pytest.mark.skipif(not has_ipv6(), reason="needs IPv6 on loopback")


def test_localhost_is_both_loopback_addresses():
    with rc.Server([TABLE], host="localhost") as server:
        for host in ("localhost", *LOOPBACKS):
            with rc.connect(binding.join(host, server.port), same_host=False) as client:
                assert client.info("t", timeout=30).size == 0


@pytest.mark.parametrize("taken", LOOPBACKS)
def test_localhost_is_refused_if_either_address_has_the_port_taken(taken):
    with rc.Server([TABLE], host=taken) as first, pytest.raises(rc.InvalidInputError, match="the port is in use"):
        rc.Server([TABLE], host="localhost", port=first.port)


def test_a_port_that_is_taken_at_the_last_moment_leaves_no_address_bound(monkeypatch):
    add_port = binding._add_port
    port = free_port()

    def take_and_add(server, address, *rest):
        if address == "::1":
            taken.enter_context(socket.create_server((address, port), family=socket.AF_INET6))
        add_port(server, address, *rest)

    monkeypatch.setattr(binding, "_add_port", take_and_add)
    with contextlib.ExitStack() as taken:
        with pytest.raises(rc.InvalidInputError, match="taken meanwhile"):
            rc.Server([TABLE], host="localhost", port=port)
        socket.create_server(("127.0.0.1", port)).close()


def test_each_wildcard_means_what_it_does_to_the_system():
    source = """
for host, port in [("0.0.0.0", 0), ("::", 7171), ("0.0.0.0", 7171)]:
    with serve(host, port) as server, rc.connect(f"localhost:{server.port}", token="secret") as client:
        print(answers("127.0.0.1", server.port), answers("::1", server.port), client.info("t").size)
with serve("::1", 7171):
    print(refusal("::", 7171))
print(refusal("192.0.2.1"))
"""
    assert in_namespace(source) == [
        "True False 0",
        "True True 0",
        "True False 0",
        "cannot listen on [::]:7171: the port is in use",
        "cannot listen on 192.0.2.1:0: the host is not this one",
    ]
