"""`auto` with a causal scorer: evaluator heads from several layers, read at the question's own rows, fused with BM25.

The text is read in blocks that do not depend on the question, each on its own. Cost is then linear, a block's keys
serve every later question, and BM25 can choose which blocks are worth reading. Weights compare across blocks because
these heads rest on the first token when a block holds nothing for them.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from ..heads import HeadSet, by_layer
from ..options import Options
from ..reader import Question, Reader
from ..structure import Range, TextLayout
from ..structure.layout import divide, paragraphs
from .base import equal_parts, sum_by_unit
from .coverage import spread_order
from .lexical import Match, match, passages_of, peak_at_one

_BLOCK_BYTES = 2200  # about 500 tokens in most scripts
_FEWEST_TOKENS_READ = 2048
_CONFIDENT = 0.6
_LEXICAL_WEIGHT = 1.5
_PASSAGE_WEIGHT = 0.5


class FusedScorer:
    grid = None

    def __init__(self, reader: Reader, heads: HeadSet, options: Options) -> None:
        self._reader = reader
        self._heads = by_layer(heads.auto or heads.ehpc)
        self._read_tokens = options.read_tokens

    def score(self, layout: TextLayout, question: str, budget: int) -> np.ndarray:
        lexical = match(layout, question)
        attention = peak_at_one(self._attention(layout, question, lexical, self._tokens_to_read(lexical, budget)))
        passages = passages_of(layout)
        best_of_passage = np.zeros(passages.max() + 1)
        np.maximum.at(best_of_passage, passages, attention)
        # Words count for as much as they are found: a reworded question is left to the model.
        by_words = _LEXICAL_WEIGHT * lexical.confidence * lexical.scores
        return attention + _PASSAGE_WEIGHT * best_of_passage[passages] + by_words

    def _tokens_to_read(self, lexical: Match, budget: int) -> int:
        enough = max(_FEWEST_TOKENS_READ, 2 * budget)
        return self._read_tokens or (enough if lexical.confidence >= _CONFIDENT else 2 * enough)

    def _attention(self, layout: TextLayout, question: str, lexical: Match, tokens_to_read: int) -> np.ndarray:
        """For each unit, the attention on it over the root of its length; zero where its block was not read."""
        text, starts = layout.joined()
        asked = self._reader.question(question)
        places: list[int] = []
        values: list[float] = []
        for start, end in _best_first(blocks(text), starts, lexical.scores):
            ids, offsets = self._reader.vocabulary.locate(text[start:end])
            if places and len(places) + len(ids) // 2 > tokens_to_read:
                break
            places += [start + place for place in offsets]
            for part in equal_parts(len(ids), self._reader.text_room()):
                values += self.token_scores(ids[part], asked).tolist()
        sums, counts = sum_by_unit(starts, places, values)
        return sums / np.sqrt(counts)

    def token_scores(self, ids: list[int], question: Question) -> Tensor:
        """[tokens]: the mean over the question's rows, summed over the heads."""
        words = question.tokens[: question.words]
        with self._reader.read(ids, self._heads) as reading:
            layers, _ = reading.score(words, len(words), self._heads, span=self._reader.span_of(ids))
        return layers.sum(0)


def blocks(text: str) -> list[Range]:
    """Runs of whole paragraphs, or of the lines and sentences of a long one, of about equal size."""
    size = _BLOCK_BYTES * len(text) // len(text.encode())
    ranges: list[Range] = []
    for paragraph in paragraphs(text, 0, len(text)):
        for start, end in divide(text, *paragraph, size):
            if ranges and (start + end) // 2 - ranges[-1][0] <= size:
                start = ranges.pop()[0]
            ranges.append((start, end))
    # A short block would draw more attention for each of its tokens.
    if len(ranges) > 1 and ranges[-1][1] - ranges[-2][0] <= 1.4 * size:
        ranges[-2:] = [(ranges[-2][0], ranges[-1][1])]
    return ranges


def _best_first(ranges: list[Range], starts: np.ndarray, scores: np.ndarray) -> Iterator[Range]:
    """Blocks by the best unit that starts in them; ties are spread over the text."""
    best = np.zeros(len(ranges))
    np.maximum.at(best, (np.searchsorted([start for start, _ in ranges], starts, side="right") - 1).clip(0), scores)
    return (ranges[index] for index in np.lexsort((spread_order(len(ranges)), -best)))
