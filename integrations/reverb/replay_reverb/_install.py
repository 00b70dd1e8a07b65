"""Makes `import reverb` find this package, and other libraries' pipelines fresh."""

import importlib
import importlib.abc
import importlib.util
import os
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

import replay_core as rc

_ALIAS = "reverb"
_PACKAGE = "replay_reverb"
_PATCHES = f"{_PACKAGE}._patches"
_may_warn = True  # until `install` has settled the matter, or the warning has been given


class _AliasImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers `reverb.x` with the module `replay_reverb.x` itself, so each class exists once."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname.startswith(f"{_ALIAS}.") and importlib.util.find_spec(_PACKAGE + fullname.removeprefix(_ALIAS)):
            return ModuleSpec(fullname, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever `sys.modules` holds once the module has run.
        real = _PACKAGE + module.__name__.removeprefix(_ALIAS)
        sys.modules[module.__name__] = importlib.import_module(real)


class _TensorFlowImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Patches tf.data as soon as the program imports TensorFlow, which `install` must not do for it."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname != "tensorflow":
            return None
        specs = (finder.find_spec(fullname, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            self._own_loader = spec.loader
            spec.loader = self
        return spec

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._own_loader
        self._own_loader.exec_module(module)
        _set_patches(self in sys.meta_path)


_alias_importer = _AliasImporter()
_tensorflow_importer = _TensorFlowImporter()


def install(*, fresh_pipelines: bool | None = None) -> None:
    """Registers this package as `reverb`, submodules included, in this process.

    Call it before importing a library that imports `reverb`. It may be called again.

    Args:
        fresh_pipelines: Whether to patch `tf.data.Dataset`, so that a pipeline over a replay dataset reads nothing
            ahead. By default it does, unless `$REPLAY_REVERB_FRESH_PIPELINES` is 0 or an earlier call said no.
    """
    global _may_warn
    package = sys.modules[_PACKAGE]
    if sys.modules.get(_ALIAS) not in (None, package):
        raise RuntimeError(
            "another module is already imported as 'reverb': call replay_reverb.install() "
            "before the first library that imports it"
        )
    sys.modules[_ALIAS] = package
    if fresh_pipelines is None and _alias_importer not in sys.meta_path:
        fresh_pipelines = os.environ.get("REPLAY_REVERB_FRESH_PIPELINES") != "0"
    if fresh_pipelines is not None:
        _set_patches(fresh_pipelines)
    if _alias_importer not in sys.meta_path:
        sys.meta_path.insert(0, _alias_importer)
    _may_warn = False


def _set_patches(wanted: bool) -> None:
    """Applies or removes the patches, now or when TensorFlow is imported."""
    if _tensorflow_importer in sys.meta_path:
        sys.meta_path.remove(_tensorflow_importer)
    if not wanted:
        if _PATCHES in sys.modules:
            sys.modules[_PATCHES].remove()
    elif sys.modules.get("tensorflow") is None:
        sys.meta_path.insert(0, _tensorflow_importer)
    else:
        importlib.import_module(_PATCHES).apply()


def should_warn() -> bool:
    """Whether a pipeline that reads ahead is still worth a warning."""
    return _may_warn


def warn_of_stale(step: str, cure: str) -> None:
    """Gives the process's one warning about a pipeline that reads ahead."""
    global _may_warn
    _may_warn = False
    warnings.warn(
        f"{step} reads ahead of this replay dataset's consumer, so batches are stale and a queue can lose items: "
        f"call replay_reverb.install() before building the pipeline, or {cure}",
        rc.ReplayWarning,
        stacklevel=_depth_of_program(),
    )


def _depth_of_program() -> int:
    """The caller's `stacklevel` for the nearest frame that is neither ours nor TensorFlow's."""
    depth = 1
    frame = sys._getframe(1)
    while frame.f_back and not _is_in_program(frame):
        frame = frame.f_back
        depth += 1
    return depth


def _is_in_program(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return (
        package not in (_PACKAGE, "replay_tf", "tensorflow") and "__autograph_generated" not in frame.f_code.co_filename
    )
