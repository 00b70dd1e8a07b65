"""Running a piece of a test in a process of its own."""

import os
import pathlib
import subprocess
import sys
import textwrap

ROOT = pathlib.Path(__file__).parents[2]


def command(*parts):
    return [sys.executable, "-c", "\n".join(map(textwrap.dedent, parts))]


def run(*parts, **environment):
    """Returns the script's output. It must succeed."""
    done = subprocess.run(
        command(*parts), cwd=ROOT, env={**os.environ, **environment}, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
