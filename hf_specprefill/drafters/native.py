"""The compiled twins of drafting's inner loops (native.cpp), where the package was built with them."""

from importlib import import_module
from typing import Any

try:
    compiled: Any = import_module(f"{__package__}._native")
except ImportError:
    compiled = None
