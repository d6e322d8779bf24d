"""Tree attention over the in-place cache, split over its length as in Flash-Decoding.

A program serves the heads of one group for a block of nodes, so keys are read once and never copied. Some programs
share out the cached tokens, which every node sees; one more takes the tree, whose mask is one bit for each pair of
nodes. Lengths come from device memory and no grid depends on them, so a pass can be captured in a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import Layout, upload
from ..operands import Buffers
from ..reference import AttentionRule
from .common import INTERPRETED, NO_WINDOW, key_block, product, scaled_scores, softmax_step

_MOST_SPLITS = 63


@dataclass(frozen=True)
class Tables:
    """A layout on the device, in int32."""

    segments: Tensor  # [segments, 3]: cached tokens, first token in the pass, number of tokens
    nodes: Tensor  # [tokens, 2 + words]: segment, depth, then a bit for each node of the segment that this one sees
    widest: int

    @classmethod
    def of(cls, layout: Layout, device: torch.device) -> Tables:
        if ("triton", device) not in layout.derived:
            widest = max(segment.count for segment in layout.segments)
            words, segments = triton.cdiv(widest, 32), []
            nodes: list[tuple[int, ...]] = []
            for index, segment in enumerate(layout.segments):
                segments.append((segment.past, len(nodes), segment.count))
                seen = {-1: 0}
                for node, parent in enumerate(segment.parents or range(-1, segment.count - 1)):
                    seen[node] = seen[parent] | 1 << node
                    nodes.append(
                        (index, segment.depths[node], *(seen[node] >> 32 * w & 0xFFFFFFFF for w in range(words)))
                    )
            tables = (
                upload(np.array(table, np.uint32).view(np.int32), device, torch.int32) for table in (segments, nodes)
            )
            layout.derived["triton", device] = cls(next(tables), next(tables), widest)
        return layout.derived["triton", device]


@lru_cache(maxsize=1024)
def _cache_table(caches: tuple[tuple[int, int, int], ...], device: torch.device) -> Tensor:
    """[segments, 3] on the device: the addresses of a layer's keys and values, and their capacity."""
    return upload(caches, device)


@triton.jit
def head_buffers(Caches: tl.tensor, Like: tl.tensor, segment: tl.tensor, kv_head: tl.tensor, HEAD_DIM: tl.constexpr):  # type: ignore[no-untyped-def]
    """Where one head's keys and values start in a segment's cache. Their element type is that of `Like`."""
    entry = Caches + 3 * segment
    keys = tl.multiple_of(tl.load(entry).to(tl.pointer_type(Like.dtype.element_ty)), 16)
    values = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(Like.dtype.element_ty)), 16)
    offset = kv_head * tl.load(entry + 2) * HEAD_DIM
    return keys + offset, values + offset


@triton.jit
def append_kernel(
    Key: tl.tensor, Value: tl.tensor, Caches: tl.tensor, Segments: tl.tensor, Nodes: tl.tensor,
    node_width: int, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    token, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, HEAD_DIM)
    segment = tl.load(Nodes + token * node_width)
    Keys, Values = head_buffers(Caches, Key, segment, head, HEAD_DIM)
    index = tl.load(Segments + 3 * segment) + token - tl.load(Segments + 3 * segment + 1)
    target, source = index * HEAD_DIM + dims, (token * KV_HEADS + head) * HEAD_DIM + dims
    tl.store(Keys + target, tl.load(Key + source))
    tl.store(Values + target, tl.load(Value + source))


@triton.jit
def attend_kernel(
    Query: tl.tensor, Caches: tl.tensor, Segments: tl.tensor, Nodes: tl.tensor, Mixed: tl.tensor, LogTotals: tl.tensor,
    node_width: int, blocks: int, window: int, scale: float, softcap: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    CAPPED: tl.constexpr, WIDEN: tl.constexpr,
) -> None:  # fmt: skip
    segment, kv_head = tl.program_id(0) // blocks, tl.program_id(1)
    part, parts = tl.program_id(2), tl.num_programs(2)
    entry = Segments + 3 * segment
    past, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    rows, dims = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS), tl.arange(0, HEAD_DIM)
    live, token = rows < count * GROUP, first + rows // GROUP
    pair = (token * KV_HEADS + kv_head) * GROUP + rows % GROUP  # of token and head
    queries = tl.load(Query + pair[:, None] * HEAD_DIM + dims, mask=live[:, None], other=0.0)
    depth = tl.load(Nodes + token * node_width + 1, mask=live, other=0)
    Keys, Values = head_buffers(Caches, Query, segment, kv_head, HEAD_DIM)

    oldest = tl.maximum(past + 1 - window, 0)
    share = tl.cdiv(tl.cdiv(past - oldest, parts - 1), KEYS) * KEYS
    is_tree = part == parts - 1
    start = tl.where(is_tree, past, oldest + part * share)
    stop = tl.where(is_tree, past + count, tl.minimum(start + share, past))
    stop = tl.where(tl.program_id(0) % blocks * ROWS < count * GROUP, stop, start)  # a smaller tree leaves blocks idle

    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, HEAD_DIM], tl.float32)
    for block in range(start, stop, KEYS):
        indices = block + tl.arange(0, KEYS)
        inside, places = indices < stop, indices[:, None] * HEAD_DIM + dims
        keys = tl.load(Keys + places, mask=inside[:, None], other=0.0)
        values = tl.load(Values + places, mask=inside[:, None], other=0.0)
        scores = scaled_scores(queries, keys, scale, softcap, CAPPED, WIDEN)
        node = indices - past  # negative in the cache, where it is also the depth
        if is_tree:
            words = Nodes + token[:, None] * node_width + 2 + node[None, :] // 32
            bits = tl.load(words, mask=live[:, None] & inside[None, :], other=0)
            scores = tl.where((bits >> (node[None, :] % 32)) & 1 == 1, scores, -float("inf"))
            node = tl.load(Nodes + (first + node) * node_width + 1, mask=inside, other=0)
        scores = tl.where(inside[None, :] & (depth[:, None] - node[None, :] < window), scores, -float("inf"))
        weights, decay, peak, total = softmax_step(scores, peak, total)
        mixed = mixed * decay[:, None] + product(weights, values, WIDEN)

    total, place = tl.maximum(total, 1e-30), pair.to(tl.int64) * parts + part
    tl.store(Mixed + place[:, None] * HEAD_DIM + dims, mixed / total[:, None], mask=live[:, None])
    tl.store(LogTotals + place, peak + tl.log(total), mask=live)


@triton.jit
def combine_kernel(
    Mixed: tl.tensor, LogTotals: tl.tensor, Sinks: tl.tensor, Out: tl.tensor, parts: int,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PARTS: tl.constexpr, SINKS: tl.constexpr,
) -> None:  # fmt: skip
    pair, part, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS), tl.arange(0, HEAD_DIM)
    logs = tl.load(LogTotals + pair * parts + part, mask=part < parts, other=-float("inf"))
    peak = tl.max(logs, 0)
    weights = tl.exp(logs - peak)
    total = tl.sum(weights, 0)
    if SINKS:
        total += tl.exp(tl.load(Sinks + pair % HEADS).to(tl.float32) - peak)
    mixed = tl.load(Mixed + (pair * parts + part[:, None]) * HEAD_DIM + dims, mask=part[:, None] < parts, other=0.0)
    tl.store(Out + pair * HEAD_DIM + dims, (tl.sum(mixed * weights[:, None], 0) / total).to(Out.dtype.element_ty))


def row_block(widest: int, group: int, head_dim: int) -> int:
    """How many (node, head) pairs a program takes."""
    return min(max(16, triton.next_power_of_2(widest * group)), 32 if head_dim == 256 else 64)


def tree_attention(
    query: Tensor, key: Tensor, value: Tensor, caches: Sequence[Buffers], layout: Layout, rule: AttentionRule
) -> Tensor:
    """`TorchBackend.attend` in three launches."""
    (tokens, heads, head_dim), kv_heads = query.shape, key.shape[1]
    entries = tuple((one.keys.data_ptr(), one.values.data_ptr(), one.keys.shape[1]) for one in caches)
    capacity = max(entry[2] for entry in entries)
    tables, group = Tables.of(layout, query.device), heads // kv_heads
    where, node_width = (_cache_table(entries, query.device), tables.segments, tables.nodes), tables.nodes.shape[1]
    append_kernel[tokens, kv_heads](key.contiguous(), value.contiguous(), *where, node_width, kv_heads, head_dim)

    rows = row_block(tables.widest, group, head_dim)
    blocks = triton.cdiv(tables.widest * group, rows)
    programs = len(layout.segments) * blocks
    # Enough splits to give each multiprocessor a few programs, but none of under 128 keys.
    wanted = 4 * (torch.cuda.get_device_properties(query.device).multi_processor_count if query.is_cuda else 4)
    parts = 1 + max(
        1, min(_MOST_SPLITS, wanted // (programs * kv_heads), min(capacity, rule.window or capacity) // 128)
    )
    mixed = query.new_empty(tokens, heads, parts, head_dim, dtype=torch.float32)
    log_totals = query.new_empty(tokens, heads, parts, dtype=torch.float32)
    attend_kernel[programs, kv_heads, parts](
        *(query.contiguous(), *where, mixed, log_totals),
        *(node_width, blocks, rule.window or NO_WINDOW, rule.scale, rule.softcap or 1.0),
        *(kv_heads, group, head_dim, rows, key_block(key)),
        CAPPED=rule.softcap is not None,
        WIDEN=INTERPRETED or query.dtype == torch.float32,
    )

    out = query.new_empty(tokens, heads, head_dim)
    sinks = log_totals if rule.sinks is None else rule.sinks
    combine_kernel[(tokens * heads,)](
        mixed, log_totals, sinks, out, parts, heads, head_dim, triton.next_power_of_2(parts), rule.sinks is not None
    )
    return out
