"""What the assistant process does. It takes the kernels last to first, to meet its parent in the middle."""

import os

import filelock

from replay_core.jit import loading
from replay_core.jit.functions import Function
from replay_core.threads import start_thread

# The starts of kernels' names. Those of the first come last in most programs, and few programs import the second.
_FIRST = ("replay_core.writers.env.", "replay_core.engine.steps.")
_LAST = ("replay_core.checkpoint.step", "replay_core.storage.pool.disk", "replay_core.protocol.polling")


def _rank(function: Function) -> int:
    """The lower, the sooner a kernel is compiled."""
    return function.name.startswith(_LAST) - function.name.startswith(_FIRST)


def _end_with_parent() -> None:
    """Exit when standard input closes. The parent writes nothing to it, and it closes however the parent ends."""
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    start_thread("parent", _end_with_parent)
    with open(loading.cache.write_folder / "assistant.lock", "ab") as lock:
        if not filelock.lock_descriptor(lock.fileno(), blocking=False):
            return  # of many actors that start together, one has an assistant
        last_to_first = loading.list_kernels()[::-1]
        for function in sorted(last_to_first, key=_rank):
            loading.cached_code(function)
