"""The one procedure by which every input meets a limit: units, scores, selection, and a count of the result."""

from __future__ import annotations

import functools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain

import numpy as np

from .assembly import LONGEST_KEPT_SPACE, Document, Piece, assemble, text_of
from .identifiers import MOST_PROTECTED_TOKENS, ROOM_FOR_IDENTIFIERS, protected_records
from .results import Span
from .scorers.base import Scorer
from .scorers.coverage import coverage_scores
from .selection import select, with_needs
from .structure import Range, TextLayout, split
from .tokens import Counter

_SHARE_BY_SCORE = 0.6

# The tokens that some pieces of each document would take.
Measure = Callable[[list[list[Piece]]], int]


@dataclass(frozen=True)
class Shortened:
    pieces: list[list[Piece]]
    original_tokens: int
    tokens: int
    candidates: list[Span] = field(default_factory=list)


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

    def pinned_tokens(self, document: Document) -> int:
        return sum(self.counter.count(document.text[start:end]) for start, end in merged(document.pins))

    def shorten(
        self,
        documents: Sequence[Document],
        question: str,
        allowance: Callable[[int], int],
        most: float = math.inf,
        measure: Measure | None = None,
    ) -> Shortened:
        """Keep the pins and an `allowance` of the other tokens, within `most` tokens in all.

        The result is longer only if what must stay is: the pins and the identifiers, with the marks and brackets
        around them. Tokens are those of each document, unless a `measure` counts them.
        """

        def count(pieces: list[list[Piece]]) -> int:
            return sum(self.counter.count(text_of(kept, one.text)) for kept, one in zip(pieces, documents, strict=True))

        measure = measure or count
        whole: list[list[Piece]] = [
            [Span(number, 0, len(document.text), 1.0)] if document.text else []
            for number, document in enumerate(documents)
        ]
        tokens = measure(whole)
        pinned = min(tokens, sum(map(self.pinned_tokens, documents)))
        limit = int(min(pinned + allowance(tokens - pinned), most))
        if limit >= tokens:
            return Shortened(whole, tokens, tokens)

        density = max(1, tokens) / max(1, sum(len(document.text) for document in documents))
        aim = max(0, limit - pinned)
        grid = self.scorer.grid if question.strip() else None
        room = max(int(aim / density), ROOM_FOR_IDENTIFIERS * any(one.known is not None for one in documents))
        layout = split([document.text for document in documents], room, grid)
        costs = self.counter.estimate(_with_leading_space(layout), density)
        pins, forced = _place_pins(layout, documents)
        # The model runs only if its scores will decide something.
        score = functools.cache(functools.partial(self._score, layout, question, max(1, aim)))
        scores = [0.0] * len(layout.units)

        def build(kept: set[int]) -> list[list[Piece]]:
            return assemble(layout, documents, scores, sorted(kept), pins, self.delimiter, self.counter.markers)

        if protected := _protected(layout, documents, score, costs):
            # Identifiers use up the allowance first, but leave running text its own share.
            forced |= protected
            prose = sum(
                costs[index] for index, unit in enumerate(layout.units) if unit.kind == "prose" and index not in forced
            )
            floor = measure(build(forced))
            limit = int(min(most, max(limit, floor + aim * prose // max(1, tokens - pinned))))
            aim = limit - floor
        scores = score() if aim > 0 else scores
        order = _in_order(layout, documents, pins, scores, costs, aim)
        gap_cost = self.counter.count(self.delimiter)
        # Costs are estimates, since tokens merge across joins: only the count of the assembled text is trusted.
        step = 1
        while True:
            pieces = build(select(layout.units, order, costs, gap_cost, aim, forced) if aim > 0 else forced)
            size = measure(pieces)
            if size <= limit or aim <= 0:
                break
            aim -= max(step, min(size - limit, aim // 2))
            step *= 2
        if size > limit and not any(document.pins or document.is_turn for document in documents):
            pieces, size = [[] for _ in documents], 0  # not even a mark fits
        if size >= tokens:
            return Shortened(whole, tokens, tokens)
        pairs = zip(layout.units, scores, strict=True)
        return Shortened(pieces, tokens, size, [Span(unit.document, unit.start, unit.end, s) for unit, s in pairs])

    def _score(self, layout: TextLayout, question: str, allowance: int) -> list[float]:
        if not layout.units:
            return []
        scores = self.scorer.score(layout, question, allowance) if question.strip() else coverage_scores(layout)
        if np.shape(scores) != (len(layout.units),) or not np.isfinite(scores).all():
            raise ValueError(f"{type(self.scorer).__name__} did not give one finite score for each unit")
        return np.asarray(scores, dtype=float).tolist()


def _protected(
    layout: TextLayout, documents: Sequence[Document], score: Callable[[], list[float]], costs: list[int]
) -> set[int]:
    """The units that hold each turn's identifiers; of too many, the records with the best scores."""
    kept: set[int] = set()
    for number, document in enumerate(documents):
        records = [] if document.known is None else protected_records(layout, number, document.known)
        left = MOST_PROTECTED_TOKENS
        if sum(costs[index] for index in with_needs(layout.units, chain(*records))) > left:
            records.sort(key=lambda record: -max(score()[index] for index in record))
        for record in records:
            group = with_needs(layout.units, record, kept)
            if (cost := sum(costs[index] for index in group)) <= left:
                kept |= group
                left -= cost
    return kept


def _in_order(
    layout: TextLayout,
    documents: Sequence[Document],
    pins: list[list[Range]],
    scores: list[float],
    costs: list[int],
    allowance: int,
) -> list[int]:
    """The headers of pinned text, the best units, the best of each required document that those miss, and the rest."""
    units = layout.units
    order = np.argsort(-np.array(scores), kind="stable").tolist()
    leading = bisect_right(list(accumulate(costs[index] for index in order)), _SHARE_BY_SCORE * allowance) or 1
    served = {units[index].document for index in order[:leading]}
    best = {units[index].document: index for index in reversed(order) if units[index].close is None}
    missed = [best[number] for number in best if number not in served and documents[number].is_required]
    ends = [(unit.document, unit.end) for unit in units] if any(pins) else []
    under_pins = (bisect_right(ends, (number, start)) for number, ranges in enumerate(pins) for start, _ in ranges)
    headers = [need for index in under_pins for unit in units[index : index + 1] for need in unit.needs[:1]]
    # A caller's requirement comes before any score. That no turn is left empty is only a preference.
    first = [best[number] for number in best if documents[number].is_required and not documents[number].is_turn]
    return first + headers + order[:leading] + sorted(missed, key=costs.__getitem__) + order[leading:]


def _with_leading_space(layout: TextLayout) -> list[str]:
    """Each unit's text with the white space before it, which stays when its neighbour does."""
    texts = []
    for unit in layout.units:
        source = layout.documents[unit.document]
        before = source[max(0, unit.start - LONGEST_KEPT_SPACE) : unit.start]
        texts.append(before[len(before.rstrip()) :] + source[unit.start : unit.end])
    return texts


def _place_pins(layout: TextLayout, documents: Sequence[Document]) -> tuple[list[list[Range]], set[int]]:
    """The pins that stay exact ranges, and the units under the others.

    A pin that touches JSON becomes units so that the value stays valid, and so do a turn's, so that no line is split.
    """
    units = layout.units
    starts = [(unit.document, unit.start) for unit in units]
    ends = [(unit.document, unit.end) for unit in units]
    roots = [unit for unit in units if unit.parent is None and (unit.kind == "json" or unit.close is not None)]
    root_ends = [(root.document, root.end if root.close is None else root.close + 1) for root in roots]
    exact: list[list[Range]] = [[] for _ in documents]
    forced: list[int] = []
    for number, document in enumerate(documents):
        for start, end in merged(document.pins):
            following = bisect_right(root_ends, (number, start))
            is_json = following < len(roots) and (roots[following].document, roots[following].start) < (number, end)
            if is_json or document.is_turn:
                forced += range(bisect_right(ends, (number, start)), bisect_left(starts, (number, end)))
            if not is_json:
                exact[number].append((start, end))
    return exact, with_needs(units, forced)
