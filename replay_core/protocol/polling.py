"""Waiting on a socket without going to sleep. Linux only."""

from replay_core.jit import kernel
from replay_core.jit.system import is_readable, monotonic_ns, yield_thread


@kernel
def poll_until(descriptor: int, deadline_ns: int) -> None:
    """Return when there is something to read, or at the deadline. Any other thread that can run goes first."""
    while not is_readable(descriptor):
        yield_thread()
        if monotonic_ns() >= deadline_ns:
            return
