"""Today's code accepts every call that a release accepted. Additions are allowed."""

import json
from pathlib import Path

import pytest

from tests.compat.processes import Process
from tests.compat.surface import parameters_of

RELEASED = json.loads((Path(__file__).parent / "released-0.1.0" / "surface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
NAMED = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


# Signatures that read differently, and still take every call that worked.
_SPELT_OUT = ("it no longer takes any args", "it no longer takes any kwargs", "map_func is new and required")
SAME_CALLS = {
    "Server.stop": ("the default of checkpoint has changed",),  # it now saves what has changed
    "Client.can_sample": ("the default of batch_size has changed",),  # None is 1, but for a mix
    "LazyBatch.to": ("device has moved", "non_blocking has moved"),  # `*targets` takes them, as in `Tensor.to`
    # The release passed its arguments on to TensorFlow's method, whose own are now named.
    **{f"{kind}Dataset.{method}": _SPELT_OUT for kind in ("Timestep", "Trajectory") for method in ("batch", "map")},
    # Their base was private, and was recorded only because it had the name of replay_torch's dataset.
    **{f"{kind}Dataset": ("it is no longer a ReplayDataset",) for kind in ("Timestep", "Trajectory")},
}


@pytest.fixture(scope="module")
def today():
    with Process() as process:
        return process.call("tests.compat.surface:snapshot", list(RELEASED["names"]))


def broken_calls(released, current):
    """How calls of a function with the `released` parameters would fail, or change, with the `current` ones."""
    kinds = {name: kind for name, kind, _ in current}
    defaults = {name: default for name, _, default in current}
    positions = [name for name, kind, _ in current if kind in POSITIONAL]
    for position, (name, kind, default) in enumerate(released):
        if kind in VARIADIC:
            if kind not in kinds.values():
                yield f"it no longer takes any {name}"
        elif name not in kinds or (kind in NAMED and kinds[name] not in NAMED):
            yield f"{name} is gone"
        elif kind in POSITIONAL and positions[position : position + 1] != [name]:
            yield f"{name} has moved"
        elif default is not None and defaults[name] != default:
            yield f"the default of {name} has changed"
    known = {name for name, _, _ in released}
    for name, kind, default in current:
        if name not in known and kind not in VARIADIC and default is None:
            yield f"{name} is new and required"


def broken_uses(released, current):
    if current is None:
        yield "it is gone"
        return
    if released["kind"] != current["kind"]:
        yield f"it was a {released['kind']}, and is a {current['kind']}"
        return
    if "parameters" in released:
        yield from broken_calls(released["parameters"], current["parameters"])
    if released.get("unpacks_as") != current.get("unpacks_as"):
        yield "it unpacks differently"
    if not released.get("fields", {}).items() <= current.get("fields", {}).items():
        yield "the message has lost a field"
    for base in released.get("bases", ()):
        if base not in current["bases"]:
            yield f"it is no longer a {base}"


def test_every_released_name_takes_its_released_arguments(today):
    faults = [
        f"{path}: {fault}"
        for path, released in RELEASED["names"].items()
        for fault in broken_uses(released, today["names"][path])
        if fault not in SAME_CALLS.get(path.partition(":")[2], ())
    ]
    assert len(RELEASED["names"]) > 500
    assert faults == []


@pytest.mark.parametrize("part", ["exported", "config"])
def test_no_export_or_word_of_a_config_is_gone(today, part):
    for group, names in RELEASED[part].items():
        assert set(names) <= set(today[part][group]), group


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_every_released_command_takes_its_released_flags(today, command):
    arguments = today["commands"][command]
    for name, released in RELEASED["commands"][command].items():
        current = arguments[name]
        assert current["nargs"] == released["nargs"], name
        assert current["default"] == released["default"], name
        assert set(current["choices"]) >= set(released["choices"]), name
    required = {name for name, argument in arguments.items() if argument["required"]}
    assert required <= {name for name, argument in RELEASED["commands"][command].items() if argument["required"]}


@pytest.mark.parametrize(
    ("changed", "faults"),
    [
        (lambda a, b=1, *, c=2: None, []),
        (lambda a=0, b=1, c=2, d=3, **more: None, []),
        (lambda a, *, c=2: None, ["b is gone"]),
        (lambda a, *, b=1, c=2: None, ["b has moved"]),
        (lambda a, new=0, b=1, *, c=2: None, ["b has moved"]),
        (lambda a, /, b=1, *, c=2: None, ["a is gone"]),
        (lambda a, b=1, *, c=3: None, ["the default of c has changed"]),
        (lambda a, b, *, c=2: None, ["the default of b has changed"]),
        (lambda a, b=1, *, c=2, d: None, ["d is new and required"]),
    ],
)
def test_the_check_tells_an_addition_from_a_break(changed, faults):
    released = parameters_of(lambda a, b=1, *, c=2: None)
    assert list(broken_calls(released, parameters_of(changed))) == faults
