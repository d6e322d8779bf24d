"""The processors and stopping criteria whose behaviour is known, which allows short cuts."""

from __future__ import annotations

from typing import Any

import transformers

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


def are_predictable(criteria: Any) -> bool:
    """Whether rows stop at an end token or at the maximum length, and nowhere else."""
    return all(type(c) in (transformers.EosTokenCriteria, transformers.MaxLengthCriteria) for c in criteria)
