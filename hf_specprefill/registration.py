"""Registering our names with transformers, without paying seconds to import it before the user does."""

from __future__ import annotations

import sys
import warnings
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def import_after(theirs: str, ours: str) -> None:
    """Import the module `ours` as soon as the module `theirs` has been imported."""
    if theirs in sys.modules:
        _register(ours)
    else:
        sys.meta_path.insert(0, _Watcher(theirs, ours))


def _register(module: str) -> None:
    try:
        import_module(module)
    except Exception as error:  # this may run inside the user's own import of transformers, which must not fail
        warnings.warn(f"{module} could not be registered with transformers: {error!r}", stacklevel=2)


class _Watcher:
    """A finder that finds nothing itself. It waits for one module, follows its loader, and then leaves."""

    def __init__(self, theirs: str, ours: str) -> None:
        self._theirs, self._ours, self._searching = theirs, ours, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._theirs or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            self._loader: Any = spec.loader
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        _register(self._ours)
