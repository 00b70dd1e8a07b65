"""Ray reads its settings when it is imported, so no module here imports it, or RLlib, at its top."""

import contextlib

import pytest

from tests.ray.loopback import loopback_environment


@pytest.fixture(scope="module", autouse=True)
def loopback_only(tmp_path_factory):
    """All modules share one home, since Ray keeps its token there and goes on asking for it in this process."""
    home = tmp_path_factory.getbasetemp() / "ray-home"
    home.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in loopback_environment(home).items():
            patch.setenv(name, value)
        from ray._private import ray_constants

        assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before its loopback settings were made"
        yield


@pytest.fixture(scope="module")
def ray(loopback_only):
    """Ray, joined to a new cluster of one node."""
    import ray

    ray.init(address="local", num_cpus=3, num_gpus=0, include_dashboard=False, object_store_memory=2**27)
    yield ray
    ray.shutdown()


@pytest.fixture
def build():
    with contextlib.ExitStack() as stack:

        def built(config):
            algo = config.build_algo()
            stack.callback(algo.stop)
            return algo

        yield built
