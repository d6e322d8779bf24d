"""Scoring tokens with only a part of a large output layer, as in FR-Spec (Zhao et al., 2025)."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ...kernels.reference import Top
from ...models.layers import text_config
from ..weights import Weights
from .candidates import Candidates, Vocabulary, as_tokens, likeliest, runs

DRAFT_VOCAB_SIZE = 32_768
_RECENT = 1024


class TrimmedOutput:
    """The head's own output layer `table`, or else the target's. Its rows are for `tokens`, or else for all in order.

    A tokenizer numbers its tokens roughly by frequency. So of a layer with more than twice `count` rows, only the
    first `count` are scored, with the text's recent tokens. A text that is mostly made of other tokens, as in a
    language whose tokens come late, is scored with the whole layer.
    """

    def __init__(
        self, weights: Weights, count: int | None, table: Tensor | None = None, tokens: Sequence[int] | None = None
    ) -> None:
        size = weights.vocab_size if table is None else len(table)
        is_trimmed = count is not None and tokens is None and size > 2 * count
        common = tokens or range(count if count and is_trimmed else size)
        self.vocabulary = Vocabulary(
            common,
            bias=torch.zeros(len(common), dtype=torch.float32, device=weights.output_device),
            n_recent=_RECENT if is_trimmed else 0,
            size=size,
            row_size=text_config(weights.model.config).hidden_size if table is None else table.shape[1],
            dtype=weights.dtype,
            rows=partial(_rows, table),
        )
        self._whole = None if table is None else weights.linear(table)
        self._first_rows = None
        if is_trimmed:
            rows, _ = _rows(table, torch.arange(len(common), device=weights.output_device), weights)
            self._first_rows = weights.linear(rows.to(weights.model.dtype))

    def logits(self, hidden: Tensor, weights: Weights) -> Tensor:
        """The logits [nodes, rows] of the whole layer."""
        return (self._whole or weights.logits)(hidden)

    def top(self, hidden: Tensor, candidates: Sequence[Candidates], weights: Weights) -> Top:
        if self._first_rows is None:
            return as_tokens(likeliest(self.logits(hidden, weights)), candidates)
        if any(own.are_mostly_rare for own in candidates):
            return likeliest(self.logits(hidden, weights))
        rare = [
            weights.backend.linear(hidden[run].to(own.table), own.table) + own.bias[-_RECENT:]
            for own, run in runs(candidates)
        ]
        return as_tokens(likeliest(torch.cat([self._first_rows(hidden), torch.cat(rare)], 1)), candidates)


def _rows(table: Tensor | None, tokens: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
    rows = weights.output_rows(tokens) if table is None else table[tokens]
    return rows, torch.zeros(len(tokens), dtype=torch.float32, device=tokens.device)
