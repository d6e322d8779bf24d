"""Drafters: the protocol, and one file for each method."""

from .base import Context, Drafter, Guess, Needs, Source, States, Verified
from .heads import published  # noqa: F401 (importing it registers its converters)
from .heads.drafters import DLiteDrafter, OwlDrafter
from .howl import HowlDrafter
from .hybrid import HybridDrafter
from .model import ModelDrafter
from .ngram import NgramDrafter
from .recycling import RecyclingDrafter
from .suffix import SuffixDrafter
from .target import Target

__all__ = [
    "Context",
    "DLiteDrafter",
    "Drafter",
    "Guess",
    "HowlDrafter",
    "HybridDrafter",
    "ModelDrafter",
    "Needs",
    "NgramDrafter",
    "OwlDrafter",
    "RecyclingDrafter",
    "Source",
    "States",
    "SuffixDrafter",
    "Target",
    "Verified",
]
