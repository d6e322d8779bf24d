"""Finding the structure of a text and cutting it into units. One text may mix prose, code, markup, lines and JSON."""

from .layout import DOCUMENT_BREAK, Grid, Range, TextLayout, Unit
from .splitting import code_ranges, split

Layout = TextLayout  # the name that scorers written for 0.1.0 import

__all__ = ["DOCUMENT_BREAK", "Grid", "Range", "TextLayout", "Unit", "code_ranges", "split"]
