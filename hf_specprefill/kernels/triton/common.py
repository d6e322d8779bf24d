"""What the kernels share."""

from __future__ import annotations

import os

import triton
import triton.language as tl
from torch import Tensor

HEAD_DIMS = (16, 32, 64, 80, 96, 128, 256, 512)
SCORING_HEAD_DIMS = (16, 32, 64, 128, 256)
NO_WINDOW = 2**30

# Triton's interpreter runs kernels on the CPU, for tests. Its products of bf16 matrices are wrong, so it gets fp32.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def key_block(keys: Tensor) -> int:
    """How many keys a program takes at once. Three stages of them must fit in 99 KB of shared memory."""
    return max(16, min(64, 8192 // (triton.next_power_of_2(keys.shape[-1]) * keys.itemsize)))


@triton.jit
def product(a: tl.tensor, b: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    if WIDEN:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
    else:
        return tl.dot(a.to(b.dtype), b)


@triton.jit
def scaled_scores(
    queries: tl.tensor, keys: tl.tensor, scale: float, softcap: float, CAPPED: tl.constexpr, WIDEN: tl.constexpr
) -> tl.tensor:
    scores = product(queries, tl.trans(keys), WIDEN) * scale
    if CAPPED:
        scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
    return scores


@triton.jit
def softmax_step(scores: tl.tensor, peak: tl.tensor, total: tl.tensor):  # type: ignore[no-untyped-def]
    """Take a block into a running softmax: its weights, the factor for earlier ones, the new peak and total.

    The peak starts at a finite floor, so that a row that has seen nothing yet gives zeros and no NaN.
    """
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
    return weights, decay, new_peak, total * decay + tl.sum(weights, 1)
