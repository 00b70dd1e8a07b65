import subprocess
import sys

import pytest

from replay_core.cli import main


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("REPLAY_CORE_TOKEN", raising=False)


@pytest.fixture
def run(capsys):
    """Runs the command in this process. Returns what it printed or, if it is meant to fail, its complaint."""

    def run(*arguments, code=0):
        actual, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert actual == code, printed.err
        return printed.err if code else printed.out

    return run


@pytest.fixture
def spawn():
    """Starts the command as a process, which is killed after the test."""
    processes = []

    def spawn(*arguments):
        command = [sys.executable, "-m", "replay_core", *map(str, arguments)]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield spawn
    for process in processes:
        with process:
            process.kill()
