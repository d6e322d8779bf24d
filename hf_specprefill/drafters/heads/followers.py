"""The tokens that followed the end of a text when it last occurred before.

A head that sees one position cannot look back, and so cannot copy from its prompt. It is told these tokens instead, and
learns from the target's state how far to trust each.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable

MATCH_LENGTHS = (1, 2, 3, 5)
WINDOW = 4096
"""The tokens at the end of a text that are searched."""


def as_text(tokens: Iterable[int]) -> str:
    """A character for each token, so that the search is that of `str`."""
    return "".join([chr(token % (sys.maxunicode + 1)) for token in tokens])


def followers(text: str, end: int) -> list[int]:
    """For each match length, the token after the latest earlier copy of the tokens before `end`, or -1."""
    found = []
    for length in MATCH_LENGTHS:
        if length >= end or (start := text.rfind(text[end - length : end], max(0, end - WINDOW), end - 1)) < 0:
            break
        found.append(ord(text[start + length]))
    return found + [-1] * (len(MATCH_LENGTHS) - len(found))
