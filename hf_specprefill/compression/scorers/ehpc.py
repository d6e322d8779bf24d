"""EHPC (arXiv 2501.12959): the last rows of a few evaluator heads in one layer, after which the pass stops."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from ..heads import HeadSet, by_layer
from ..options import Options
from ..reader import Question, Reader
from ..structure import TextLayout
from .base import equal_parts, sum_by_unit


class EhpcScorer:
    def __init__(self, reader: Reader, heads: HeadSet, options: Options) -> None:
        self._reader = reader
        self._heads = by_layer(heads.ehpc)
        self._observation = options.observation or heads.observation
        self._pooling = options.pooling or heads.pooling

    def grid(self, text: str) -> range:
        """Everywhere, which makes each word a unit."""
        return range(len(text))

    def score(self, layout: TextLayout, question: str, budget: int) -> np.ndarray:
        text, starts = layout.joined()
        ids, places = self._reader.vocabulary.locate(text)
        asked = self._reader.question(question)
        parts = equal_parts(len(ids), self._reader.text_room())
        values = [value for part in parts for value in self.token_scores(ids[part], asked).tolist()]
        sums, counts = sum_by_unit(starts, places, values)
        return sums / counts

    def token_scores(self, ids: list[int], question: Question) -> Tensor:
        """[tokens]: the mean of the observed rows, pooled, and summed over the heads."""
        # Cutting the template off before pooling keeps the first token's attention sink out of the text.
        span = self._reader.span_of(ids)
        with self._reader.read(ids, self._heads) as reading:
            layers, _ = reading.score(question.tokens, self._observation, self._heads, span=span, pooling=self._pooling)
        return layers.sum(0)
