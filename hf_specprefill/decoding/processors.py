"""The processors and stopping criteria whose behaviour is known, which allows short cuts.

On a CPU, stock's top-k and top-p would cost a third of a pass, so they have quicker forms with the same results.
"""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper


def _is_plain(scores: Tensor) -> bool:
    return scores.is_cpu and scores.dtype == torch.float32 and not scores.requires_grad


class QuickTopK:
    """Stock top-k, which needs only the k-th largest score."""

    def __init__(self, stock: TopKLogitsWarper) -> None:
        self._stock = stock

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        stock = self._stock
        if not _is_plain(scores):
            return stock(input_ids, scores)
        values, place = scores.numpy(), max(0, scores.shape[-1] - stock.top_k)
        least_kept = np.partition(values, place)[:, place, None]
        return torch.from_numpy(np.where(values < least_kept, np.float32(stock.filter_value), values))


class QuickTopP:
    """Stock top-p, sorting only the values that earlier processors have left.

    The cut may fall among equal scores, as it often does in 16 bits. Which of those stock drops depends on its sort of
    the whole vocabulary, so it is then left to decide.
    """

    def __init__(self, stock: TopPLogitsWarper) -> None:
        self.stock = stock

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        filtered, tied = self.keeping_ties(input_ids, scores)
        return filtered if tied is None else self.stock(input_ids, scores)

    def keeping_ties(self, input_ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor | None]:
        """The result with all of the equal scores kept. If there are any, also that score for each row, or NaN."""
        if not _is_plain(scores) or not np.isfinite(scores.numpy().max(-1)).all():
            return self.stock(input_ids, scores), None
        cuts, are_tied = (np.array(column) for column in zip(*map(self._cut, scores.numpy()), strict=True))
        if self.stock.filter_value != -math.inf and (are_tied.any() or np.isinf(cuts).any()):
            return self.stock(input_ids, scores), None
        filtered = np.where(scores.numpy() < cuts[:, None], np.float32(self.stock.filter_value), scores.numpy())
        tied = torch.from_numpy(np.where(are_tied, cuts, np.nan)) if are_tied.any() else None
        return torch.from_numpy(filtered), tied

    def _cut(self, row: np.ndarray) -> tuple[np.float32, bool]:
        """The least score that is kept, and whether an equal one is dropped."""
        values = row[row != -np.inf]
        n_absent, ordered = len(row) - len(values), np.full_like(row, -np.inf)  # the softmax's rounding needs them all
        ordered[n_absent:] = np.sort(values)
        sums = torch.from_numpy(ordered).softmax(-1)[n_absent:].cumsum(-1)
        n_dropped = n_absent + int((sums <= 1 - self.stock.top_p).sum())
        n_dropped = min(n_dropped, max(0, len(row) - self.stock.min_tokens_to_keep))
        return ordered[n_dropped], n_dropped > n_absent and ordered[n_dropped - 1] == ordered[n_dropped]


_QUICK = {TopKLogitsWarper: QuickTopK, TopPLogitsWarper: QuickTopP}


def quickened(processors: Any) -> Any:
    if type(processors) is not LogitsProcessorList:
        return processors
    return LogitsProcessorList(_QUICK[type(one)](one) if type(one) in _QUICK else one for one in processors)


_IGNORING_THE_TEXT = frozenset(
    getattr(transformers, name)
    for name in """
    EpsilonLogitsWarper EtaLogitsWarper InfNanRemoveLogitsProcessor LogitNormalization MinPLogitsWarper
    SuppressTokensLogitsProcessor TemperatureLogitsWarper TopKLogitsWarper TopPLogitsWarper TypicalLogitsWarper
    """.split()  # noqa: SIM905
) | {QuickTopK, QuickTopP}
_STATELESS_PROCESSORS = _IGNORING_THE_TEXT | {
    getattr(transformers, name)
    for name in """
    ExponentialDecayLengthPenalty ForcedBOSTokenLogitsProcessor ForcedEOSTokenLogitsProcessor MinLengthLogitsProcessor
    MinNewTokensLengthLogitsProcessor NoBadWordsLogitsProcessor NoRepeatNGramLogitsProcessor
    RepetitionPenaltyLogitsProcessor SequenceBiasLogitsProcessor SuppressTokensAtBeginLogitsProcessor
    """.split()  # noqa: SIM905
}
_STOCK_CRITERIA = {
    getattr(transformers, f"{name}Criteria") for name in ("EosToken", "MaxLength", "MaxTime", "StopString")
}


def are_stateless(processors: Any) -> bool:
    """Whether each row's scores depend on nothing but that row's tokens."""
    return all(type(processor) in _STATELESS_PROCESSORS for processor in processors)


def can_take_any_node(processors: Any) -> bool:
    """Whether they may be shown drafts. Eta sampling raises on the scores of one that has overflowed."""
    return are_stateless(processors) and not any(type(one) is transformers.EtaLogitsWarper for one in processors)


def ignores_the_text(processor: Any) -> bool:
    return type(processor) in _IGNORING_THE_TEXT


def for_row(processors: Any, row: int | Tensor) -> LogitsProcessorList:
    """Stateless processors of a batch, for one of its rows alone, or for a new batch of the rows with these indices."""
    own = LogitsProcessorList()
    for processor in processors:
        if isinstance(padding := getattr(processor, "prompt_ignore_length", None), Tensor):
            processor = copy.copy(processor)
            processor.prompt_ignore_length = (
                padding[row : row + 1] if isinstance(row, int) else padding.to(row.device)[row]
            )
        own.append(processor)
    return own


def end_tokens(criteria: Any) -> set[int]:
    ends = [c.eos_token_id for c in criteria if type(c) is transformers.EosTokenCriteria]
    return {token for tokens in ends for token in tokens.flatten().tolist()}


def only_count(criteria: Any) -> bool:
    """Whether they look only for end tokens and a length, and have no reason to warn of that length."""
    limits = [one for one in criteria if type(one) is not transformers.EosTokenCriteria]
    is_limit = [type(one) for one in limits] == [transformers.MaxLengthCriteria]
    return is_limit and limits[0].max_length <= (limits[0].max_position_embeddings or math.inf)


def are_stock(criteria: Any) -> bool:
    """Whether the criteria take tokens on the CPU, wherever the model is, and draw no random numbers."""
    return all(type(criterion) in _STOCK_CRITERIA for criterion in criteria)
