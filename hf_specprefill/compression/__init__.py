"""Prompt compression: a small scorer reads a long prompt, and the target prefills only what matters."""

from .compressor import Compressor
from .heads import HeadSet
from .loading import load_compressor
from .results import Compressed, CompressedPrompt, CompressionReport, Span
from .scorers.base import Scorer

__all__ = [
    "Compressed",
    "CompressedPrompt",
    "CompressionReport",
    "Compressor",
    "HeadSet",
    "Scorer",
    "Span",
    "load_compressor",
]
