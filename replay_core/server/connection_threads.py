"""A thread for each connection, also in a process that is out of threads or memory for a while."""

import _thread
import contextlib
import threading
import time
from collections.abc import Callable

from replay_core.errors import log

MAX_CONNECTIONS = 4096  # of each kind
RETRY_SECONDS = 0.25
_ATTEMPTS_BETWEEN_NOTICES = 40


def start_connection(work: Callable[[], object], stopped: threading.Event) -> bool:
    """Block until `work` runs on a thread of its own. Returns False if `stopped` is set first; it never runs then.

    The threads are daemons, or the interpreter could not exit while a client is connected.
    """
    unclaimed = [work]
    claimed = threading.Event()

    def run() -> None:
        try:
            own = unclaimed.pop()
        except IndexError:  # another attempt came first
            return
        claimed.set()
        own()

    def launch() -> None:
        """Start the thread, from one that can be spared: `start` never returns if the new one finds no memory."""
        with contextlib.suppress(RuntimeError, MemoryError):
            threading.Thread(target=run, name="replay-core connection", daemon=True).start()

    attempts = 0
    while unclaimed and not stopped.is_set():
        with contextlib.suppress(MemoryError):
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(launch, ())
            claimed.wait(RETRY_SECONDS)
            attempts += 1
            if unclaimed and attempts % _ATTEMPTS_BETWEEN_NOTICES == 4:
                log.warning("new connections wait, since no thread will start: raise the limit on threads or memory")
    try:
        unclaimed.pop()
    except IndexError:
        return True
    return False


def keep_running(step: Callable[[], None], stopped: threading.Event) -> None:
    """Repeat a listener's step. A lack of memory, threads or descriptors may pass, so none of them ends it."""
    while not stopped.is_set():
        try:
            step()
        except Exception as error:
            try:
                time.sleep(2 * RETRY_SECONDS)
                if not stopped.is_set():
                    log.warning("cannot take connections for now: %r", error)
            except MemoryError:
                continue
