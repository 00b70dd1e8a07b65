"""Makes `import reverb` find this package, and other libraries' pipelines fresh."""

import importlib
import importlib.abc
import importlib.util
import os
import sys
import traceback
import warnings
from importlib.machinery import ModuleSpec
from types import FrameType
from typing import Any

import replay_core as rc

_ALIAS = "reverb"
_PACKAGE = "replay_reverb"
_PATCHES = f"{_PACKAGE}._datasets.patches"
_may_warn = True  # until `install` has settled the matter, or the warning has been given


class _ImportHook(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Does the parts of `install` that wait for an import, since it must not import TensorFlow for the program.

    It answers `reverb.x` with the module `replay_reverb.x` itself, so each class exists once. If `wants_patches`, it
    patches tf.data once TensorFlow's own loader has run.
    """

    wants_patches = False

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname.startswith(f"{_ALIAS}.") and importlib.util.find_spec(_real_name(fullname)):
            return ModuleSpec(fullname, self)
        if fullname != "tensorflow" or not self.wants_patches:
            return None
        specs = (finder.find_spec(fullname, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            self._tensorflow_loader = spec.loader
            spec.loader = self
        return spec

    def exec_module(self, module: Any) -> None:
        if module.__name__ == "tensorflow":
            module.__loader__ = module.__spec__.loader = self._tensorflow_loader
            self._tensorflow_loader.exec_module(module)
            _update_patches()
        else:  # an import returns whatever `sys.modules` holds once the module has run
            sys.modules[module.__name__] = importlib.import_module(_real_name(module.__name__))


_hook = _ImportHook()


def _real_name(alias: str) -> str:
    return _PACKAGE + alias.removeprefix(_ALIAS)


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
    if _hook not in sys.meta_path:
        _hook.wants_patches = os.environ.get("REPLAY_REVERB_FRESH_PIPELINES") != "0"
        sys.meta_path.insert(0, _hook)
    if fresh_pipelines is not None:
        _hook.wants_patches = fresh_pipelines
    _update_patches()
    _may_warn = False


def _update_patches() -> None:
    """Applies the patches if they are wanted and TensorFlow is imported, and removes them otherwise."""
    if _hook.wants_patches and sys.modules.get("tensorflow") is not None:
        importlib.import_module(_PATCHES).apply()
    elif _PATCHES in sys.modules:
        sys.modules[_PATCHES].remove()


def should_warn() -> bool:
    """Whether a pipeline that reads ahead is still worth a warning."""
    return _may_warn


def warn_of_stale(step: str, cure: str) -> None:
    """Gives the process's one warning about a pipeline that reads ahead."""
    global _may_warn
    _may_warn = False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    warnings.warn(
        f"{step} reads ahead of this replay dataset's consumer, so batches are stale and a queue can lose items: "
        f"call replay_reverb.install() before building the pipeline, or {cure}",
        rc.ReplayWarning,
        stacklevel=next((level for level, frame in enumerate(frames, 1) if _is_in_program(frame)), 1),
    )


def _is_in_program(frame: FrameType) -> bool:
    """Whether the frame is neither ours nor TensorFlow's."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return (
        package not in (_PACKAGE, "replay_tf", "tensorflow") and "__autograph_generated" not in frame.f_code.co_filename
    )
