"""Simple scorers to compare with. They choose among the same units as `auto`, with the same titles and delimiters."""

from __future__ import annotations

import zlib

import bm25s
import numpy as np

from ...compression.cross_encoder import CrossEncoder
from ...compression.scorers.base import Scorer
from ...compression.scorers.lexical import bm25, match
from ...compression.scorers.reranking import passages_to_read
from ...compression.structure import TextLayout


class Truncation:
    """Both ends stay and the middle goes, as in LongBench."""

    grid = None

    def score(self, layout: TextLayout, question: str, budget: int) -> np.ndarray:
        text, starts = layout.joined()
        return abs(starts / len(text) - 0.5)


class Random:
    grid = None

    def score(self, layout: TextLayout, question: str, budget: int) -> np.ndarray:
        return np.random.default_rng(zlib.crc32(question.encode())).random(len(layout.units))


class SentenceBM25:
    """BM25 on each unit alone, with the library's own tokenizer and stop words."""

    grid = None

    def score(self, layout: TextLayout, question: str, budget: int) -> np.ndarray:
        texts = [question, *map(layout.text_of, layout.units)]
        query, *units = bm25s.tokenize(texts, return_ids=False, show_progress=False)
        return bm25(units, query)


class PassageBM25:
    """The lexical half of `auto`: BM25 on passages with their titles, then on the units in them."""

    grid = None

    def score(self, layout: TextLayout, question: str, budget: int) -> np.ndarray:
        return match(layout, question).scores


class PassageReranker:
    """The model half of `auto`: a cross-encoder's score for every passage."""

    grid = None

    def __init__(self, encoder: CrossEncoder) -> None:
        self._encoder = encoder

    def score(self, layout: TextLayout, question: str, budget: int) -> np.ndarray:
        passages = passages_to_read(layout)
        return self._encoder.scores([(question, text) for text in passages.texts])[passages.of_unit]


BASELINES: dict[str, Scorer] = {
    "truncate": Truncation(),
    "random": Random(),
    "bm25": SentenceBM25(),
    "bm25-passages": PassageBM25(),
}
