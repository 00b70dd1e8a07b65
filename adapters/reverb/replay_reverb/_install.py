"""Makes `import reverb` find this package."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

_ALIAS, _PACKAGE = "reverb", "replay_reverb"


class _AliasFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers `reverb.x` with the module `replay_reverb.x` itself, so each class exists once."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if not fullname.startswith(f"{_ALIAS}."):
            return None
        if importlib.util.find_spec(_PACKAGE + fullname.removeprefix(_ALIAS)) is None:
            return None
        return importlib.machinery.ModuleSpec(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever `sys.modules` holds once the module has run.
        real = _PACKAGE + module.__name__.removeprefix(_ALIAS)
        sys.modules[module.__name__] = importlib.import_module(real)


_finder = _AliasFinder()


def install() -> None:
    """Registers this package as `reverb`, submodules included, in this process.

    Call it before importing a library that imports `reverb`. Calling it again does nothing.
    """
    package = sys.modules[_PACKAGE]
    if sys.modules.get(_ALIAS) not in (None, package):
        raise RuntimeError(
            "another module is already imported as 'reverb': call replay_reverb.install() "
            "before the first library that imports it"
        )
    sys.modules[_ALIAS] = package
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{_PACKAGE}."):
            sys.modules[_ALIAS + name.removeprefix(_PACKAGE)] = module
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
