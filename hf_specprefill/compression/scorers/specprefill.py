"""Speculative Prefill (arXiv 2502.02789): the attention of the scorer's first few answer tokens, over all heads."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..options import Options
from ..reader import Question, Reader
from ..structure import TextLayout
from .base import equal_parts, sum_by_unit

_POOLING = 13


class SpecPrefillScorer:
    def __init__(self, reader: Reader, options: Options) -> None:
        self._reader = reader
        self._options = options

    def grid(self, text: str) -> list[int]:
        chunk = self._options.chunk
        return [place + 1 for place in self._reader.vocabulary.locate(text)[1][chunk - 1 :: chunk]]

    def score(self, layout: TextLayout, question: str, budget: int) -> np.ndarray:
        text, starts = layout.joined()
        ids, places = self._reader.vocabulary.locate(text)
        asked = self._reader.question(question)
        parts = equal_parts(len(ids), self._reader.text_room(self._options.look_ahead))
        values = [value for part in parts for value in self.token_scores(ids[part], asked).tolist()]
        sums, counts = sum_by_unit(starts, places, values)
        return sums / counts

    def token_scores(self, ids: list[int], question: Question) -> Tensor:
        """[tokens]: softmax over the prompt's keys, pooling, the maximum over layers and heads, the mean over steps."""
        reader, kernel = self._reader, self._options.pooling or _POOLING
        steps = []
        with reader.read(ids, None) as reading:
            tokens, prompt = question.tokens, len(reading) + len(question.tokens)
            for _ in range(self._options.look_ahead):
                layers, logits = reading.score(tokens, 1, None, keys=prompt, pooling=kernel, across="max")
                assert logits is not None
                steps.append(layers.amax(0))
                tokens = [int(logits.argmax())]
                if tokens[0] in reader.end_tokens:
                    break
        return torch.stack(steps).mean(0)[reader.span_of(ids)]
