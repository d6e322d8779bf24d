"""An answer with each token in the colour of the drafter that proposed it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import typer

_COLOURS = ("green", "blue", "magenta", "yellow", "cyan", "red")


def coloured(tokens: Sequence[int], proposers: Sequence[str | None], tokenizer: Any) -> tuple[str, str]:
    """The text, and its legend. What no drafter proposed has no colour."""
    colours: dict[str | None, str] = dict(zip(sorted(set(filter(None, proposers))), cycle(_COLOURS)))
    pieces, start, shown = [], 0, 0
    for end, name in enumerate(proposers, 1):
        # A token's text depends on its neighbours, and may be only a part of a character.
        before, text = (tokenizer.decode(tokens[start:stop], skip_special_tokens=True) for stop in (shown, end))
        if end == len(proposers) or not text.endswith("\N{REPLACEMENT CHARACTER}"):
            pieces.append(typer.style(text[len(before) :], colours[name]) if name else text[len(before) :])
            start, shown = shown, end
    return "".join(pieces), ", ".join(typer.style(str(name), colour) for name, colour in colours.items())
