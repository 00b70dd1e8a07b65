"""What replay-core does to gRPC's settings, which belong to the whole process."""

import os

import pytest

import replay_core as rc
from tests.core.support import run_python
from tests.ops.test_access import make_identity

ENVIRONMENT = """
import os
before = dict(os.environ)
import replay_core as rc
with rc.Server([rc.Table("t", 1)]) as server, rc.connect(server.address, same_host=False) as client:
    client.info()
    print({name for name, _ in before.items() ^ os.environ.items() if name.startswith("GRPC")})
"""
# With fork support on, gRPC stops its threads for a fork and starts them again in the child.
THREADS_IN_A_CHILD = """
import os, sys, grpc, replay_core as rc
rc.Server
if sys.argv[2] == "ours":
    user = rc.connect(sys.argv[1], same_host=False)
    user.info()
elif sys.argv[2] != "theirs":
    user = rc.Server([rc.Table("t", 1)], tls_cert=sys.argv[2] + "/cert.pem", tls_key=sys.argv[2] + "/key.pem")
else:
    user = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
if os.fork() == 0:
    print(len(os.listdir("/proc/self/task")), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("GRPC_")]:
        monkeypatch.delenv(name)


def threads_in_a_child(first_user):
    with rc.Server([rc.Table("t", 1)]) as server:
        return int(run_python(THREADS_IN_A_CHILD, server.address, first_user))


@pytest.mark.parametrize("chosen", [None, "1"])
def test_the_environment_stays_as_it_was(monkeypatch, chosen):
    if chosen is not None:
        monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", chosen)
    assert run_python(ENVIRONMENT) == "set()\n"


def test_importing_leaves_fork_support_to_other_users_of_grpc():
    assert threads_in_a_child("theirs") > 1


def test_no_thread_of_grpc_runs_in_the_child_of_a_client():
    assert threads_in_a_child("ours") == 1


def test_no_thread_of_grpc_runs_in_the_child_of_a_server_with_tls(tmp_path):
    make_identity(tmp_path)
    assert threads_in_a_child(str(tmp_path)) == 1
