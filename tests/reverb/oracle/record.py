"""Runs the programs on one implementation, and prints their results as JSON.

From the project's root, in an environment with dm-reverb 0.14.0 and tensorflow-cpu 2.15.1:

    python -m tests.reverb.oracle.record reverb > tests/reverb/oracle/agreed.json

Real Reverb listens on every interface while it runs. A program is a public function of a `*_programs` module.
"""

import importlib
import json
import sys
from pathlib import Path

from tests.reverb.oracle.support import plain

AGREED, ROOT = Path(__file__).with_name("agreed.json"), Path(__file__).parents[3]


def programs(*groups):
    found = {}
    for group in groups or ("tables", "writers", "structured", "tensorflow"):
        module = importlib.import_module(f"tests.reverb.oracle.{group}_programs")
        for name, function in vars(module).items():
            if getattr(function, "__module__", None) == module.__name__ and name[0].islower():
                found[f"{group}.{name}"] = function
    return found


def main(module, *groups):
    reverb = importlib.import_module(module)
    lines = [f'"{name}": {json.dumps(plain(program(reverb)))}' for name, program in programs(*groups).items()]
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main(*sys.argv[1:])
