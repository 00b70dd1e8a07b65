"""What is compiled when, and where it is kept."""

import json
import os
import shutil
import signal

import pytest

from tests.jit.support import MODES, ROOT, notices, python

# Each kernel of `main` gets the number 1 by another route.
ROUTES = {
    "constants": "BY_NAME = 1\nBY_MODULE = 1\nINNER = 1\nDEEP = 1\nIN_TUPLE = (0, 1)\nENCLOSED = 1",
    "helpers": """
from constants import DEEP
from replay_core.jit import Record, helper, inlined

Pair = type(Record)("Pair", (Record,), {"__annotations__": dict.fromkeys([*"xy"[:1], "last"], int)})

@helper
def plain() -> int:
    return 1

@inlined
def inner() -> int:
    return DEEP

@helper
def outer() -> int:
    return inner()
""",
    "passed_on": "from helpers import plain as renamed",
    "main": """
import importlib, json, numpy as np
import constants as module
from constants import BY_NAME, ENCLOSED, IN_TUPLE, INNER
from helpers import *
from replay_core.jit import ReadOnly, kernel

dynamic = importlib.import_module("passed_on")

def make(value):
    def enclosed() -> int: return value
    return enclosed

def own_body() -> int: return 1
def by_name() -> int: return BY_NAME
def by_module() -> int: return module.BY_MODULE
def in_tuple() -> int: return max(IN_TUPLE)
def passed_on() -> int: return dynamic.renamed()
def two_calls_down() -> int: return outer()
def in_a_closure() -> int:
    def get(): return INNER
    return get()
def layout(words: ReadOnly[int]) -> int: return words.cast(Pair)[0].last

routes = [own_body, by_name, by_module, in_tuple, passed_on, two_calls_down, in_a_closure, make(ENCLOSED)]
results = {route.__name__: kernel(route)() for route in routes}
print(json.dumps({**results, "layout": kernel(layout)(np.arange(3))}))
""",
}
ONE_KERNEL = """
from replay_core.jit import ReadOnly, kernel

@kernel
def total(values: ReadOnly[int]) -> int:
    return values[0] + values[1]
"""
CALL = "import numpy, one; assert one.total(numpy.array([3, 4])) == 7"


def test_the_cache_follows_every_edit_but_a_comment(tmp_path):
    def run(edit):
        for name, source in ROUTES.items():
            (tmp_path / f"{name}.py").write_text(edit(source))
        result = python("main.py", cwd=tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache")
        return json.loads(result.stdout), notices(result)

    first, said = run(str)
    assert list(first.values()) == [1] * 9
    assert said == 1
    assert run(lambda source: f"# A comment, which moves every line.\n{source}") == (first, 0)
    assert run(lambda source: source.replace("1", "2")) == (dict.fromkeys(first, 2), 1)


@pytest.fixture
def call(tmp_path):
    """Runs one small kernel in a new process, with a cache of its own."""
    (tmp_path / "one.py").write_text(ONE_KERNEL)
    return lambda **variables: python("-c", CALL, cwd=tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache", **variables)


def test_checked_kernels_have_their_own_cache(call, tmp_path):
    assert [notices(call(**MODES[mode])) for mode in ("compiled", "checked", "compiled", "checked")] == [1, 1, 0, 0]
    assert sorted(path.parent.name for path in tmp_path.rglob("*.nbc")) == ["checked-kernels", "kernels"]


def test_a_damaged_file_is_compiled_again(call, tmp_path):
    call()
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(path.read_bytes()[:-9])
    assert notices(call()) == 1
    assert call().stderr == ""


@pytest.fixture
def install(tmp_path):
    """A copy of the package, with two new kernels in modules that nothing imports. All others are in its cache."""
    from replay_core.jit.loading import cache

    package = tmp_path / "site/replay_core"
    shutil.copytree(ROOT / "replay_core", package, ignore=shutil.ignore_patterns("__pycache__"))
    for folder in cache.used_folders:
        shutil.copytree(folder, package / "jit/__pycache__/kernels", dirs_exist_ok=True)
    for name in ("first_new", "second_new"):
        (package / f"storage/{name}.py").write_text(ONE_KERNEL.replace("total", name))

    def run(*arguments, **options):
        variables = {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": tmp_path / "user", **options}
        return python(*arguments, cwd=tmp_path, package=package.parent, **variables)

    run.cache = package / "jit/__pycache__/kernels"
    return run


def test_the_compile_command_finds_every_kernel(install):
    result = install("-m", "replay_core", "compile")
    assert result.stdout == f"{install.cache}\n"
    later = install("-c", "import sys, replay_core.storage.second_new; print('numba' in sys.modules)")
    assert (later.stdout, later.stderr) == ("False\n", "")
    refused = install("-m", "replay_core", "compile", code=2, **MODES["interpreted"])
    assert "NUMBA_DISABLE_JIT" in refused.stderr


def test_an_assistant_compiles_what_is_not_imported_yet(install):
    source = f"""
import os, pathlib, time, psutil
os.sched_getaffinity = lambda process: {{0, 1}}
import replay_core.storage.first_new
while psutil.Process().children():
    time.sleep(0.01)
print(len(list(pathlib.Path({str(install.cache)!r}).glob("second_new_*.nbc"))))
"""
    result = install("-c", source)
    assert result.stdout == "1\n"
    assert len(result.stderr.splitlines()) == notices(result) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_an_assistant_ends_with_a_parent_that_is_killed_at_once(install):
    """The parent's forked child outlives it, and sees the assistant end."""
    source = """
import os, signal, time, psutil
from replay_core.jit import assistant
os.sched_getaffinity = lambda process: {0, 1}
assistant.start_once()
(process,) = psutil.Process().children()
if os.fork():
    os.kill(os.getpid(), signal.SIGKILL)
try:
    while process.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
except psutil.NoSuchProcess:
    pass
print("ended", flush=True)
os._exit(0)
"""
    assert install("-c", source, code=-signal.SIGKILL).stdout == "ended\n"
    assert not list(install.cache.glob("*_new_*.nbc"))


def test_a_read_only_install_uses_its_cache_and_compiles_the_rest(install, tmp_path):
    """Permissions would not stop root, so the system is made to deny access, and a file blocks the user's folder."""
    (tmp_path / "user").write_text("")
    source = """
import os, sys
os.access = lambda path, mode: False
import replay_core as rc
rc.local([rc.Table("t", 1)]).insert("t", [1])
assert "numba" not in sys.modules
from replay_core.cli import main
sys.exit(main(["compile"]))
"""
    result = install("-c", source, code=1)
    assert "Set NUMBA_CACHE_DIR" in result.stderr
    assert "error: the kernels could not be saved" in result.stderr
    assert not list(install.cache.glob("*_new_*"))
