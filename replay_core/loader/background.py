"""One job at a time on a thread of its own."""

import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

from replay_core.waiting import Patience


class Job:
    def __init__(self, work: Callable[[], Any]) -> None:
        self.work, self.result = work, None
        self.done = threading.Lock()
        self.done.acquire()

    def finish(self, patience: Patience) -> Any:
        """The result, or None if the job failed or outlasts the caller's time. The caller then reads for itself."""
        while not self.done.acquire(timeout=0.1):
            if patience.cancelled() or patience.is_spent():
                return None
        self.done.release()
        return self.result


class Background:
    """The thread starts with the first job, and ends when this object is closed or dropped."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._started = False
        self.close = weakref.finalize(self, self._jobs.put, None)

    def submit(self, work: Callable[[], Any]) -> Job:
        if not self._started:
            self._started = True
            threading.Thread(target=_run, args=(self._jobs,), name="replay-core read-ahead", daemon=True).start()
        job = Job(work)
        self._jobs.put(job)
        return job


def _run(jobs: "queue.SimpleQueue[Job | None]") -> None:
    while (job := jobs.get()) is not None:
        try:
            job.result = job.work()
        except Exception:
            job.result = None  # the consumer meets the same fault in its own call, where it can be raised
        job.done.release()
        del job
