"""The path that every input takes: units, scores, selection, and a count of the result against its limit."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from .assembly import LONGEST_KEPT_SPACE, Piece, assemble
from .results import Span
from .scorers.base import Scorer
from .scorers.coverage import coverage_scores
from .selection import select, with_needs
from .structure import Layout, Range, split
from .tokens import Counter

_SHARE_BY_SCORE = 0.6

# The tokens that some pieces of each document would take.
Measure = Callable[[list[list[Piece]]], int]


@dataclass(frozen=True)
class Document:
    """A text to shorten, with the ranges of it that must stay. A chat's turn should not come back empty."""

    text: str
    pins: list[Range] = field(default_factory=list)
    is_turn: bool = False

    def pinned_tokens(self, counter: Counter) -> int:
        return sum(counter.count(self.text[start:end]) for start, end in merged(self.pins))


@dataclass(frozen=True)
class Shortened:
    pieces: list[list[Piece]]
    tokens: int
    candidates: list[Span]


def merged(ranges: Iterable[Range]) -> list[Range]:
    """Ranges in order, with those that touch joined."""
    result: list[Range] = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        elif start < end:
            result.append((start, end))
    return result


@dataclass(frozen=True)
class Shortener:
    scorer: Scorer
    counter: Counter
    delimiter: str

    def shorten(
        self, documents: Sequence[Document], question: str, tokens: int, pinned: int, allowance: int, measure: Measure
    ) -> Shortened:
        """Keep the `pinned` tokens and at most `allowance` more, of documents that hold `tokens` in all.

        Only pins exceed that: the delimiters between them, and the JSON values around them, always stay.
        """
        density = max(1, tokens) / max(1, sum(len(document.text) for document in documents))
        grid = self.scorer.grid if question.strip() else None
        layout = split([document.text for document in documents], int(allowance / density), grid)
        pins, forced = _place_pins(layout, documents)
        scores = self._score(layout, question, allowance)
        order = np.argsort(-np.array(scores), kind="stable").tolist()
        costs = self.counter.estimate(_with_leading_space(layout), density)
        order = _with_every_turn(layout, documents, order, costs, allowance)
        gap_cost = self.counter.count(self.delimiter)
        # Costs are estimates, since tokens merge across joins: only the count of the assembled text is trusted.
        aim, step = allowance, 1
        while True:
            kept = select(layout.units, order, costs, gap_cost, aim, forced)
            pieces = assemble(layout, scores, sorted(kept), pins, self.delimiter, self.counter.markers)
            size = measure(pieces)
            if size <= pinned + allowance or aim <= 0:
                break
            aim -= max(step, min(size - pinned - allowance, aim // 2))
            step *= 2
        pairs = zip(layout.units, scores, strict=True)
        return Shortened(pieces, size, [Span(unit.document, unit.start, unit.end, score) for unit, score in pairs])

    def _score(self, layout: Layout, question: str, allowance: int) -> list[float]:
        if not layout.units or allowance <= 0:
            return [0.0] * len(layout.units)
        scores = self.scorer.score(layout, question, allowance) if question.strip() else coverage_scores(layout)
        if np.shape(scores) != (len(layout.units),) or not np.isfinite(scores).all():
            raise ValueError(f"{type(self.scorer).__name__} did not give one finite score for each unit")
        return np.asarray(scores, dtype=float).tolist()


def _with_every_turn(
    layout: Layout, documents: Sequence[Document], order: list[int], costs: list[int], allowance: int
) -> list[int]:
    """After the best units, the best of each turn that they leave empty: models copy empty turns, APIs refuse them."""
    leading = bisect_right(list(accumulate(costs[index] for index in order)), _SHARE_BY_SCORE * allowance) or 1
    served = {layout.units[index].document for index in order[:leading]}
    best = {layout.units[index].document: index for index in reversed(order) if layout.units[index].close is None}
    empty = [number for number in best if number not in served and documents[number].is_turn]
    return order[:leading] + sorted((best[number] for number in empty), key=costs.__getitem__) + order[leading:]


def _with_leading_space(layout: Layout) -> list[str]:
    """Each unit's text with the white space before it, which stays when its neighbour does."""
    texts = []
    for unit in layout.units:
        source = layout.documents[unit.document]
        before = source[max(0, unit.start - LONGEST_KEPT_SPACE) : unit.start]
        texts.append(before[len(before.rstrip()) :] + source[unit.start : unit.end])
    return texts


def _place_pins(layout: Layout, documents: Sequence[Document]) -> tuple[list[list[Range]], set[int]]:
    """Pins stay exact ranges, except that one that touches JSON becomes the units under it, so that it stays valid."""
    units = layout.units
    starts = [(unit.document, unit.start) for unit in units]
    ends = [(unit.document, unit.end) for unit in units]
    roots = [unit for unit in units if unit.kind == "json" and unit.parent is None]
    root_ends = [(root.document, root.end if root.close is None else root.close + 1) for root in roots]
    exact: list[list[Range]] = [[] for _ in documents]
    forced: list[int] = []
    for number, document in enumerate(documents):
        for start, end in merged(document.pins):
            following = bisect_right(root_ends, (number, start))
            if following < len(roots) and (roots[following].document, roots[following].start) < (number, end):
                forced += range(bisect_right(ends, (number, start)), bisect_left(starts, (number, end)))
            else:
                exact[number].append((start, end))
    return exact, with_needs(units, forced)
