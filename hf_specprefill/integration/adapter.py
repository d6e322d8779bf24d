"""Drafting for transformers' own assisted loop.

In `model.generate(..., assistant_model=load_drafter(model))` Python picks the stock `generate` before `load_drafter`
has run. That loop checks one chain at a time, without our kernels. It also runs processors on rejected tokens, draws
from the generator for them, and looks for stops only after a whole run, so it is given drafts only where none of
that can change the answer.
"""

from __future__ import annotations

import sys
import time
import weakref
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import StopStringCriteria
from transformers.generation import CandidateGenerator

from ..decoding.draft_config import DraftConfig, bound_target
from ..decoding.planner import plan
from ..decoding.processors import are_predictable, are_stateless
from ..decoding.stats import Stats
from ..drafters import Drafter
from ..drafters.base import LOCK
from ..errors import Unsupported
from ..kernels.reference import TorchBackend
from ..models.families import check_model, check_positions, max_positions
from .attachment import WITHOUT_SELF_DRAFT, Attachment

_LONGEST_CHAIN = 32

# The stopping criteria of running calls, by the id of the call's own generation config.
_CRITERIA: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class ChainGenerator(CandidateGenerator):
    """Offers the drafter's best chain. With `draft_config=None` it offers nothing, which is plain decoding."""

    num_drafting_tokens = _LONGEST_CHAIN

    def __init__(
        self,
        model: Any,
        draft_config: DraftConfig | None,
        input_ids: Tensor,
        config: Any,
        stops: list[Any],
        stats: Stats,
    ) -> None:
        self._stats, self._stops = stats, stops
        self._length = stats.prompt_tokens = stats.prefilled_tokens = input_ids.shape[1]
        self._max_length = min(config.max_length, max_positions(model) or sys.maxsize)
        self._drafting = None
        if draft_config is not None:
            self._drafting = draft_config.start(input_ids[0].tolist(), False, stats)
            weakref.finalize(self, self._drafting.close)  # the stock loop does not say when it has ended
            self._curve = draft_config.cost_curve("stock assisted loop", self._length, model.device.type == "cpu")

    def get_candidates(self, input_ids: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
        self._start = time.perf_counter()
        if self._drafting is None:
            return input_ids, None
        depth = min(_LONGEST_CHAIN, self._max_length - input_ids.shape[1] - 1)
        with LOCK:
            costs = self._curve.for_planning()
        plan([self._drafting], [depth], costs, chain=True)
        candidates = torch.cat([input_ids, input_ids.new_tensor([self._drafting.tree.tokens[1:]])], 1)
        # A stop is noticed only at the token after the chain, so the chain has to end before it.
        for end in range(input_ids.shape[1] + 1, candidates.shape[1] + 1):
            if any(stop(candidates[:, :end], None).any() for stop in self._stops):
                return candidates[:, : end - 1], None
        return candidates, None

    def update_candidate_strategy(self, input_ids: Tensor, scores: Tensor, num_matches: int) -> None:
        added, self._length = input_ids.shape[1] - self._length, input_ids.shape[1]
        self._stats.new_tokens += added
        self._stats.target_passes += 1
        if self._drafting is None:
            return
        top = TorchBackend().top(scores[0], self._drafting.top_k) if self._drafting.top_k else None
        seconds = time.perf_counter() - self._start
        with LOCK:
            self._curve.record(scores.shape[1], seconds)
        self._drafting.conclude(range(added), int(input_ids[0, -1]), top, seconds)


def get_candidate_generator(model: Any, attachment: Attachment, **arguments: Any) -> CandidateGenerator:
    drafter, config = arguments.get("assistant_model"), arguments["generation_config"]
    if not isinstance(drafter, Drafter):
        return _stock(model, attachment, "_get_candidate_generator")(**arguments)
    input_ids, stats = arguments["input_ids"], Stats()
    if len(input_ids) > 1:
        raise ValueError("for a batch, call load_drafter(model) on a line of its own, before model.generate")
    attachment.record(stats)
    stops = [c for c in _CRITERIA[id(config)] if not are_predictable([c])]
    draft_config = None
    try:
        check_model(model)
        check_positions(model.config, input_ids.shape[1], config.max_length)
        stateless = are_stateless(arguments["logits_processor"]) and all(type(c) is StopStringCriteria for c in stops)
        if config.do_sample or not stateless:
            raise Unsupported("to draft with these options, call load_drafter(model) on a line of its own")
        draft_config = DraftConfig(drafter, bound_target(drafter, model, arguments.get("target_tokenizer")))
        stats.fallback = "load_drafter(model) ran inside the call, so the stock assisted loop checked the drafts"
        if drafter.needs.rounded_copy:
            attachment.warn_once("call load_drafter(model) on a line of its own", WITHOUT_SELF_DRAFT)
    except Unsupported as reason:
        stats.fallback = str(reason)
        attachment.warn_once(str(reason))
    return ChainGenerator(model, draft_config, input_ids, config, stops, stats)


def get_stopping_criteria(model: Any, attachment: Attachment, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock's, noted down because a candidate generator is not shown them."""
    criteria = _stock(model, attachment, "_get_stopping_criteria")(generation_config, *args, **kwargs)
    _CRITERIA[id(generation_config)] = criteria
    return criteria


def _stock(model: Any, attachment: Attachment, name: str) -> Any:
    return attachment.replaced.get(name) or MethodType(getattr(type(model), name), model)
