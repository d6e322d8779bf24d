"""Comparing a model's accelerated output with stock generation."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..drafters import SuffixDrafter
from ..engine.engine import Engine
from ..errors import Unsupported
from ..integration.api import enable, last_stats
from ..kernels.matrix import has_block_layers
from .workloads import encode

_NEAR_TIE = 8  # steps of the model's dtype at the largest logit; rounding alone reaches about three in bf16
_NEW_TOKENS, _SECONDS = 24, 8.0  # for each stock answer; a slow model gives fewer tokens
_PROMPTS = ("List the days of the week, twice.", "What is rain?")


@dataclass(frozen=True)
class Difference:
    row: int
    step: int
    gap: float | None
    """How far the reference's logit for its own token was above that for the other token."""


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    failed: bool = False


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


def check(model: Any, tokenizer: Any) -> Iterator[Finding]:
    """Describe the paths that a model takes, then compare short greedy, sampled and batched answers with stock's."""
    yield Finding("model", f"{type(model).__name__}, {str(model.dtype).removeprefix('torch.')}, on {model.device}")
    try:
        engine = Engine(model)
    except Unsupported as reason:
        yield Finding("drafting", f"no, every call runs stock generate: {reason}")
        return
    yield Finding("kernels", f"{engine.backend.name}: {engine.description}")
    enable(model, None, prefix_cache=0)
    chats = [[{"role": "user", "content": prompt}] for prompt in _PROMPTS]
    for subject, rows, sampled in (("greedy", chats[:1], False), ("sampled", chats[1:], True), ("batch", chats, False)):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "hf_specprefill is using stock")
            yield _compare(subject, model, encode(rows, tokenizer, model), sampled)


def _compare(subject: str, model: Any, inputs: dict[str, Tensor], sampled: bool) -> Finding:
    options = {**inputs, "do_sample": sampled, "return_dict_in_generate": True, "output_logits": True}
    torch.manual_seed(0)
    stock = type(model).generate(model, **options, max_new_tokens=_NEW_TOKENS, max_time=_SECONDS)
    expected = stock.sequences[:, inputs["input_ids"].shape[1] :].tolist()
    # Stock's answer as the draft makes sure that drafts are accepted, and so that trees are what is compared.
    draft = [row[-len(expected[0]) - 1 :] for row in stock.sequences.tolist()]
    torch.manual_seed(0)
    ours = model.generate(
        **options, max_new_tokens=len(expected[0]), assistant_model=SuffixDrafter(), draft_text=draft, tree_size=8
    )
    stats = last_stats(model)
    assert stats is not None
    if stats.fallback is not None:
        return Finding(subject, f"runs stock generate: {stats.fallback}")
    differences = first_differences(expected, ours.sequences[:, inputs["input_ids"].shape[1] :].tolist(), stock.logits)
    compared = min((difference.step + 1 for difference in differences), default=len(stock.logits))
    theirs = torch.stack(stock.logits[:compared])
    error = float((theirs - torch.stack(ours.logits[:compared])).nan_to_num().abs().max())
    step = max(torch.finfo(model.dtype).eps, 1 / 127 if has_block_layers(model) else 0)  # of int8 activations
    tolerance = max(_NEAR_TIE * step, 1e-4) * float(theirs.nan_to_num(neginf=0).abs().max())
    detail = f"logits within {error:.2g}, {stats.accepted} drafts accepted"
    if error > tolerance:
        return Finding(subject, f"MISMATCH: {detail}. Do not enable this model, and please report it.", failed=True)
    if differences:
        return Finding(subject, f"rounding decided a near-tie at token {compared}; {detail}")
    return Finding(subject, f"the same {stats.new_tokens} tokens as stock; {detail}")
