"""An answer with each token in the colour of the drafter that proposed it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle, groupby
from typing import Any

import typer

_COLOURS = ("green", "blue", "magenta", "yellow", "cyan", "red")


def coloured(tokens: Sequence[int], proposers: Sequence[str | None], tokenizer: Any) -> tuple[str, str]:
    """The text, and its legend. What no drafter proposed has no colour, and a character has that of its last token."""
    from ..drafters.suffix import common_prefix

    colours: dict[str | None, str] = dict(zip(sorted(set(filter(None, proposers))), cycle(_COLOURS)))
    text, pieces, start, n_tokens = tokenizer.decode(tokens, skip_special_tokens=True), [], 0, 0
    for name, run in groupby(proposers):
        n_tokens += len(list(run))
        end = common_prefix(text, tokenizer.decode(tokens[:n_tokens], skip_special_tokens=True))
        if end > start:
            pieces.append(typer.style(text[start:end], colours[name]) if name else text[start:end])
            start = end
    return "".join(pieces), ", ".join(typer.style(str(name), colour) for name, colour in colours.items())
