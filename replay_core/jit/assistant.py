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
    """Start the assistant, where there is a second core for it."""
    has_python = sys.executable and not getattr(sys, "frozen", False)
    if not has_python or _usable_cores() < 2:
        return
    with contextlib.suppress(OSError, NoThreadError):
        command = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)]
        nothing = subprocess.DEVNULL
        process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=nothing, stderr=nothing)
        assert process.stdin is not None
        if hasattr(os, "register_at_fork"):  # the assistant ends when this pipe closes, so no child may hold it open
            os.register_at_fork(after_in_child=process.stdin.close)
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
