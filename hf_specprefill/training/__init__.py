"""Training heads: the target answers prompts, its states are stored, and the head learns from them."""

from .api import train
from .recipe import Recipe

__all__ = ["Recipe", "train"]
