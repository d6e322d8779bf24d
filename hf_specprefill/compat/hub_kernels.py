"""What we know of the `kernels` package, by which transformers gives modules on a GPU a `forward` from the Hub."""

from __future__ import annotations

import sys
from typing import Any

_LAYER_MODULES = ("kernels._internals.layer.layer", "kernels.layer.layer")  # in its later and its earlier releases


def is_hub_kernel(function: Any) -> bool:
    """Whether this is the `forward` of a layer that `kernels` has loaded, which computes what the module's own does."""
    loaded = (getattr(sys.modules.get(name), "_CACHED_LAYER", {}) for name in _LAYER_MODULES)
    return any(layer.forward is function for layers in loaded for layer in layers.values())
