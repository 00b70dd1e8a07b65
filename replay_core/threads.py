"""Work on other threads, which is done on the caller's where none can be had."""

import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from replay_core.errors import OutOfMemoryError
from replay_core.gate import gated

Result = TypeVar("Result")


class NoThreadError(OutOfMemoryError):
    """The process is at its limit of threads or memory, or is exiting on a Python that starts no thread then."""


class Task(Generic[Result]):
    """A call, and in time its outcome."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work: Any = work
        self._result: Any = None
        self.error: BaseException | None = None
        self.done = threading.Event()

    def run(self, before_done: Callable[[], object] | None = None) -> None:
        try:
            self._result = self._work()
        except BaseException as error:
            self.error = error
        self._work = None
        if before_done is not None:
            before_done()
        self.done.set()

    def run_here(self) -> None:
        """`run` for a user's thread, where Ctrl-C is raised at once instead of being kept as the outcome."""
        self.run()
        if self.error is not None and not isinstance(self.error, Exception):
            raise self.error

    def result(self) -> Result:
        """Return or raise the outcome, once the task is `done`."""
        if self.error is not None:
            raise self.error
        return self._result  # type: ignore[no-any-return]


@gated
def start_thread(name: str, target: Callable[..., object], *arguments: Any, daemon: bool = True) -> threading.Thread:
    """Start a named thread, or raise `NoThreadError`."""
    thread = threading.Thread(target=target, args=arguments, name=f"replay-core {name}", daemon=daemon)
    try:
        thread.start()
    except (RuntimeError, MemoryError) as error:
        raise NoThreadError(f"cannot start the {name} thread: {error}") from None
    return thread


class Workers:
    """As many threads as there are tasks at once. They end when this object is closed or dropped."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._tasks: queue.SimpleQueue[Task[Any] | None] = queue.SimpleQueue()
        self._idle: list[None] = []  # an entry for each thread that is free; too few entries only cost a thread
        self._closed = False
        weakref.finalize(self, self._tasks.put, None).atexit = False

    def submit(self, work: Callable[[], Result]) -> Task[Result]:
        """Start the work on a thread. Where none can be had, it is done here and now."""
        task = Task(work)
        if self._find_thread():
            self._tasks.put(task)
            if self._closed:  # every thread may have left before the task came
                self._run_leftovers()
        else:
            task.run_here()
        return task

    def _find_thread(self) -> bool:
        if self._closed:
            return False
        try:
            self._idle.pop()
        except IndexError:
            try:
                start_thread(self._name, _serve, self._tasks, self._idle)
            except NoThreadError:
                return False
        return True

    def _run_leftovers(self) -> None:
        try:
            while True:
                if (task := self._tasks.get_nowait()) is not None:
                    task.run()
        except queue.Empty:
            self._tasks.put(None)

    def close(self) -> None:
        self._closed = True
        self._tasks.put(None)


def _serve(tasks: "queue.SimpleQueue[Task[Any] | None]", idle: list[None]) -> None:
    while (task := tasks.get()) is not None:
        task.run(before_done=lambda: idle.append(None))
        del task
    tasks.put(None)  # for the next thread
