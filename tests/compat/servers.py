"""Servers of another version, in a process of their own. `SERVER_TREE` names that version's source tree."""

import contextlib
import os

import pytest

import replay_core as rc
from tests.compat.processes import Process, source_tree

_running = {}  # in the servers' process, by address


def start(tables, **options):
    server = rc.Server(tables, **options)
    _running[server.address] = server
    return server.address


def stop(address, checkpoint=False):
    if address in _running:
        _running.pop(address).stop(checkpoint=checkpoint)


class OtherVersion:
    """Starts servers and connects to them, and closes both after the test."""

    def __init__(self, process, same_host, stack):
        self.same_host = same_host
        self._process = process
        self._stack = stack

    def start(self, *tables, **options):
        address = self._process.call("tests.compat.servers:start", tables, **options)
        self._stack.callback(self.stop, address)
        return address

    def stop(self, address, checkpoint=False):
        self._process.call("tests.compat.servers:stop", address, checkpoint)

    def connect(self, address, **options):
        return self._stack.enter_context(rc.connect(address, same_host=self.same_host, **options))

    def serve(self, *tables, **options):
        return self.connect(self.start(*tables, **options))


@pytest.fixture(scope="session")
def server_process():
    with Process(os.environ["SERVER_TREE"]) as process:
        assert process.call("tests.compat.processes:source_tree") != source_tree(), "both ends are the same version"
        yield process


@pytest.fixture(params=["grpc", "same-host"])
def other(request, server_process):
    with contextlib.ExitStack() as stack:
        yield OtherVersion(server_process, request.param == "same-host", stack)
