"""Comparing a model's accelerated output with stock generation.

Our kernels add up in another order than torch's, so the logits differ by rounding, and a token can change where two
are almost equally likely. Both are judged by the logit gap: how far one token's logit lies below the best token's.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..drafters import SuffixDrafter
from ..engine.engine import Engine
from ..errors import Unsupported
from ..integration.api import enable, last_stats
from ..kernels.matrix import has_block_layers
from .workloads import encode

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_NEW_TOKENS, _FEWEST_TOKENS, _SECONDS = 24, 8, 8.0  # for each stock answer; a slow model gives fewer tokens
_PROMPTS = ("List the days of the week, twice.", "What is rain?")
_LIKELY_TOKENS = 10
# In rounding steps. On real models, the worst of a test's several hundred gaps is off by up to three steps.
_NEAR_TIE, _LARGEST_ERROR = 2, 4
# In logits. Where rounding could explain more than this, a fault would pass for it.
_WIDEST_NEAR_TIE, _WIDEST_ERROR = 0.5, 1.0
# Rounding in the layers adds up to more than one step of fp32, and does not vanish where the logits are small.
_FINEST_PRECISION, _SMALLEST_LOGIT = 1e-5, 16.0
# Every token can be drawn, so that the gap between two tokens says how close the draw was.
_SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": None}


@dataclass(frozen=True)
class Difference:
    row: int
    step: int
    gap: float | None
    """How far the reference's logit for its own token was above that for the other token."""


class Outcome(Enum):
    SAME = auto()
    NEAR_TIE = auto()
    UNDECIDED = auto()
    MISMATCH = auto()
    FALLBACK = auto()


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    outcome: Outcome | None = None
    gap: float = 0.0
    """The largest logit gap between stock's token and ours."""

    @property
    def failed(self) -> bool:
        return self.outcome is Outcome.MISMATCH


def first_differences(
    expected: Sequence[Sequence[int]], actual: Sequence[Sequence[int]], logits: Sequence[Tensor] | None
) -> list[Difference]:
    """The first difference in each row that has one. `logits` holds the reference's [rows, vocabulary] by step."""
    differences = []
    for row, (theirs, ours) in enumerate(zip(expected, actual, strict=True)):
        step = next((i for i, (a, b) in enumerate(zip(theirs, ours, strict=False)) if a != b), None)
        if step is not None:
            gap = float(logits[step][row, theirs[step]] - logits[step][row, ours[step]]) if logits else None
            differences.append(Difference(row, step, gap))
        elif len(theirs) != len(ours):
            differences.append(Difference(row, min(len(theirs), len(ours)), None))
    return differences


def check(model: PreTrainedModel, tokenizer: Any) -> Iterator[Finding]:
    """Describe the paths that a model takes, then compare short greedy, sampled and batched answers with stock's."""
    yield Finding("model", f"{type(model).__name__}, {str(model.dtype).removeprefix('torch.')}, on {model.device}")
    try:
        engine = Engine(model)
    except Unsupported as reason:
        yield Finding("drafting", f"no, every call runs stock generate: {reason}", Outcome.FALLBACK)
        return
    yield Finding("kernels", f"{engine.backend.name}: {engine.description}")
    enable(model, None, prefix_cache=0)
    chats = [[{"role": "user", "content": prompt}] for prompt in _PROMPTS]
    for subject, rows, sampled in (("greedy", chats[:1], False), ("sampled", chats[1:], True), ("batch", chats, False)):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "hf_specprefill is using stock")
            yield _compare(subject, model, encode(rows, tokenizer, model), sampled)


def verdict(findings: Sequence[Finding], *, is_quantised: bool = False) -> str:
    """What the findings mean to a user, in one sentence."""
    compared = [finding for finding in findings if finding.outcome not in (None, Outcome.FALLBACK)]
    near_ties = [finding for finding in compared if finding.outcome is Outcome.NEAR_TIE]
    if any(finding.failed for finding in compared):
        return "Do not enable this model: it differs from stock generate by more than rounding, so please report it."
    if not compared:
        return "Enabling this model is harmless but will not speed it up, because its calls run stock generate."
    if any(finding.outcome is Outcome.UNDECIDED for finding in compared):
        return "This model's logits are rounded too coarsely to rule out a fault, so check it unquantised in float32."
    opening = "This model is safe to enable:"
    if is_quantised:
        opening = "Quantising changes answers, but the quantised model is safe to enable:"
    if near_ties:
        return (
            f"{opening} {len(near_ties)} of {len(compared)} tests differed from stock generate, "
            f"but only where two tokens were almost equally likely (a logit gap of at most "
            f"{max(finding.gap for finding in near_ties):.2g})."
        )
    return f"{opening} it gave the same tokens as stock generate in all {len(compared)} tests."


def _compare(subject: str, model: PreTrainedModel, inputs: dict[str, Tensor], sampled: bool) -> Finding:
    options: dict[str, Any] = {**inputs, **(_SAMPLING if sampled else {"do_sample": False})}
    scored = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
    torch.manual_seed(0)
    stock = type(model).generate(
        model, **options, **scored, max_new_tokens=_NEW_TOKENS, stopping_criteria=[_in_time(inputs)]
    )
    expected = stock.sequences[:, (start := inputs["input_ids"].shape[1]) :].tolist()
    # Stock's answer as the draft makes sure that drafts are accepted, and so that trees are what is compared.
    draft = [row[-len(expected[0]) - 1 :] for row in stock.sequences.tolist()]
    options |= {"max_new_tokens": len(expected[0]), "draft_text": draft, "tree_size": 8}
    torch.manual_seed(0)
    ours = model.generate(**options, **scored, assistant_model=SuffixDrafter())
    stats = last_stats(model)
    assert stats is not None
    if stats.fallback is not None:
        return Finding(subject, f"runs stock generate: {stats.fallback}", Outcome.FALLBACK)
    # An ordinary call, which returns no scores, may choose its tokens in another way.
    torch.manual_seed(0)
    ordinary = model.generate(**options, **dict.fromkeys(scored, False), assistant_model=SuffixDrafter())
    scores = _with_noise(stock.scores) if sampled else stock.scores
    differences = first_differences(expected, ours.sequences[:, start:].tolist(), scores)
    differences += first_differences(expected, ordinary[:, start:].tolist(), scores)
    n_compared = min([difference.step + 1 for difference in differences] + [len(stock.logits), len(ours.logits)])
    theirs = torch.stack(stock.logits[:n_compared])
    error, step = _gap_error(theirs, torch.stack(ours.logits[:n_compared])), _rounding_step(model, theirs)
    # The rows of a batch end together, so one may be longer than stock's only because another has changed.
    gap = max((difference.gap for difference in differences if difference.gap is not None), default=None)
    detail = f"logit gaps within {error:.2g} of stock's, {stats.accepted} drafts accepted"
    if differences:
        cause = "the answer has another length" if gap is None else f"a token changed across a logit gap of {gap:.2g}"
        detail = f"{cause}; {detail}"
    if not error <= _LARGEST_ERROR * step or (differences and (gap is None or not abs(gap) <= _NEAR_TIE * step)):
        return Finding(subject, f"MISMATCH: {detail}; one rounding step is {step:.2g}", Outcome.MISMATCH)
    if error > _WIDEST_ERROR or abs(gap or 0) > _WIDEST_NEAR_TIE:
        return Finding(subject, f"undecided: {detail}; one rounding step is {step:.2g}", Outcome.UNDECIDED)
    if gap is not None:
        return Finding(subject, f"a near-tie: {detail}", Outcome.NEAR_TIE, gap)
    return Finding(subject, f"the same {stats.new_tokens} tokens as stock; {detail}", Outcome.SAME)


def _in_time(inputs: dict[str, Tensor]) -> Callable[..., Tensor]:
    """A stopping criterion that ends a slow answer early, but not before there is something to compare."""
    deadline, shortest = time.monotonic() + _SECONDS, inputs["input_ids"].shape[1] + _FEWEST_TOKENS

    def is_late(input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        should_stop = input_ids.shape[1] >= shortest and time.monotonic() > deadline
        return torch.full((len(input_ids),), should_stop, device=input_ids.device)

    return is_late


def _with_noise(scores: Sequence[Tensor]) -> list[Tensor]:
    """Stock's scores with the noise that it drew: `torch.multinomial` takes the best probability / exponential."""
    torch.manual_seed(0)
    return [step - torch.empty_like(step).exponential_().log() for step in scores]


def _gap_error(theirs: Tensor, ours: Tensor) -> float:
    """By how much the gaps below stock's best token differ, among the likely tokens of either. Shapes: [..., vocab]."""
    likely = torch.cat([logits.topk(min(_LIKELY_TOKENS, logits.shape[-1])).indices for logits in (theirs, ours)], -1)
    theirs, ours = theirs.gather(-1, likely), ours.gather(-1, likely)
    errors = (theirs - theirs[..., :1]) - (ours - ours[..., :1])
    return float(errors.masked_fill(theirs.isneginf() & ours.isneginf(), 0).abs().max())


def _rounding_step(model: PreTrainedModel, logits: Tensor) -> float:
    """What one rounding can change in the largest logit. Quantised layers round their inputs to int8."""
    precision = max(torch.finfo(model.dtype).eps, 1 / 127 if has_block_layers(model) else _FINEST_PRECISION)
    return precision * max(float(logits.max(-1).values.abs().max()), _SMALLEST_LOGIT)
