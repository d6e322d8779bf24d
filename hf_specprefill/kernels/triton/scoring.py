"""Attention scores for the compressors. The keys are read twice, so that no [heads, rows, keys] table is stored."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import upload
from ..reference import AttentionRule, Scoring
from .common import INTERPRETED, NO_WINDOW, key_block, scaled_scores, softmax_step

_ROWS, _KEYS_A_PROGRAM, _POOLED_A_PROGRAM = 16, 1024, 256


@triton.jit(do_not_specialize=["count", "total_keys", "limit", "window"])
def weights_kernel(
    Queries: tl.tensor, Keys: tl.tensor, Heads: tl.tensor, LogTotals: tl.tensor, Weights: tl.tensor,
    key_stride: int, count: int, total_keys: int, limit: int, window: int, scale: float, softcap: float,
    GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SHARE: tl.constexpr,
    CAPPED: tl.constexpr, WIDEN: tl.constexpr, NORMALISE: tl.constexpr,
) -> None:  # fmt: skip
    """First, each row's log total over a share of the keys. Then, with NORMALISE, the mean weight of each key."""
    part, chosen, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, HEAD_DIM)
    head = tl.load(Heads + chosen)
    start = part * SHARE
    for first in range(0, count, ROWS):
        rows = first + tl.arange(0, ROWS)
        live = rows < count
        queries = tl.load(Queries + (head * count + rows[:, None]) * HEAD_DIM + dims, mask=live[:, None], other=0.0)
        peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
        if NORMALISE:
            peak = tl.load(LogTotals + chosen * count + rows, mask=live, other=0.0)
        for block in range(start, tl.minimum(start + SHARE, limit), KEYS):
            indices = block + tl.arange(0, KEYS)
            inside = indices < limit
            keys = tl.load(
                Keys + head // GROUP * key_stride + indices[:, None] * HEAD_DIM + dims, mask=inside[:, None], other=0.0
            )
            distance = (total_keys - count + rows)[:, None] - indices[None, :]
            seen = live[:, None] & inside[None, :] & (distance >= 0) & (distance < window)
            scores = tl.where(seen, scaled_scores(queries, keys, scale, softcap, CAPPED, WIDEN), -float("inf"))
            if NORMALISE:
                mean = tl.sum(tl.exp(scores - peak[:, None]), 0) / count
                tl.atomic_add(Weights + chosen * limit + indices, mean, mask=inside, sem="relaxed")
            else:
                _, _, peak, total = softmax_step(scores, peak, total)
        if not NORMALISE:
            places = (chosen * count + rows) * tl.num_programs(0) + part
            tl.store(LogTotals + places, peak + tl.log(tl.maximum(total, 1e-30)), mask=live)


@triton.jit(do_not_specialize=["Weights", "stride", "heads", "length", "pooling"])
def pool_kernel(
    Weights: tl.tensor, Out: tl.tensor, stride: int, heads: int, length: int, pooling: int,
    BLOCK: tl.constexpr, MAXIMUM: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    out = tl.zeros([BLOCK], tl.float32)
    for head in range(heads):
        pooled = tl.zeros([BLOCK], tl.float32)
        for offset in range(pooling):
            near = places + offset - pooling // 2
            pooled += tl.load(Weights + head * stride + near, mask=(near >= 0) & (near < length), other=0.0)
        out = tl.maximum(out, pooled) if MAXIMUM else out + pooled
    tl.store(Out + places, out / pooling, mask=places < length)


def attention_scores(queries: Tensor, keys: Tensor, rule: AttentionRule, scoring: Scoring) -> Tensor:
    """`TorchBackend.score`, holding one row for each of this layer's chosen heads at most."""
    (all_heads, count, size), total = queries.shape, keys.shape[1]
    queries, keys = queries.contiguous(), keys if keys[0].is_contiguous() else keys.contiguous()
    heads, limit = upload(list(scoring.heads), queries.device), min(scoring.keys or total, total)
    parts = triton.cdiv(limit, _KEYS_A_PROGRAM)
    weights = queries.new_zeros(len(heads), limit, dtype=torch.float32)

    def launch(log_totals: Tensor, normalise: bool) -> None:
        weights_kernel[parts, len(heads)](
            *(queries, keys, heads, log_totals, weights),
            *(keys.stride(0), count, total, limit, rule.window or NO_WINDOW, rule.scale, rule.softcap or 1.0),
            *(all_heads // len(keys), size, _ROWS, key_block(keys), _KEYS_A_PROGRAM),
            CAPPED=rule.softcap is not None,
            WIDEN=INTERPRETED or queries.dtype == torch.float32,
            NORMALISE=normalise,
        )

    launch(shares := weights.new_empty(len(heads), count, parts), False)
    log_totals = shares.logsumexp(-1)
    if rule.sinks is not None:
        log_totals = log_totals.logaddexp(rule.sinks[heads, None].float())
    launch(log_totals, True)

    span = weights[:, scoring.span]
    out = weights.new_empty(length := span.shape[1])
    pool_kernel[(triton.cdiv(length, _POOLED_A_PROGRAM),)](
        span, out, limit, len(heads), length, scoring.pooling, _POOLED_A_PROGRAM, scoring.across == "max"
    )
    return out
