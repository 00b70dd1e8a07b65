"""`replay-core compile`."""

import argparse

import replay_core as rc
from replay_core.cli.access import AddCommand

_EXAMPLES = """\
  replay-core compile
  NUMBA_CACHE_DIR=/opt/kernels NUMBA_CPU_NAME=generic replay-core compile"""


def add_commands(add: AddCommand) -> None:
    parser = add("compile", "compile and cache every kernel, so that no later run has to", _EXAMPLES)
    parser.set_defaults(run=_compile)


def _compile(arguments: argparse.Namespace) -> None:
    from replay_core.jit import loading, settings

    if settings.INTERPRETED:
        raise rc.InvalidInputError("NUMBA_DISABLE_JIT is set, so nothing is compiled; unset it")
    loading.import_all_kernels()
    if loading.cache.write_error is not None:
        raise OSError(f"the kernels could not be saved in {loading.cache.write_folder}: {loading.cache.write_error}")
    for folder in sorted(loading.cache.used_folders):
        print(folder)
