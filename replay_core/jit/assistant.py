"""A second process that compiles the package's kernels into the cache, while the first compiles what it imports.

The first process never waits for it, and compiles whatever it does not find. So an assistant that fails costs
only time. `assistant_main.py` is what it runs.
"""

import atexit
import contextlib
import functools
import os
import subprocess
import sys

from replay_core.threads import NoThreadError, start_thread

# It imports from where this process does, which need not include the working folder.
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from replay_core.jit.assistant_main import main; main()"


@functools.cache
def start_once() -> None:
    has_python = sys.executable and not getattr(sys, "frozen", False)
    if not has_python or _usable_cores() < 2:
        return
    with contextlib.suppress(OSError, NoThreadError):
        command = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)]
        nothing = subprocess.DEVNULL
        process = subprocess.Popen(command, stdin=nothing, stdout=nothing, stderr=nothing)
        atexit.register(_stop, process, os.getpid())
        start_thread("compiler", process.wait)  # or it would stay a zombie


def _usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _stop(process: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:  # a forked child inherits exit handlers
        process.kill()
        process.wait()
