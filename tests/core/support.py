"""Small things that several test files need."""

import concurrent.futures
import subprocess
import sys
import threading
import time

import numpy as np

LONG = 60  # seconds; a timeout that only a hang reaches


def numbers(start, stop=None):
    """Items that hold their own number."""
    return {"x": np.arange(start) if stop is None else np.arange(start, stop)}


def contents(client, table="t"):
    return [x for batch in client.scan(table) for x in batch.data["x"].tolist()]


def priorities(client, keys, table="t"):
    return client.get(table, keys).info.priority.tolist()


def eventually(condition, seconds=LONG, pause=0.005):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return value


def in_thread(function, *args, **options):
    """A future of the call. Its thread cannot hold up the end of a failed run."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function(*args, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def run_python(source, *arguments):
    """What a script prints in a fresh process, which must end well and say nothing else."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", source, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=5 * LONG)
    assert (result.returncode, result.stderr) == (0, ""), f"exit code {result.returncode}\n{result.stderr}"
    return result.stdout
