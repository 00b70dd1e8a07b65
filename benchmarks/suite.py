"""What `make bench` runs: every benchmark of docs/reference/performance.md, one at a time, and then `benchmarks.page`.

    python -m benchmarks.suite [PART ...]

Naming parts runs only those again, and keeps the others' results. The exit code is 1 if a part failed, or if the
processes together took more than 8 GB.
"""

import argparse
import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version

import psutil

from benchmarks import page, release
from benchmarks.workloads import CACHE

MOST_BYTES = 8e9
CALLS = CACHE / "suite-calls.json"
# Each part's commands, as arguments of `python -m benchmarks.`. All but the first print lines of JSON.
PARTS = {
    "calls": [["calls", "--json", str(CALLS)]],
    "draws": [["draws"], ["draws", "--steps", "1000000", "--way", "served", "sharded"]],
    "files": [["files"]],
    "footprint": [["footprint"]],
    "jax": [["jax_loops"]],
    "sb3": [["sb3", "calls", "--rounds", "9"], ["sb3", "speed", "--rounds", "9"]],
    "rllib": [["rllib", "--rounds", "3"]],
}
PACKAGES = ("numpy", "numba", "cpprb", "stable-baselines3", "torch", "jax", "ray")


def resident_bytes():
    """Of this process and all that it started. A page that they share counts for each."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def run(module, *arguments):
    """Whether it succeeded, the lines that it printed, and its peak memory."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    peak = 0
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, cwd=release.ROOT, env=release.environment(release.ROOT), stdout=output)
        while process.returncode is None:
            peak = max(peak, resident_bytes())
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
        output.seek(0)
        printed = output.read()
    print(printed, end="", flush=True)
    return process.returncode == 0, printed.splitlines(), peak


def measure(part):
    start = time.perf_counter()
    if part == "calls":
        CALLS.unlink(missing_ok=True)
    succeeded, printed, peaks = zip(*(run(*command) for command in PARTS[part]))
    if part == "calls":
        figures = json.loads(CALLS.read_text())["rows"] if CALLS.exists() else []
    else:
        figures = {
            " ".join(command): [json.loads(line) for line in lines if line.startswith("{")]
            for command, lines in zip(PARTS[part], printed)
        }
    return {
        "figures": figures,
        "failed": not all(succeeded),
        "seconds": time.perf_counter() - start,
        "peak": max(peaks),
    }


def machine():
    memory = psutil.virtual_memory().total / 2**30
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    system = f"{platform.system()}, Python {platform.python_version()}"
    return f"{os.cpu_count()} {platform.machine()} cores and {memory:.0f} GB; {system}, {versions}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS))
    named = parser.parse_args().parts
    if unknown := set(named) - set(PARTS):
        parser.error(f"there is no part called {', '.join(sorted(unknown))}")
    described = machine()  # first, since it fails if a peer is not installed
    CACHE.mkdir(exist_ok=True)
    parts = json.loads(page.RESULTS.read_text())["parts"] if named and page.RESULTS.exists() else {}
    for name in named or PARTS:
        parts[name] = measure(name)
        page.RESULTS.write_text(json.dumps({"machine": described, "parts": parts}, indent=1))
    page.main()
    for name, part in parts.items():
        print(f"{name:10}{part['seconds']:5.0f} s {part['peak'] / 1e9:5.1f} GB {'FAILED' if part['failed'] else ''}")
    print(page.cost(parts))
    sys.exit(any(part["failed"] or part["peak"] > MOST_BYTES for part in parts.values()))


if __name__ == "__main__":
    main()
