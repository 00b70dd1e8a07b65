"""Kernels with bounds checks, and as plain Python."""

import json

import pytest

from tests.jit.support import MODES, python

SERVICE = """
import hashlib, sys, warnings, numpy as np, replay_core as rc
warnings.simplefilter("ignore", rc.ReplayWarning)

def show(batch):
    arrays = [batch.info.probability.round(9), *(batch.data[name] for name in sorted(batch.data))]
    print(hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest())

samplers = [rc.Prioritized(0.6), rc.Uniform(), rc.Fifo(), rc.MaxHeap()]
tables = [rc.Table(str(number), 20, sampler=sampler, seed=number) for number, sampler in enumerate(samplers)]
random = np.random.default_rng(0)
frames = np.zeros((31, 2, 32, 32), np.uint8)
frames[:, :, 3] = random.integers(256, size=(31, 2, 32))
with rc.local(tables, checkpoint_dir=sys.argv[1]) as client:
    kinds = [rc.Transitions(3, frame_stack=2), rc.Sequences(4), rc.Transitions(), rc.Transitions(2)]
    with client.env_writer(dict(zip("0123", kinds)), num_envs=2, autoreset="next_step") as writer:
        writer.reset(frames[0])
        for step in range(1, 31):
            reward = random.random(2) * [step % 7 != 1, 1]  # a reset has none
            writer.step([step, 0], frames[step], reward, [step % 7 == 0, False], [False, False])
            writer.flush()
    for name in "0123":
        keys = client.keys(name)
        client.update_priorities(name, keys, random.random(len(keys)))
        client.delete(name, keys[:2])
        show(client.sample(name, 8))
    client.checkpoint()
with rc.local(tables, checkpoint_dir=sys.argv[1]) as client:
    for name in "0123":
        show(client.get(name, client.keys(name)))
"""
CAUGHT = """
from tests.conftest import no_kernel_overruns

def test_it():
    import tests.jit.overruns
"""
NESTED = """
import numpy as np
from replay_core.jit import ReadOnly, kernel

@kernel
def total(values: ReadOnly[int]) -> int:
    result = 0
    for value in values:
        result += value
    return result

@kernel
def twice_the_rest(values: ReadOnly[int]) -> int:
    return 2 * total(values.after(1))

print(total(np.arange(4)), twice_the_rest(np.array([9, 2, 3])))
"""
TRACED = """
import sys, replay_core as rc
client = rc.local([rc.Table("t", 10, sampler=rc.Prioritized(1))])
client.insert("t", [1, 2])
files = set()
sys.settrace(lambda frame, event, argument: files.add(frame.f_globals["__name__"]))
client.sample("t", 1)
sys.settrace(None)
print(*files, *sys.modules.keys() & {"numba"})
"""


@pytest.mark.parametrize("mode", ["checked", "interpreted"])
def test_every_overrun_is_an_index_error_and_writes_nothing(mode):
    result = python("-m", "tests.jit.overruns", **MODES[mode])
    outcomes, memory = json.loads(result.stdout)
    assert len(outcomes) == 9
    for way, (last, beyond, negative) in outcomes.items():
        assert last is None, way
        assert "out of range" in beyond, way
        assert "out of range" in negative, way
    assert memory == [0, 0, 0, 0, 7, 0]
    assert outcomes["read in a helper"][1].endswith("index 4 is out of range for length 4")
    if mode == "checked":
        assert outcomes["read in a helper"][1].startswith("__main__.fetch: ")
        assert result.stderr.count("a kernel overran") == 18


def test_an_overrun_fails_a_test_even_if_it_is_caught(tmp_path):
    (tmp_path / "test_caught.py").write_text(CAUGHT)
    result = python("-m", "pytest", cwd=tmp_path, code=1, **MODES["checked"])
    assert "1 passed, 1 error" in result.stdout
    assert "a kernel overran" in result.stdout


def test_interpreted_kernels_give_what_compiled_ones_give(tmp_path):
    compiled = python("-c", SERVICE, tmp_path / "compiled").stdout.split()
    interpreted = python("-c", SERVICE, tmp_path / "interpreted", **MODES["interpreted"])
    assert len(set(compiled)) == 8
    assert interpreted.stdout.split() == compiled
    assert "RuntimeWarning" not in interpreted.stderr


def test_a_debugger_can_step_into_interpreted_kernels():
    seen = python("-c", TRACED, **MODES["interpreted"]).stdout.split()
    assert "replay_core.engine.index.sum_tree" in seen
    assert "numba" not in seen


SMALL_KERNEL = """
from replay_core.jit import kernel

@kernel
def total(count: int) -> int:
    result = 0
    for index in range(count):
        result += max(min(index, 3), abs(-1))
    return result
"""


def test_kernels_compile_though_a_program_has_turned_numba_off_for_its_own(tmp_path):
    (tmp_path / "small.py").write_text(SMALL_KERNEL)
    program = (
        "from numba import config; config.DISABLE_JIT = 1; import small; print(small.total(5), config.DISABLE_JIT)"
    )
    assert python("-c", program, cwd=tmp_path, NUMBA_CACHE_DIR=tmp_path).stdout == "10 1\n"


@pytest.mark.parametrize("mode", MODES)
def test_a_kernel_can_call_another(mode, tmp_path):
    (tmp_path / "nested.py").write_text(NESTED)
    assert python(str(tmp_path / "nested.py"), **MODES[mode]).stdout.split() == ["6", "10"]
