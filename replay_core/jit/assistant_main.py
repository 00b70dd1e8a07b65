"""What the assistant process does. It takes the kernels last to first, to meet its parent in the middle."""

import os

import filelock

from replay_core.jit import loading


def main() -> None:
    parent = os.getppid()
    with open(loading.cache.write_folder / "assistant.lock", "ab") as lock:
        if not filelock.lock_descriptor(lock.fileno(), blocking=False):
            return  # of many actors that start together, one has an assistant
        for function in reversed(loading.list_kernels()):
            if os.getppid() != parent:
                return
            loading.cached_code(function)
