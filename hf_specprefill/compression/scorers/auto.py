"""`method="auto"`: a model's scores, with the rules that hold whichever model gives them."""

from __future__ import annotations

import numpy as np

from ..structure import TextLayout
from .base import Scorer
from .coverage import coverage_scores, rare_lines, subject_of, wants_summary
from .lexical import named_rows

_RARE_WEIGHT = 0.5
_NAMED_WEIGHT = 2.0


class AutoScorer:
    grid = None

    def __init__(self, relevance: Scorer) -> None:
        self._relevance = relevance

    def score(self, layout: TextLayout, question: str, budget: int) -> np.ndarray:
        if wants_summary(question):
            return coverage_scores(layout, subject_of(question))
        scores = self._relevance.score(layout, question, budget)
        # Models blur rows that differ in one name or number, which is often all that a question gives.
        bonus = _NAMED_WEIGHT * named_rows(layout, question) + _RARE_WEIGHT * rare_lines(layout)
        return scores + (np.ptp(scores) or 1.0) * bonus
