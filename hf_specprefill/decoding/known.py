"""The processors and stopping criteria whose behaviour is known, which allows short cuts."""

from __future__ import annotations

import copy
from typing import Any

import transformers
from torch import Tensor

from .sampling import QuickTopK, QuickTopP

_STATELESS_PROCESSORS = frozenset(
    getattr(transformers, name)
    for name in """
    EpsilonLogitsWarper EtaLogitsWarper ExponentialDecayLengthPenalty ForcedBOSTokenLogitsProcessor
    ForcedEOSTokenLogitsProcessor InfNanRemoveLogitsProcessor LogitNormalization MinLengthLogitsProcessor
    MinNewTokensLengthLogitsProcessor MinPLogitsWarper NoBadWordsLogitsProcessor NoRepeatNGramLogitsProcessor
    RepetitionPenaltyLogitsProcessor SequenceBiasLogitsProcessor SuppressTokensAtBeginLogitsProcessor
    SuppressTokensLogitsProcessor TemperatureLogitsWarper TopKLogitsWarper TopPLogitsWarper TypicalLogitsWarper
    """.split()  # noqa: SIM905
) | {QuickTopK, QuickTopP}


def are_stateless(processors: Any) -> bool:
    """Whether each row's scores depend on nothing but that row's tokens."""
    return all(type(processor) in _STATELESS_PROCESSORS for processor in processors)


def for_row(processors: Any, row: int) -> transformers.LogitsProcessorList:
    """Stateless processors of a batch, for one of its rows alone."""
    own = transformers.LogitsProcessorList()
    for processor in processors:
        if isinstance(padding := getattr(processor, "prompt_ignore_length", None), Tensor):
            processor = copy.copy(processor)
            processor.prompt_ignore_length = padding[row : row + 1]
        own.append(processor)
    return own


def end_tokens(criteria: Any) -> set[int]:
    ends = [c.eos_token_id for c in criteria if type(c) is transformers.EosTokenCriteria]
    return {token for tokens in ends for token in tokens.flatten().tolist()}


def are_predictable(criteria: Any) -> bool:
    """Whether rows stop at an end token or at the maximum length, and nowhere else."""
    return all(type(c) in (transformers.EosTokenCriteria, transformers.MaxLengthCriteria) for c in criteria)
