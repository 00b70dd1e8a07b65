"""What importing costs, and who may import whom."""

import ast
import collections
import functools
import graphlib
from pathlib import Path

import pytest

import replay_core as rc
from tests.core.support import run_python

ROOT = Path(__file__).parents[2]
PACKAGES = [ROOT / "replay_core", *ROOT.glob("adapters/*/replay_*"), *ROOT.glob("integrations/*/replay_*")]
FRAMEWORKS = {"torch", "tensorflow", "jax", "ray", "gymnasium", "h5py", "pyarrow", "minari"}
# A module may import from its own part and from later lines.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"datasets"},
    {"api"},
    {"writers", "loader"},
    {"client", "server"},
    {"checkpoint"},
    {"engine"},
    {"protocol"},
    {"storage"},
    {"jit"},
    {"spec", "exiting", "interrupts"},
    {"waiting"},
    {"threads"},
    {"gate"},
    {"limits"},
    {"errors", "moved"},
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def modules_after(source):
    return set(run_python(f"import sys\n{source}\nprint(*{{name.partition('.')[0] for name in sys.modules}})").split())


def test_importing_and_describing_tables_loads_nothing_heavy():
    loaded = modules_after("import replay_core as rc; rc.Table('t', 1, signature=rc.Field((), 'float32'))")
    assert "numpy" in loaded and not loaded & {*FRAMEWORKS, "numba", "llvmlite", "grpc"}


def test_an_embedded_service_loads_no_framework_and_no_grpc():
    loaded = modules_after("import replay_core as rc; c = rc.local([rc.Table('t', 1)]); c.insert('t', [1]); c.info()")
    assert "llvmlite" in loaded and not loaded & {*FRAMEWORKS, "grpc", "numba"}  # the cache is warm


def test_a_remote_client_loads_neither_server_nor_engine():
    with rc.Server([rc.Table("t", 10)]) as server:
        source = f"""
import sys, numpy as np, replay_core as rc
for address in ({server.address!r}, [{server.address!r}]):
    with rc.connect(address) as client:
        writer = client.env_writer({{"t": rc.Transitions()}}, num_envs=1, autoreset="disabled")
        writer.reset(np.zeros((1, 2)))
        writer.step([0], np.ones((1, 2)), [1.0], [False], [False])
        next(client.loader("t", 1))
print(*{{name.split(".")[1] for name in sys.modules if name.startswith("replay_core.")}})
"""
        loaded = set(run_python(source).split())
    assert "protocol" in loaded and not loaded & {"server", "engine", "checkpoint"}


def test_every_public_name_exists():
    assert [name for name in rc.__all__ if not hasattr(rc, name)] == []


@functools.cache
def nodes_of(source):
    """The imports, attributes, parameters and classes in a module's text."""
    kinds = (ast.Import, ast.ImportFrom, ast.Attribute, ast.arg, ast.ClassDef)
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)]


@pytest.fixture(autouse=True, scope="module")
def forget_nodes():
    """So many objects would slow every later collection of garbage."""
    yield
    nodes_of.cache_clear()


def names_used(source):
    """The dotted names under replay_core that a module imports, or reaches through the package."""
    nodes, names, aliases = nodes_of(source), set(), set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names |= {each.name for each in node.names}
            aliases |= {each.asname or each.name for each in node.names if each.name == "replay_core"}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names |= {f"{node.module}.{each.name}" for each in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in aliases:
            names.add(f"replay_core.{node.attr}")
    return {name.removeprefix("replay_core.") for name in names if name.startswith("replay_core.")}


def test_the_scan_sees_every_way_of_naming():
    source = "import replay_core as r, replay_core.a\nfrom replay_core import b\nif r.e: from replay_core.c import d"
    assert names_used(source) == {"a", "b", "c.d", "e"}


def test_imports_run_one_way_through_the_layers():
    paths, faults = list((ROOT / "replay_core").rglob("*.py")), []
    for path in paths:
        part = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for name in names_used(path.read_text()):
            other = name.partition(".")[0]
            if other != part and DEPTH.get(other, DEPTH["__init__"]) <= DEPTH[part]:
                faults.append(f"{path.relative_to(ROOT)} imports {name}")
    assert paths and faults == []


def import_graph():
    """The modules that each module of the source imports: at its top, in a function, or only for annotations."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for package in PACKAGES
        for path in package.rglob("*.py")
    }
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in nodes_of(path.read_text()):
            if isinstance(node, ast.Import):
                graph[module] |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = {f"{node.module}.{each.name}" for each in node.names}
                graph[module] |= {name if name in paths else node.module for name in names}
    return {module: imported & paths.keys() for module, imported in graph.items()}


def test_no_files_import_each_other_in_a_circle():
    graph = import_graph()
    assert "replay_core.engine.steps.contents" in graph["replay_core.engine.table"]  # which a function imports
    assert "replay_reverb._item_writer" in graph["replay_reverb.client"]
    graphlib.TopologicalSorter(graph).prepare()  # its CycleError lists the circle


def test_no_part_of_the_engine_takes_the_engine():
    users = {module for module, imported in import_graph().items() if "replay_core.engine.engine" in imported}
    assert "replay_core.client.embedded" in users
    assert [module for module in users if module.startswith("replay_core.engine.")] == []
    makers = {"replay_core.checkpoint.checkpointer", "replay_core.checkpoint.restore"}  # each makes one
    assert {module for module in users if module.startswith("replay_core.checkpoint.")} == makers
    parts = [path for path in (ROOT / "replay_core" / "engine").rglob("*.py") if path.name != "engine.py"]
    nodes = [node for path in parts for node in nodes_of(path.read_text())]
    assert parts and not any(isinstance(node, ast.arg) and node.arg == "engine" for node in nodes)


def private_attributes(paths):
    nodes = [node for path in paths for node in nodes_of(path.read_text()) if isinstance(node, ast.Attribute)]
    private = [node for node in nodes if node.attr.startswith("_") and not node.attr.endswith("__")]
    own = {node.attr for node in private if getattr(node.value, "id", None) in ("self", "cls")}
    return own, {node.attr for node in private} - own


@pytest.mark.parametrize("adapter", ["torch", "tf", "jax", "ray", "reverb", "sb3"])
def test_adapters_use_only_public_names(adapter):
    paths = list(ROOT.glob(f"*/{adapter}/replay_{adapter}/**/*.py"))
    used = set().union(*(names_used(path.read_text()) for path in paths))
    used = {name for name in used if name.partition(".")[0] not in ("threads", "exiting", "interrupts")}
    assert used and used <= {*rc.__all__, "__version__"}
    of_core, _ = private_attributes((ROOT / "replay_core").rglob("*.py"))
    _, of_others = private_attributes(paths)
    of_tensorflow = {"_count", "_dataset", "_datasets"}  # these are read from the stages of a tf.data pipeline
    assert of_core & of_others <= {"_fields", "_replace", *of_tensorflow}


def test_no_package_imports_a_private_module_of_another():
    private = [(module, other) for module, imported in import_graph().items() for other in imported if "._" in other]
    assert private
    assert [(module, other) for module, other in private if module.split(".")[0] != other.split(".")[0]] == []


def test_datasets_use_only_the_clients_public_calls():
    paths = list((ROOT / "replay_core" / "datasets").rglob("*.py"))
    own, of_others = private_attributes(paths)
    assert of_others - own <= {"_replace", "_asdict"}
    of_client, _ = private_attributes([ROOT / "replay_core" / "api.py"])
    assert "_state" in of_client and not own & {"_state", "_backend"}
    used = set().union(*(names_used(path.read_text()) for path in paths))
    conversions = {"client.batches.info_of", "client.user_columns"}  # of arrays; they call no service
    assert {name for name in used if name.startswith("client")} <= conversions


def test_only_three_files_of_datasets_know_the_stored_forms():
    inner = ("storage", "engine", "protocol", "writers.env.parts")
    paths = (ROOT / "replay_core" / "datasets").rglob("*.py")
    knowing = {path.name for path in paths if any(name.startswith(inner) for name in names_used(path.read_text()))}
    assert knowing == {"fetching.py", "packed_archive.py", "stored_steps.py"}


def test_each_class_name_has_one_meaning():
    """The Reverb layer is left out, since its public classes have Reverb's names."""
    paths = [path for package in PACKAGES if package.name != "replay_reverb" for path in package.rglob("*.py")]
    files = collections.defaultdict(set)
    for path in paths:
        for node in nodes_of(path.read_text()):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].add(path)
    assert "Engine" in files
    assert {name: found for name, found in files.items() if len(found) > 1} == {}
