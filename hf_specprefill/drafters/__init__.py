"""Drafters: the protocol, and one file for each method."""

from .base import Context, Drafter, Guess, Needs, Source, States, Verified
from .heads import eagle3_formats, published  # noqa: F401 (importing them registers their converters)
from .heads.drafters import DLiteDrafter, OwlDrafter
from .heads.eagle3 import Eagle3Drafter
from .heads.gemma4 import Gemma4Drafter
from .heads.mtp import MtpDrafter
from .howl import HowlDrafter
from .hybrid import HybridDrafter
from .model import ModelDrafter
from .neural import NeuralSource, Node, Proposer
from .ngram import NgramDrafter
from .recycling import RecyclingDrafter
from .self_draft import SelfDrafter
from .suffix import SuffixDrafter
from .target import Target

__all__ = [
    "Context",
    "DLiteDrafter",
    "Drafter",
    "Eagle3Drafter",
    "Gemma4Drafter",
    "Guess",
    "HowlDrafter",
    "HybridDrafter",
    "ModelDrafter",
    "MtpDrafter",
    "Needs",
    "NeuralSource",
    "NgramDrafter",
    "Node",
    "OwlDrafter",
    "Proposer",
    "RecyclingDrafter",
    "SelfDrafter",
    "Source",
    "States",
    "SuffixDrafter",
    "Target",
    "Verified",
]
