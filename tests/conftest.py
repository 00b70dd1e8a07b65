"""Fixtures that run one test against every way of reaching the engine."""

import contextlib
import signal

import pytest

import replay_core as rc
from replay_core.jit.loading import import_all_kernels


def pytest_sessionstart():
    """With a warm cache, no process that a test starts spends its time compiling, or says so."""
    import_all_kernels()


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell starts background jobs with Ctrl-C ignored, and Ray Tune leaves a handler that swallows the next one."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


class Services:
    """Starts services of one kind, and closes them after the test."""

    def __init__(self, kind, stack):
        self.kind, self._stack = kind, stack

    def __call__(self, *tables):
        """A client of a new service with these tables."""
        if self.kind == "embedded":
            return self._stack.enter_context(rc.local(tables))
        server = self._stack.enter_context(rc.Server(tables))
        return self._connect(server.address)

    def another(self, client):
        """A second client of the same service. An embedded service has only the one."""
        return client if client.address is None else self._connect(client.address)

    def _connect(self, address):
        return self._stack.enter_context(rc.connect(address, same_host=self.kind == "socket", connect_timeout=20))


@pytest.fixture(params=["embedded", "grpc", "socket"])
def serve(request):
    with contextlib.ExitStack() as stack:
        yield Services(request.param, stack)


@pytest.fixture(params=["embedded", "grpc"])
def serve_both(request):
    """For slow tests of code that lies above the transport."""
    with contextlib.ExitStack() as stack:
        yield Services(request.param, stack)
