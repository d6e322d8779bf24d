"""Registering our names with transformers, without paying seconds to import it before the user does."""

from __future__ import annotations

import warnings
from importlib import import_module
from types import ModuleType

from wrapt import register_post_import_hook


def import_after(theirs: str, ours: str) -> None:
    """Import the module `ours` as soon as the module `theirs` has been imported."""

    def register(_: ModuleType) -> None:
        try:
            import_module(ours)
        except Exception as error:  # this may run inside the user's own import of transformers, which must not fail
            warnings.warn(f"{ours} could not be registered with transformers: {error!r}", stacklevel=2)

    register_post_import_hook(register, theirs)
