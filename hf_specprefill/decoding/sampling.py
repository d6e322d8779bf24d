"""Stock sampling's results in less time on a CPU, where top-p and the draw would cost a tenth of a pass each."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, TopPLogitsWarper


class QuickTopP:
    """Stock top-p, sorting only the values. Where that cannot say which tokens go, the stock processor decides."""

    def __init__(self, stock: TopPLogitsWarper) -> None:
        self._stock = stock

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        stock = self._stock
        if not scores.is_cpu or scores.dtype != torch.float32 or scores.requires_grad:
            return stock(input_ids, scores)
        ordered = torch.from_numpy(np.sort(scores.numpy()))
        dropped = (ordered.softmax(-1).cumsum(-1) <= 1 - stock.top_p).sum(-1, keepdim=True)
        dropped.clamp_(max=max(0, scores.shape[-1] - stock.min_tokens_to_keep))
        least_kept = ordered.gather(-1, dropped)
        below = scores < least_kept
        # The cut may fall among equal scores, of which stock drops some.
        if not (torch.equal(below.sum(-1, keepdim=True), dropped) and ordered[:, -1].isfinite().all()):
            return stock(input_ids, scores)
        return scores.masked_fill(below, stock.filter_value)


def quickened(processors: Any) -> Any:
    if type(processors) is not LogitsProcessorList:
        return processors
    return LogitsProcessorList(QuickTopP(one) if type(one) is TopPLogitsWarper else one for one in processors)


def noise(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """The exponential noise that `torch.multinomial` would draw for one sample of each row."""
    if device.type == "cpu" and _is_noise_known():
        return _from_uniform(shape, None)
    return torch.empty(shape, dtype=torch.float32, device=device).exponential_()


def pick(probabilities: Tensor, drawn: Tensor) -> Tensor:
    """The largest probability / noise is an exact sample, and the one that `torch.multinomial` takes."""
    best, tokens = (probabilities / drawn).max(-1)
    if best.isnan().any():
        raise RuntimeError("cannot sample: the probability tensor contains either `inf`, `nan` or element < 0")
    return tokens


def draw(probabilities: Tensor) -> Tensor:
    """One token for each row, with the result and the use of the generator of `torch.multinomial`."""
    if probabilities.is_cpu and probabilities.dtype == torch.float32 and _is_noise_known():
        return pick(probabilities, _from_uniform(probabilities.shape, None))
    return torch.multinomial(probabilities, 1)[:, 0]


def _from_uniform(shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
    """torch's `exponential_` on a CPU does this one value at a time."""
    uniform = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
    return uniform.neg_().log1p_().neg_().float()


@functools.cache
def _is_noise_known() -> bool:
    """Whether this build of torch samples as `draw` assumes."""
    shape = (16, 300)
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    weights = torch.linspace(1, 2, math.prod(shape), dtype=torch.float32, device="cpu").view(shape)
    same = torch.equal(pick(weights, _from_uniform(shape, ours)), weights.multinomial(1, generator=theirs)[:, 0])
    return same and torch.equal(ours.get_state(), theirs.get_state())
