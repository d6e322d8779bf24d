"""The backend in plain torch. It runs on any device, and every faster one is tested against it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, pad, scaled_dot_product_attention

from . import checksum, recurrence
from .buffers import Buffers
from .cudnn import WITHOUT_CUDNN
from .layout import Layout, Segment, upload
from .recurrence import RecurrentBuffers, Steps

Top = tuple[Sequence[Sequence[int]], Sequence[Sequence[float]]]

_QUERIES_AT_ONCE = 256  # bounds the mask, and the scores where they have to be materialised
_LOWER_RIGHT_DEVICES = ("cuda",)  # whose fused kernels can align a causal mask with the last key


@dataclass(frozen=True)
class AttentionRule:
    """How one layer turns dot products into weights. `sinks` holds one extra logit for each head."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    is_chunked: bool = False
    """Whether the window starts anew at each multiple of its length, and does not slide."""


@dataclass(frozen=True)
class Scoring:
    """Which attention weights make a score for each key, and how.

    The softmax of each of `heads` runs over the first `keys` keys (None: all). Weights are averaged over the rows, cut
    to `span`, averaged over `pooling` neighbours (zeros beyond the span), and summed or maximised across the heads.
    """

    heads: Sequence[int]
    keys: int | None = None
    span: slice = field(default_factory=lambda: slice(None))
    pooling: int = 1
    across: Literal["sum", "max"] = "sum"


class TorchBackend:
    name = "torch"
    description = "the model's own layers with an in-place cache; kernels need a compiler (CPU) or Triton (GPU)"
    n_stalls = 0
    """How often a call has had to compile, capture or check something first. Such a pass says nothing of its cost."""
    may_fuse = True
    """Whether torch's fused attention kernels may be used."""

    def name_for(self, caches: Sequence[Buffers]) -> str:
        """The name of the backend that has really attended to a sequence with these layers."""
        return self.name

    def linear_forward(self, module: nn.Module) -> Callable[..., Tensor] | None:
        """A function to run in place of this layer's `forward`, if the backend has a faster one."""
        return None

    def checksums(self, tensors: Sequence[Tensor]) -> list[int]:
        """The checksum of each contiguous tensor's bytes, which is the same on every backend."""
        return checksum.checksums(tensors)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`."""
        return torch.nn.functional.linear(x, weight, bias)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, caches: Sequence[Buffers], layout: Layout, rule: AttentionRule
    ) -> Tensor:
        """Write `key` and `value` to each segment's cache, then attend. The tensors are [tokens, heads, head_dim]."""
        out = caches[0].new_values(*query.shape[:2])
        first = 0
        with WITHOUT_CUDNN if query.is_cuda else nullcontext():
            for segment, buffers in zip(layout.segments, caches, strict=True):
                new, end = slice(first, first + segment.count), segment.past + segment.count
                buffers.write(segment.past, key[new].transpose(0, 1), value[new].transpose(0, 1))
                keys, values = buffers.read(0, end)
                own_query, own_out = query[new].transpose(0, 1), out[new].transpose(0, 1)
                _attend_segment(own_query, keys, values, segment, layout, rule, own_out, self.may_fuse)
                first += segment.count
        return out

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, memories: Sequence[RecurrentBuffers], layout: Layout
    ) -> Tensor:
        """The depthwise causal convolution of `x` [tokens, channels] with `weight` [channels, 1, width]."""
        parts = zip(x.split([segment.count for segment in layout.segments]), layout.segments, memories, strict=True)
        return torch.cat([recurrence.convolve(part, weight, bias, segment, memory) for part, segment, memory in parts])

    def shift(self, convolutions: Sequence[tuple[Tensor, Tensor]], rows: Sequence[int]) -> None:
        """For each state and record of a convolution, let these rows of the record follow the state's inputs."""
        indices = {device: upload(rows, device) for device in {state.device for state, _ in convolutions}}
        for state, record in convolutions:
            state.copy_(torch.cat([state, record[indices[state.device]]])[len(rows) :])

    def recur(self, steps: Steps, is_delta: bool, memories: Sequence[RecurrentBuffers], layout: Layout) -> Tensor:
        """The outputs [tokens, heads, value_dim] of Gated DeltaNet's recurrence, or else of Mamba2's."""
        counts = [segment.count for segment in layout.segments]
        parts = zip(map(Steps, *(x.split(counts) for x in steps)), layout.segments, memories, strict=True)
        with torch.autocast(steps.keys.device.type, enabled=False):
            return torch.cat([recurrence.recur(part, is_delta, segment, memory) for part, segment, memory in parts])

    def replay(self, state: Tensor, record: Tensor, rows: Sequence[int]) -> None:
        """Take the steps in these rows of a recurrence's record, in place."""
        with torch.autocast(state.device.type, enabled=False):
            recurrence.replay(state, record, rows)

    def move(self, layers: Sequence[Buffers], pairs: Sequence[tuple[int, int]]) -> None:
        """Copy tokens by (source, target) cache index in every layer. Targets are consecutive, below their sources."""
        targets = slice(pairs[0][1], pairs[0][1] + len(pairs))
        sources: dict[torch.device, Tensor] = {}
        for buffers in layers:
            for buffer in (buffers.keys, buffers.values):
                if buffer.device not in sources:
                    sources[buffer.device] = upload([source for source, _ in pairs], buffer.device)
                buffer[:, targets] = buffer.index_select(1, sources[buffer.device])

    def top(self, logits: Tensor, k: int) -> Top:
        """The `k` likeliest tokens of each row of [tokens, vocabulary], and their probabilities among themselves.

        The first token is the one that `argmax` gives. Its probability is 0 if the logits are not finite.
        The host waits for the device once.
        """
        return as_top(top_on_device(logits, k).tolist(), k)

    def score(self, queries: Tensor, keys: Tensor, rule: AttentionRule, scoring: Scoring) -> Tensor:
        """One fp32 score for each key in the span. The arguments are those of `attention_rows`."""
        weights = attention_rows(queries, keys, rule, scoring.heads, scoring.keys).mean(1)[:, scoring.span]
        pooled = avg_pool1d(weights, scoring.pooling, 1, scoring.pooling // 2)[:, : weights.shape[1]]
        return pooled.sum(0) if scoring.across == "sum" else pooled.amax(0)


def top_on_device(logits: Tensor, k: int) -> Tensor:
    """[tokens, 2k] in fp32: the tokens of `TorchBackend.top`, and then their probabilities."""
    (values, indices), best = logits.topk(k), logits.argmax(-1, keepdim=True)
    indices = torch.cat([best, indices.where(indices != best, indices[:, :1])[:, 1:]], 1)  # topk orders ties freely
    return torch.cat([indices.float(), values.float().softmax(-1).nan_to_num()], 1)


def as_top(rows: Sequence[Sequence[float]], k: int) -> Top:
    """The rows of `top_on_device`, once they are on the host."""
    return [[*map(int, row[:k])] for row in rows], [row[k : 2 * k] for row in rows]


def is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether two tensors differ by no more than this share of the length of the second."""
    return bool(torch.dist(actual.float(), expected.float()) <= tolerance * expected.float().norm())


def attention_rows(
    queries: Tensor, keys: Tensor, rule: AttentionRule, heads: Sequence[int], limit: int | None = None
) -> Tensor:
    """Weights [heads, rows, keys] over the first `limit` of `keys` [kv_heads, tokens, head_dim].

    `queries` [all heads, rows, head_dim] are those of the last tokens.
    """
    rows, total, group = queries.shape[1], keys.shape[1], len(queries) // len(keys)
    logits = torch.stack([queries[head].float() @ keys[head // group].float().T for head in heads]) * rule.scale
    indices = torch.arange(total, device=logits.device)
    distance = (indices[-rows:, None] - indices)[:, :limit]
    visible = (distance >= 0) & (distance < (rule.window or total))
    sinks = None if rule.sinks is None else rule.sinks[list(heads)].view(-1, 1, 1).expand(-1, rows, 1)
    return _softmax(logits[..., :limit], visible, rule.softcap, sinks).nan_to_num()


def _softmax(scores: Tensor, visible: Tensor | None, softcap: float | None, sinks: Tensor | None) -> Tensor:
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.to(scores)], -1).softmax(-1)[..., :-1]


def _attend_segment(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    segment: Segment,
    layout: Layout,
    rule: AttentionRule,
    out: Tensor,
    may_fuse: bool,
) -> None:
    """`query` and `out` are [heads, tokens, head_dim]; `keys` and `values` are [kv_heads, all tokens, head_dim]."""
    heads, count, _ = query.shape
    group = heads // len(keys)
    fuses = may_fuse and rule.softcap is None
    if fuses and segment.parents is None and (rule.window or torch.inf) >= keys.shape[1]:
        has_lower_right = segment.is_long_chain and query.device.type in _LOWER_RIGHT_DEVICES
        if has_lower_right or segment.past <= count:
            if rule.sinks is not None:
                query, keys, values = _with_sink_token(query, keys, values, rule.sinks.float() / rule.scale)
            out[:] = _causal_attention(query, keys, values, rule.scale, has_lower_right)[..., : out.shape[-1]]
            return
    attention: Callable[..., Tensor] = _fused_attention if fuses and rule.sinks is None else explicit_attention
    for start in range(0, count, _QUERIES_AT_ONCE):
        stop = min(start + _QUERIES_AT_ONCE, count)
        newest = segment.past + (start if segment.parents is None else 0)
        visible = range(max(0, newest + 1 - rule.window) if rule.window else 0, segment.past + stop)
        mask = None
        if count > 1 or rule.is_chunked:
            # Once a sliding window is full, every block of a chain has the same mask.
            repeats = segment.parents is None and visible.start > 0 and not rule.is_chunked
            name = (None if repeats else id(segment), stop - start, rule.window, rule.is_chunked, group, keys.device)
            if (mask := layout.derived.get(name)) is None:
                mask = segment.visible(range(start, stop), visible, rule.window, keys.device, rule.is_chunked).repeat(
                    group, 1
                )
            if repeats or count <= _QUERIES_AT_ONCE:
                layout.derived[name] = mask
        # A group's heads become extra queries of their shared key head, so that keys are not repeated.
        folded = query[:, start:stop].reshape(len(keys), -1, query.shape[-1])
        mixed = attention(
            folded, keys[:, visible.start : visible.stop], values[:, visible.start : visible.stop], mask, rule
        )
        out[:, start:stop] = mixed.reshape(heads, stop - start, -1)


def _with_sink_token(query: Tensor, keys: Tensor, values: Tensor, sinks: Tensor) -> list[Tensor]:
    """Fused kernels know no sinks, so a first token stands in. Its value is zero, and it meets only two added columns.

    There each query holds its head's entry of `sinks`, as a rounded part and the rest.
    """
    size, rounded = query.shape[-1], sinks.to(query.dtype)
    query, keys, values = pad(query, (0, 8)), pad(keys, (0, 8, 1, 0)), pad(values, (0, 8, 1, 0))  # kernels take eights
    query[..., size : size + 2] = torch.stack([rounded, sinks - rounded], -1)[:, None]
    keys[:, 0, size : size + 2] = 1
    return [query, keys, values]


def _causal_attention(query: Tensor, keys: Tensor, values: Tensor, scale: float, has_lower_right: bool) -> Tensor:
    """A chain's attention in one fused kernel.

    Each key head is one of a batch, and is seen by its group through a stride of zero. Unlike `enable_gqa`, that works
    with every fused kernel.
    """
    past, query = keys.shape[1] - query.shape[1], query.unflatten(0, (len(keys), -1))
    keys, values = (x[:, None].expand(-1, query.shape[1], -1, -1) for x in (keys, values))
    if past and has_lower_right:
        from torch.nn.attention.bias import causal_lower_right  # which loads torch's compiler

        bias = causal_lower_right(1, 1)  # its constructor would reserve memory for the whole mask
        bias.seq_len_q, bias.seq_len_kv = query.shape[2], keys.shape[2]
        return scaled_dot_product_attention(query, keys, values, bias, scale=scale).flatten(0, 1)
    # The causal kernels of other devices need a query for each key, so the cached tokens get empty ones.
    padded = pad(query, (0, 0, past, 0)) if past else query
    return scaled_dot_product_attention(padded, keys, values, is_causal=True, scale=scale)[:, :, past:].flatten(0, 1)


def _fused_attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, rule: AttentionRule) -> Tensor:
    return scaled_dot_product_attention(query[None], keys[None], values[None], mask, scale=rule.scale)[0]


def explicit_attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, rule: AttentionRule) -> Tensor:
    sinks = None if rule.sinks is None else rule.sinks.view(len(keys), -1, 1)
    if sinks is not None:
        sinks = sinks.repeat_interleave(query.shape[1] // sinks.shape[1], 1)
    scores = (query @ keys.mT).to(torch.promote_types(query.dtype, torch.float32)) * rule.scale
    return _softmax(scores, mask, rule.softcap, sinks).to(values.dtype) @ values
