"""Hosts one subject: `python -m benchmarks.worker MODULE [ARGUMENT]` answers each workload's name with its figure."""

import importlib
import json
import os
import sys


def main(module, *arguments):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print
    subject = importlib.import_module(f"benchmarks.subjects.{module}").Subject(*arguments)
    print(json.dumps(subject.version), file=answers)
    for line in sys.stdin:
        workload = getattr(subject, line.strip(), None)
        print(json.dumps(workload and workload()), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
