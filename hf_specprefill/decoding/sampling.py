"""Stock sampling's results in less time on a CPU, where a large vocabulary would make it cost a third of a pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from ..engine.runners.graphs import CAPTURE_LOCK

LONGEST_LEAD = 64  # steps by which a row may be ahead of the slowest
NOT_SAMPLABLE = "cannot sample: the probability tensor contains either `inf`, `nan` or element < 0"

_NOISE_BYTES = 1 << 27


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
        return torch.from_numpy(filtered), torch.from_numpy(
            np.where(are_tied, cuts, np.nan)
        ) if are_tied.any() else None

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


def noise(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """The exponential noise that `torch.multinomial` would draw for one sample of each row."""
    if device.type == "cpu" and _is_noise_known():
        return _exponential(_uniform(shape, None))
    with CAPTURE_LOCK:
        return torch.empty(shape, dtype=torch.float32, device=device).exponential_()


def longest_lead(n_rows: int, vocab_size: int) -> int:
    """For how many steps ahead the noise of a batch may be held."""
    return max(1, min(LONGEST_LEAD, _NOISE_BYTES // (4 * n_rows * vocab_size)))


def foreseen_noise(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """The next `noise` on a CPU, from a copy of torch's generator."""
    return _exponential(_uniform(shape, generator))


def pick(probabilities: Tensor, drawn: Tensor) -> Tensor:
    """The largest probability / noise is an exact sample, and the one that `torch.multinomial` takes."""
    best, tokens = (probabilities / drawn).max(-1)
    if best.isnan().any():
        raise RuntimeError(NOT_SAMPLABLE)
    return tokens


class Draw:
    """One token for each row, with the result and the use of the generator of `torch.multinomial`.

    On a CPU it can be asked again about other probabilities, and then uses the same noise.
    """

    def __init__(self) -> None:
        self._uniform: Tensor | None = None

    def __call__(self, probabilities: Tensor) -> Tensor:
        if not (_is_plain(probabilities) and _is_noise_known()):
            with CAPTURE_LOCK:
                return torch.multinomial(probabilities, 1)[:, 0]
        if self._uniform is None:
            self._uniform = _uniform(probabilities.shape, None)
        # The generator must give a number for every token, but most tokens cannot win.
        possible = torch.from_numpy(np.flatnonzero((probabilities.numpy() != 0).any(0)))
        if not 0 < len(possible) < probabilities.shape[1] // 4:
            return pick(probabilities, _exponential(self._uniform))
        return possible[pick(probabilities[:, possible], _exponential(self._uniform[:, possible]))]


def sample(processors: Any, input_ids: Tensor, logits: Tensor, draw: Callable[[Tensor], Tensor]) -> Tensor:
    """Process the logits and draw a token for each row, for a caller who does not get to see the scores.

    Which of the scores that are tied at top-p's cut are dropped matters only if one of them would win, which is rare.
    """
    top_p = processors[-1] if type(processors) is LogitsProcessorList and processors else None
    if not isinstance(top_p, QuickTopP) or not _is_noise_known():
        return draw(processors(input_ids, logits).softmax(-1))
    scores = LogitsProcessorList(processors[:-1])(input_ids, logits)
    filtered, tied = top_p.keeping_ties(input_ids, scores)
    tokens = draw(filtered.softmax(-1))
    if tied is None or not (scores.gather(1, tokens[:, None])[:, 0] == tied).any():
        return tokens
    return draw(top_p.stock(input_ids, scores).softmax(-1))


def _uniform(shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")


def _exponential(uniform: Tensor) -> Tensor:
    """torch's `exponential_` on a CPU does this one value at a time."""
    return uniform.neg().log1p_().neg_().float()


@functools.cache
def _is_noise_known() -> bool:
    """Whether this build of torch samples as `Draw` assumes."""
    shape = (16, 300)
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    weights = torch.linspace(1, 2, math.prod(shape), dtype=torch.float32, device="cpu").view(shape)
    same = torch.equal(
        pick(weights, _exponential(_uniform(shape, ours))), weights.multinomial(1, generator=theirs)[:, 0]
    )
    return same and torch.equal(ours.get_state(), theirs.get_state())
