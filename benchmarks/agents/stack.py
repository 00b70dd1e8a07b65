"""Prepares a process for Acme 0.4 and TF-Agents. Neither library's source is changed."""

import logging
import os
import sys
import types
import warnings
from unittest import mock

MODULES = ("replay_reverb", "reverb")


def prepare(module):
    """Makes `import reverb` give that module. Call it before importing an agent."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    warnings.simplefilter("ignore")
    logging.getLogger("tensorflow").addFilter(lambda record: record.levelno >= logging.ERROR)
    if module == "replay_reverb":
        import replay_reverb

        replay_reverb.install()
    else:
        _accept_signature_timeout()
    sys.modules["launchpad"] = mock.MagicMock()  # only distributed agents use it
    _restore_jax_names()


def _accept_signature_timeout():
    """Acme 0.4 passes `trajectory_writer` an argument that Reverb has since dropped."""
    import reverb

    open_writer = reverb.Client.trajectory_writer

    def trajectory_writer(client, *args, get_signature_timeout_ms=None, **options):
        return open_writer(client, *args, **options)

    reverb.Client.trajectory_writer = trajectory_writer


def _restore_jax_names():
    """Acme 0.4 uses names that JAX has since dropped."""
    import jax

    jax.tree_multimap = jax.tree_util.tree_map
    jax.numpy.DeviceArray = jax.Array
    jax.xla = types.SimpleNamespace(Device=jax.Device, DeviceArray=jax.Array)
    jax.pxla = types.SimpleNamespace(ShardedDeviceArray=jax.Array)
