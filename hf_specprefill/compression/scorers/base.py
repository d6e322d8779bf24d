"""What a scorer is, and the arithmetic that the attention scorers share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from ..structure import Grid, TextLayout


@runtime_checkable
class Scorer(Protocol):
    """Provisional: an object of this shape can be given to `load_compressor` as its `scorer`."""

    @property
    def grid(self) -> Grid | None:
        """Where to cut prose, or None for sentences."""

    def score(self, layout: TextLayout, question: str, budget: int) -> np.ndarray:
        """One number for each of `layout.units`; the highest are kept, up to about `budget` tokens."""


def equal_parts(count: int, room: int) -> Iterator[slice]:
    """The fewest slices of at most `room` items, of equal size so that their softmax weights compare."""
    parts = -(-count // room)
    return (slice(count * part // parts, count * (part + 1) // parts) for part in range(parts))


def sum_by_unit(starts: np.ndarray, places: Sequence[int], values: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """For each unit, the sum of its tokens' values and their number (at least 1). `places` locates the tokens."""
    owners = (np.searchsorted(starts, places, side="right") - 1).clip(0)
    return np.bincount(owners, values, len(starts)), np.bincount(owners, minlength=len(starts)).clip(1)
