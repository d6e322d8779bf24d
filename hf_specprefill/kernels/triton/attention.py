"""Tree attention over the in-place cache, split over its length as in Flash-Decoding.

A program serves the heads of one group for a block of nodes, so keys are read once and never copied. Some programs
share out the cached tokens, which every node sees; one more takes the tree, whose mask is one bit for each pair of
nodes. Lengths come from device memory and no grid depends on them, so a pass can be captured in a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import Layout, upload
from ..reference import AttentionRule
from .common import INTERPRETED, NO_WINDOW, key_block, product, scaled_scores, softmax_step

_MOST_SPLITS = 63


@dataclass(frozen=True)
class Tables:
    """A layout on the device, in int32."""

    segments: Tensor  # [segments, 4]: cache row, cached tokens, first token in the pass, number of tokens
    nodes: Tensor  # [tokens, 2 + words]: segment, depth, then a bit for each node of the segment that this one sees
    widest: int

    @classmethod
    def of(cls, layout: Layout, device: torch.device) -> Tables:
        if ("triton", device) not in layout.derived:
            widest = max(segment.count for segment in layout.segments)
            words, segments = triton.cdiv(widest, 32), []
            nodes: list[tuple[int, ...]] = []
            for index, segment in enumerate(layout.segments):
                segments.append((segment.row, segment.past, len(nodes), segment.count))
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


@triton.jit
def append_kernel(
    Key: tl.tensor, Value: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Segments: tl.tensor, Nodes: tl.tensor,
    node_width: int, capacity: int, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    token, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZE)
    segment = Segments + 4 * tl.load(Nodes + token * node_width)
    slot = tl.load(segment + 1) + token - tl.load(segment + 2)
    target = ((tl.load(segment).to(tl.int64) * KV_HEADS + head) * capacity + slot) * SIZE + dims
    source = (token * KV_HEADS + head) * SIZE + dims
    tl.store(Keys + target, tl.load(Key + source))
    tl.store(Values + target, tl.load(Value + source))


@triton.jit
def attend_kernel(
    Query: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Segments: tl.tensor, Nodes: tl.tensor,
    Mixed: tl.tensor, LogTotals: tl.tensor,
    node_width: int, capacity: int, blocks: int, window: int, scale: float, softcap: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    CAPPED: tl.constexpr, WIDEN: tl.constexpr,
) -> None:  # fmt: skip
    segment, kv_head = Segments + 4 * (tl.program_id(0) // blocks), tl.program_id(1)
    part, parts = tl.program_id(2), tl.num_programs(2)
    past, first, count = tl.load(segment + 1), tl.load(segment + 2), tl.load(segment + 3)
    rows, dims = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS), tl.arange(0, SIZE)
    live, token = rows < count * GROUP, first + rows // GROUP
    pair = (token * KV_HEADS + kv_head) * GROUP + rows % GROUP  # of token and head
    queries = tl.load(Query + pair[:, None] * SIZE + dims, mask=live[:, None], other=0.0)
    depth = tl.load(Nodes + token * node_width + 1, mask=live, other=0)
    base = (tl.load(segment).to(tl.int64) * KV_HEADS + kv_head) * capacity * SIZE

    oldest = tl.maximum(past + 1 - window, 0)
    share = tl.cdiv(tl.cdiv(past - oldest, parts - 1), KEYS) * KEYS
    is_tree = part == parts - 1
    start = tl.where(is_tree, past, oldest + part * share)
    stop = tl.where(is_tree, past + count, tl.minimum(start + share, past))
    stop = tl.where(tl.program_id(0) % blocks * ROWS < count * GROUP, stop, start)  # a smaller tree leaves blocks idle

    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, SIZE], tl.float32)
    for block in range(start, stop, KEYS):
        slots = block + tl.arange(0, KEYS)
        inside, places = slots < stop, base + slots[:, None] * SIZE + dims
        keys = tl.load(Keys + places, mask=inside[:, None], other=0.0)
        values = tl.load(Values + places, mask=inside[:, None], other=0.0)
        scores = scaled_scores(queries, keys, scale, softcap, CAPPED, WIDEN)
        node = slots - past  # negative in the cache, where it is also the depth
        if is_tree:
            words = Nodes + token[:, None] * node_width + 2 + node[None, :] // 32
            bits = tl.load(words, mask=live[:, None] & inside[None, :], other=0)
            scores = tl.where((bits >> (node[None, :] % 32)) & 1 == 1, scores, -float("inf"))
            node = tl.load(Nodes + (first + node) * node_width + 1, mask=inside, other=0)
        scores = tl.where(inside[None, :] & (depth[:, None] - node[None, :] < window), scores, -float("inf"))
        weights, decay, peak, total = softmax_step(scores, peak, total)
        mixed = mixed * decay[:, None] + product(weights, values, WIDEN)

    total, place = tl.maximum(total, 1e-30), pair.to(tl.int64) * parts + part
    tl.store(Mixed + place[:, None] * SIZE + dims, mixed / total[:, None], mask=live[:, None])
    tl.store(LogTotals + place, peak + tl.log(total), mask=live)


@triton.jit
def combine_kernel(
    Mixed: tl.tensor, LogTotals: tl.tensor, Sinks: tl.tensor, Out: tl.tensor, parts: int,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PARTS: tl.constexpr, SINKS: tl.constexpr,
) -> None:  # fmt: skip
    pair, part, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS), tl.arange(0, SIZE)
    logs = tl.load(LogTotals + pair * parts + part, mask=part < parts, other=-float("inf"))
    peak = tl.max(logs, 0)
    weights = tl.exp(logs - peak)
    total = tl.sum(weights, 0)
    if SINKS:
        total += tl.exp(tl.load(Sinks + pair % HEADS).to(tl.float32) - peak)
    mixed = tl.load(Mixed + (pair * parts + part[:, None]) * SIZE + dims, mask=part[:, None] < parts, other=0.0)
    tl.store(Out + pair * SIZE + dims, (tl.sum(mixed * weights[:, None], 0) / total).to(Out.dtype.element_ty))


def row_block(widest: int, group: int, size: int) -> int:
    """How many (node, head) pairs a program takes."""
    return min(max(16, triton.next_power_of_2(widest * group)), 32 if size == 256 else 64)


def tree_attention(
    query: Tensor, key: Tensor, value: Tensor, buffers: Sequence[Tensor], layout: Layout, rule: AttentionRule
) -> Tensor:
    """`TorchBackend.attend` in three launches."""
    (tokens, heads, size), (keys, values) = query.shape, buffers
    kv_heads, capacity = keys.shape[1:3]
    tables, group = Tables.of(layout, query.device), heads // kv_heads
    where = (tables.segments, tables.nodes)
    append_kernel[tokens, kv_heads](
        key.contiguous(), value.contiguous(), keys, values, *where, tables.nodes.shape[1], capacity, kv_heads, size
    )

    rows = row_block(tables.widest, group, size)
    blocks = triton.cdiv(tables.widest * group, rows)
    programs = len(layout.segments) * blocks
    # Enough splits to give each multiprocessor a few programs, but none of under 128 keys.
    wanted = 4 * (torch.cuda.get_device_properties(query.device).multi_processor_count if query.is_cuda else 4)
    parts = 1 + max(
        1, min(_MOST_SPLITS, wanted // (programs * kv_heads), min(capacity, rule.window or capacity) // 128)
    )
    mixed = query.new_empty(tokens, heads, parts, size, dtype=torch.float32)
    log_totals = query.new_empty(tokens, heads, parts, dtype=torch.float32)
    attend_kernel[programs, kv_heads, parts](
        *(query.contiguous(), keys, values, *where, mixed, log_totals),
        *(tables.nodes.shape[1], capacity, blocks, rule.window or NO_WINDOW, rule.scale, rule.softcap or 1.0),
        *(kv_heads, group, size, rows, key_block(keys)),
        CAPPED=rule.softcap is not None,
        WIDEN=INTERPRETED or query.dtype == torch.float32,
    )

    out = query.new_empty(tokens, heads, size)
    sinks = log_totals if rule.sinks is None else rule.sinks
    combine_kernel[(tokens * heads,)](
        mixed, log_totals, sinks, out, parts, heads, size, triton.next_power_of_2(parts), rule.sinks is not None
    )
    return out
