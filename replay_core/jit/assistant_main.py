"""What the assistant process does. It takes the kernels last to first, to meet its parent in the middle."""

import os

import filelock

from replay_core.jit import loading
from replay_core.jit.functions import Function
from replay_core.threads import start_thread


def _is_for_steps(function: Function) -> bool:
    """These come last, since a program imports them only once it writes `Steps`."""
    return function.name.startswith(("replay_core.engine.steps.", "replay_core.checkpoint.step"))


def _end_with_parent() -> None:
    """The parent writes nothing to standard input, and the system closes it however the parent ends."""
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    start_thread("parent", _end_with_parent)
    with open(loading.cache.write_folder / "assistant.lock", "ab") as lock:
        if not filelock.lock_descriptor(lock.fileno(), blocking=False):
            return  # of many actors that start together, one has an assistant
        last_to_first = loading.list_kernels()[::-1]
        for function in sorted(last_to_first, key=_is_for_steps):
            loading.cached_code(function)
