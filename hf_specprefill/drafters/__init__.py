"""Drafters: the protocol, and one file for each method."""

from .base import Context, Drafter, Guess, Source, Verified
from .hybrid import HybridDrafter
from .model import ModelDrafter
from .ngram import NgramDrafter
from .recycling import RecyclingDrafter
from .suffix import SuffixDrafter
from .target import Target

__all__ = [
    "Context",
    "Drafter",
    "Guess",
    "HybridDrafter",
    "ModelDrafter",
    "NgramDrafter",
    "RecyclingDrafter",
    "Source",
    "SuffixDrafter",
    "Target",
    "Verified",
]
