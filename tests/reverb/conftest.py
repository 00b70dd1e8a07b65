import sys

import pytest

import replay_core as rc
import replay_reverb
from replay_reverb import _install


@pytest.fixture
def requests(monkeypatch):
    """The size of each draw that a server admits."""
    sizes = []
    sample = rc.Client.sample

    def counting(self, name, batch_size, **options):
        batch = sample(self, name, batch_size, **options)
        sizes.append(batch_size)
        return batch

    monkeypatch.setattr(rc.Client, "sample", counting)
    return sizes


@pytest.fixture
def uninstalled(monkeypatch):
    """The process as it is before `install()`, to which it returns after the test."""
    monkeypatch.setattr(_install, "_may_warn", True)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    yield
    replay_reverb.install(fresh_pipelines=False)
    for name in [name for name in sys.modules if name.partition(".")[0] == "reverb"]:
        del sys.modules[name]


@pytest.fixture
def installed(uninstalled):
    replay_reverb.install()


@pytest.fixture(autouse=True)
def shared_clients_dropped():
    """Datasets and ops keep their clients, and so their sockets, until the process ends."""
    yield
    if ops := sys.modules.get("replay_reverb._tensorflow"):
        ops._shared_client.cache_clear()
