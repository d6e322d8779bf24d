"""Faster `model.generate()` for Hugging Face transformers: lossless tree drafting and prompt compression.

Importing the package patches nothing: it registers the heads' configs and one pipeline task with transformers.
Its names load on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import registration

if TYPE_CHECKING:
    from .compression import Compressed, CompressionReport, Compressor, Span
    from .configs import DLiteConfig, OwlConfig
    from .decoding.stats import DraftCounts, Stats
    from .drafters import (
        DLiteDrafter,
        Drafter,
        Eagle3Drafter,
        Gemma4Drafter,
        HowlDrafter,
        HybridDrafter,
        ModelDrafter,
        MtpDrafter,
        NgramDrafter,
        OwlDrafter,
        RecyclingDrafter,
        SelfDrafter,
        Source,
        SuffixDrafter,
    )
    from .drafters.heads.export import export_arctic
    from .ecosystem.llmlingua import PromptCompressor
    from .integration.api import clear_cache, disable, enable, last_stats, load_compressor, load_drafter
    from .quantisation.gguf_loader import load_gguf
    from .quantisation.gguf_writer import save_gguf
    from .quantisation.quantize import quantize
    from .training import Recipe, train

__version__ = "0.1.0"

__all__ = [
    "Compressed",
    "CompressionReport",
    "Compressor",
    "DLiteConfig",
    "DLiteDrafter",
    "DraftCounts",
    "Drafter",
    "Eagle3Drafter",
    "Gemma4Drafter",
    "HowlDrafter",
    "HybridDrafter",
    "ModelDrafter",
    "MtpDrafter",
    "NgramDrafter",
    "OwlConfig",
    "OwlDrafter",
    "PromptCompressor",
    "Recipe",
    "RecyclingDrafter",
    "SelfDrafter",
    "Source",
    "Span",
    "Stats",
    "SuffixDrafter",
    "clear_cache",
    "disable",
    "enable",
    "export_arctic",
    "last_stats",
    "load_compressor",
    "load_drafter",
    "load_gguf",
    "quantize",
    "save_gguf",
    "train",
]

_MODULES = (
    "configs",
    "drafters",
    "drafters.heads.export",
    "decoding.stats",
    "integration.api",
    "quantisation.quantize",
    "quantisation.gguf_loader",
    "quantisation.gguf_writer",
    "compression",
    "training",
    "ecosystem.llmlingua",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:
            if (value := getattr(import_module(f"{__name__}.{module}"), name, None)) is not None:
                globals()[name] = value
                return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


registration.import_after("transformers.models.auto.configuration_auto", f"{__name__}.configs")
registration.import_after("transformers.pipelines", f"{__name__}.ecosystem.pipeline")
