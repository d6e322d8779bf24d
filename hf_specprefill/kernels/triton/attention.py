"""Tree attention over the in-place cache, split over its length as in Flash-Decoding.

A program serves the heads of one group for a block of nodes, so keys are read once and never copied. Some programs
share out the cached tokens, which every node sees; one more takes the tree, whose mask is one bit for each pair of
nodes. Lengths come from device memory and no grid depends on them, so a pass can be captured in a CUDA graph.
A head takes WIDTH lanes, which is its size rounded up to a power of two.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..buffers import Buffers
from ..layout import Layout, upload
from ..reference import AttentionRule
from .common import INTERPRETED, NO_WINDOW, key_block, product, scaled_scores, softmax_step

_MOST_PARTS = 64
# Triton compiles a kernel again for an integer that is 1 or a multiple of 16, and for a table at another alignment.
# That would stall passes in the middle of an answer.
_TABLES = ["Caches", "Segments", "Nodes", "node_width"]


@dataclass(frozen=True)
class Tables:
    """`Layout.as_tables` on the device."""

    segments: Tensor
    nodes: Tensor
    widest: int

    @classmethod
    def of(cls, layout: Layout, device: torch.device) -> Tables:
        if ("triton", device) not in layout.derived:
            widest = max(segment.count for segment in layout.segments)
            segments, nodes = (upload(table, device, torch.int32) for table in layout.as_tables(widest))
            layout.derived["triton", device] = cls(segments, nodes, widest)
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


@triton.jit(do_not_specialize=_TABLES)
def append_kernel(
    Key: tl.tensor, Value: tl.tensor, Caches: tl.tensor, Segments: tl.tensor, Nodes: tl.tensor,
    node_width: int, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    segment = tl.load(Nodes + token * node_width)
    Keys, Values = head_buffers(Caches, Key, segment, head, HEAD_DIM)
    index = tl.load(Segments + 3 * segment) + token - tl.load(Segments + 3 * segment + 1)
    target, source = index * HEAD_DIM + dims, (token * KV_HEADS + head) * HEAD_DIM + dims
    tl.store(Keys + target, tl.load(Key + source, mask=dims < HEAD_DIM), mask=dims < HEAD_DIM)
    tl.store(Values + target, tl.load(Value + source, mask=dims < HEAD_DIM), mask=dims < HEAD_DIM)


@triton.jit(do_not_specialize=[*_TABLES, "blocks", "window"])
def attend_kernel(
    Query: tl.tensor, Caches: tl.tensor, Segments: tl.tensor, Nodes: tl.tensor, Mixed: tl.tensor, LogTotals: tl.tensor,
    node_width: int, blocks: int, window: int, scale: float, softcap: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, CAPPED: tl.constexpr, WIDEN: tl.constexpr,
) -> None:  # fmt: skip
    segment, kv_head = tl.program_id(0) // blocks, tl.program_id(1)
    part, parts = tl.program_id(2), tl.num_programs(2)
    entry = Segments + 3 * segment
    past, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    rows, dims = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    live, token, in_head = rows < count * GROUP, first + rows // GROUP, dims[None, :] < HEAD_DIM
    pair = (token * KV_HEADS + kv_head) * GROUP + rows % GROUP  # of token and head
    queries = tl.load(Query + pair[:, None] * HEAD_DIM + dims, mask=live[:, None] & in_head, other=0.0)
    depth = tl.load(Nodes + token * node_width + 1, mask=live, other=0)
    Keys, Values = head_buffers(Caches, Query, segment, kv_head, HEAD_DIM)

    oldest = tl.maximum(past + 1 - window, 0)
    share = tl.cdiv(tl.cdiv(past - oldest, parts - 1), KEYS) * KEYS
    is_tree = part == parts - 1
    start = tl.where(is_tree, past, oldest + part * share)
    stop = tl.where(is_tree, past + count, tl.minimum(start + share, past))
    stop = tl.where(tl.program_id(0) % blocks * ROWS < count * GROUP, stop, start)  # a smaller tree leaves blocks idle

    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    for block in range(start, stop, KEYS):
        indices = block + tl.arange(0, KEYS)
        inside, places = indices < stop, indices[:, None] * HEAD_DIM + dims
        keys = tl.load(Keys + places, mask=inside[:, None] & in_head, other=0.0)
        values = tl.load(Values + places, mask=inside[:, None] & in_head, other=0.0)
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
    tl.store(Mixed + place[:, None] * HEAD_DIM + dims, mixed / total[:, None], mask=live[:, None] & in_head)
    tl.store(LogTotals + place, peak + tl.log(total), mask=live)


@triton.jit(do_not_specialize=["parts"])
def combine_kernel(
    Mixed: tl.tensor, LogTotals: tl.tensor, Sinks: tl.tensor, Out: tl.tensor, parts: int,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, SINKS: tl.constexpr,
) -> None:  # fmt: skip
    pair, part, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS), tl.arange(0, WIDTH)
    logs = tl.load(LogTotals + pair * parts + part, mask=part < parts, other=-float("inf"))
    peak = tl.max(logs, 0)
    weights = tl.exp(logs - peak)
    total = tl.sum(weights, 0)
    if SINKS:
        total += tl.exp(tl.load(Sinks + pair % HEADS).to(tl.float32) - peak)
    exists = (part[:, None] < parts) & (dims[None, :] < HEAD_DIM)
    mixed = tl.load(Mixed + (pair * parts + part[:, None]) * HEAD_DIM + dims, mask=exists, other=0.0)
    out = (tl.sum(mixed * weights[:, None], 0) / total).to(Out.dtype.element_ty)
    tl.store(Out + pair * HEAD_DIM + dims, out, mask=dims < HEAD_DIM)


def row_block(widest: int, group: int, head_dim: int) -> int:
    """How many (node, head) pairs a program takes."""
    return min(max(16, triton.next_power_of_2(widest * group)), 64, 8192 // triton.next_power_of_2(head_dim))


def tree_attention(
    query: Tensor, key: Tensor, value: Tensor, caches: Sequence[Buffers], layout: Layout, rule: AttentionRule
) -> Tensor:
    """`TorchBackend.attend` in three launches."""
    addresses = tuple(buffers.addresses for buffers in caches)
    n_keys = max(capacity for _, _, capacity in addresses)
    return _launch(
        query, key, value, _cache_table(addresses, query.device), Tables.of(layout, query.device), n_keys, rule
    )


@torch.library.custom_op(
    "hf_specprefill::tree_attention",
    mutates_args=(),
    schema="(Tensor query, Tensor key, Tensor value, Tensor caches, Tensor segments, Tensor nodes, int n_keys, "
    "float scale, int? window, float? softcap, Tensor? sinks) -> Tensor",
)
def attend_from_tables(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    caches: Tensor,
    segments: Tensor,
    nodes: Tensor,
    n_keys: int,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`tree_attention` as one of torch's operators, for a static pass. A segment may be empty, or hold every token.

    It writes to the addresses in `caches`. `n_keys` is a guess of the longest sequence, and only affects the speed.
    """
    rule = AttentionRule(scale, window, softcap, sinks)
    return _launch(query, key, value, caches, Tables(segments, nodes, len(query)), n_keys, rule)


def _launch(
    query: Tensor, key: Tensor, value: Tensor, caches: Tensor, tables: Tables, n_keys: int, rule: AttentionRule
) -> Tensor:
    (tokens, heads, head_dim), kv_heads, n_segments = query.shape, key.shape[1], len(tables.segments)
    group, where, node_width = heads // kv_heads, (caches, tables.segments, tables.nodes), tables.nodes.shape[1]
    sizes = head_dim, triton.next_power_of_2(head_dim)
    append_kernel[tokens, kv_heads](key.contiguous(), value.contiguous(), *where, node_width, kv_heads, *sizes)

    rows = row_block(tables.widest, group, head_dim)
    blocks = triton.cdiv(tables.widest * group, rows)
    n_busy = min(n_segments * blocks, n_segments + tokens * group // rows)
    # Enough splits to give each multiprocessor a few programs, but none of under 128 keys.
    wanted = 4 * (torch.cuda.get_device_properties(query.device).multi_processor_count if query.is_cuda else 4)
    parts = 1 + max(1, min(_MOST_PARTS - 1, wanted // (n_busy * kv_heads), min(n_keys, rule.window or n_keys) // 128))
    mixed = query.new_empty(tokens, heads, parts, head_dim, dtype=torch.float32)
    log_totals = query.new_empty(tokens, heads, parts, dtype=torch.float32)
    attend_kernel[n_segments * blocks, kv_heads, parts](
        *(query.contiguous(), *where, mixed, log_totals),
        *(node_width, blocks, rule.window or NO_WINDOW, rule.scale, rule.softcap or 1.0),
        *(kv_heads, group, *sizes, rows, key_block(key)),
        CAPPED=rule.softcap is not None,
        WIDEN=INTERPRETED or query.dtype == torch.float32,
    )

    out = query.new_empty(tokens, heads, head_dim)
    sinks = log_totals if rule.sinks is None else rule.sinks
    combine_kernel[(tokens * heads,)](
        mixed, log_totals, sinks, out, parts, heads, *sizes, _MOST_PARTS, rule.sinks is not None
    )
    return out
