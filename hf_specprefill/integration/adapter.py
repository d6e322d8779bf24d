"""A drafter in transformers' own assisted loop.

In `model.generate(..., assistant_model=load_drafter(model))` Python picks the stock `generate` before `load_drafter`
has run. That loop would show rejected drafts to processors and draw numbers for them, so it is given none.
"""

from __future__ import annotations

from types import MethodType
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.generation import CandidateGenerator

from ..decoding.stats import Stats
from ..drafters import Drafter
from .attachment import Attachment

_ADVICE = "call load_drafter(model) on a line of its own, before model.generate"


class NoCandidates(CandidateGenerator):
    num_drafting_tokens = 1

    def __init__(self, stats: Stats) -> None:
        self._stats = stats

    def get_candidates(self, input_ids: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
        return input_ids, None

    def update_candidate_strategy(self, input_ids: Tensor, scores: Tensor, num_matches: int) -> None:
        self._stats.new_tokens += 1


def get_candidate_generator(model: PreTrainedModel, attachment: Attachment, **arguments: Any) -> CandidateGenerator:
    if not isinstance(arguments.get("assistant_model"), Drafter):
        name = "_get_candidate_generator"
        return (attachment.replaced.get(name) or MethodType(getattr(type(model), name), model))(**arguments)
    n_rows, length = arguments["input_ids"].shape
    if n_rows > 1:
        raise ValueError(f"for a batch, {_ADVICE}")
    attachment.record(stats := Stats(length, length, fallback=(reason := f"to draft in the first call too, {_ADVICE}")))
    attachment.warn_once(reason)
    return NoCandidates(stats)
