"""The README's example with an empty kernel cache, on the released commit and on the working tree in turn.

python -m benchmarks.first_run [--rounds 3] [--commit COMMIT]
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import release


def seconds_of(source, tree, cache):
    """Wall and CPU time."""
    environment = {**release.environment(tree), "NUMBA_CACHE_DIR": cache}
    before = os.times()
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", source], cwd=tree, env=environment, check=True)
    wall = time.perf_counter() - start
    after = os.times()
    return wall, after.children_user + after.children_system - before.children_user - before.children_system


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--commit", default=release.RELEASE)
    options = parser.parse_args()
    source = re.search(r"```python\n(.*?)```", (release.ROOT / "README.md").read_text(), re.DOTALL)[1]
    with tempfile.TemporaryDirectory() as released:
        release.unpack(options.commit, released)
        trees = {options.commit: released, "working tree": release.ROOT}
        firsts = {name: [] for name in trees}
        for _ in range(options.rounds):
            for name, tree in trees.items():
                with tempfile.TemporaryDirectory() as cache:
                    first, cpu = seconds_of(source, tree, cache)
                    second, _ = seconds_of(source, tree, cache)
                firsts[name].append(first)
                print(f"{name}: first run {first:.1f} s ({cpu:.1f} s of CPU), second run {second:.1f} s", flush=True)
    before, now = map(statistics.median, firsts.values())
    print(f"median first run: {now:.1f} s, against {before:.1f} s; ratio {now / before:.2f}")


if __name__ == "__main__":
    main()
