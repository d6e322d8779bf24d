"""Faster `model.generate()` for Hugging Face transformers: lossless tree drafting and prompt compression.

Importing the package patches nothing. Its names load on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .compression import Compressed, CompressionReport, Compressor, Span
    from .decoding.stats import DraftCounts, Stats
    from .drafters import Drafter, HybridDrafter, ModelDrafter, NgramDrafter, RecyclingDrafter, Source, SuffixDrafter
    from .integration.api import disable, enable, last_stats, load_compressor, load_drafter

__version__ = "0.1.0"

__all__ = [
    "Compressed",
    "CompressionReport",
    "Compressor",
    "DraftCounts",
    "Drafter",
    "HybridDrafter",
    "ModelDrafter",
    "NgramDrafter",
    "RecyclingDrafter",
    "Source",
    "Span",
    "Stats",
    "SuffixDrafter",
    "disable",
    "enable",
    "last_stats",
    "load_compressor",
    "load_drafter",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in ("drafters", "decoding.stats", "integration.api", "compression"):
            if (value := getattr(import_module(f"{__name__}.{module}"), name, None)) is not None:
                globals()[name] = value
                return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
