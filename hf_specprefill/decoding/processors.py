"""The processors and stopping criteria whose behaviour is known, which allows short cuts."""

from __future__ import annotations

import copy
from typing import Any

import transformers
from torch import Tensor

from .sampling import QuickTopK, QuickTopP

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
_PREDICTABLE_CRITERIA = (transformers.EosTokenCriteria, transformers.MaxLengthCriteria)
_STOCK_CRITERIA = (*_PREDICTABLE_CRITERIA, transformers.MaxTimeCriteria, transformers.StopStringCriteria)


def are_stateless(processors: Any) -> bool:
    """Whether each row's scores depend on nothing but that row's tokens."""
    return all(type(processor) in _STATELESS_PROCESSORS for processor in processors)


def can_take_any_node(processors: Any) -> bool:
    """Whether they may be shown drafts. Eta sampling raises on the scores of one that has overflowed."""
    return are_stateless(processors) and not any(type(one) is transformers.EtaLogitsWarper for one in processors)


def ignores_the_text(processor: Any) -> bool:
    return type(processor) in _IGNORING_THE_TEXT


def for_row(processors: Any, row: int | Tensor) -> transformers.LogitsProcessorList:
    """Stateless processors of a batch, for one of its rows alone, or for a new batch of the rows with these indices."""
    own = transformers.LogitsProcessorList()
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


def are_predictable(criteria: Any) -> bool:
    """Whether rows stop at an end token or at the maximum length, and nowhere else."""
    return all(type(criterion) in _PREDICTABLE_CRITERIA for criterion in criteria)


def can_run_on_host(criteria: Any) -> bool:
    """Whether the criteria take tokens on the CPU, wherever the model is."""
    return all(type(criterion) in _STOCK_CRITERIA for criterion in criteria)
