"""The backend in plain torch. It runs on any device, and every faster one is tested against it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, scaled_dot_product_attention

from .cache import KVCache
from .layout import Layout, Segment, upload

if TYPE_CHECKING:
    from .attention import PackedAttention

Top = tuple[Sequence[Sequence[int]], Sequence[Sequence[float]]]

_QUERIES_AT_ONCE = 256  # bounds the mask, and the scores where they have to be materialised


@dataclass(frozen=True)
class AttentionRule:
    """How one layer turns dot products into weights. `sinks` holds one extra logit for each head."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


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

    def install(self, view: Any, attention: PackedAttention) -> str:
        """Put this backend's layers on a view of a model, and say in a phrase what runs where."""
        return "the model's own layers with an in-place cache; kernels need a compiler at install (CPU) or Triton (GPU)"

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`, for contiguous parameters of `x`'s dtype and at least one token."""
        return torch.nn.functional.linear(x, weight, bias)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, buffers: Sequence[Tensor], layout: Layout, rule: AttentionRule
    ) -> Tensor:
        """Write `key` and `value` to the layer's `buffers`, then attend. All else is [tokens, heads, head size]."""
        out = value.new_empty(*query.shape[:2], value.shape[-1])
        first = 0
        for segment in layout.segments:
            own, end = slice(first, first + segment.count), segment.past + segment.count
            keys, values = buffers[0][segment.row, :, :end], buffers[1][segment.row, :, :end]
            keys[:, segment.past :] = key[own].transpose(0, 1)
            values[:, segment.past :] = value[own].transpose(0, 1)
            _attend_segment(query[own].transpose(0, 1), keys, values, segment, layout, rule, out[own].transpose(0, 1))
            first += segment.count
        return out

    def move(self, cache: KVCache, row: int, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy (source, target) slots of one row in every layer. Targets ascend, each below its source."""
        indices: dict[torch.device, Tensor] = {}
        for buffers in cache.layers.values():
            for buffer in buffers:
                if buffer.device not in indices:
                    indices[buffer.device] = upload(pairs, buffer.device).T
                sources, targets = indices[buffer.device]
                buffer[row].index_copy_(1, targets, buffer[row].index_select(1, sources))

    def top(self, logits: Tensor, k: int) -> Top:
        """The `k` likeliest tokens of each row of [tokens, vocabulary], and their probabilities among themselves.

        The first token is the one that `argmax` gives. The host waits for the device once.
        """
        (values, indices), best = logits.topk(k), logits.argmax(-1, keepdim=True)
        indices = torch.cat([best, indices.where(indices != best, indices[:, :1])[:, 1:]], 1)  # topk orders ties freely
        tokens, probabilities = torch.stack([indices.float(), values.float().softmax(-1).nan_to_num()]).tolist()
        return [[*map(int, row)] for row in tokens], probabilities

    def score(self, queries: Tensor, keys: Tensor, rule: AttentionRule, scoring: Scoring) -> Tensor:
        """One fp32 score for each key in the span. The arguments are those of `attention_rows`."""
        weights = attention_rows(queries, keys, rule, scoring.heads, scoring.keys).mean(1)[:, scoring.span]
        pooled = avg_pool1d(weights, scoring.pooling, 1, scoring.pooling // 2)[:, : weights.shape[1]]
        return pooled.sum(0) if scoring.across == "sum" else pooled.amax(0)


def attention_rows(
    queries: Tensor, keys: Tensor, rule: AttentionRule, heads: Sequence[int], limit: int | None = None
) -> Tensor:
    """Weights [heads, rows, keys] over the first `limit` of `keys` [kv_heads, tokens, size].

    `queries` [all heads, rows, size] are those of the last tokens.
    """
    rows, total, group = queries.shape[1], keys.shape[1], len(queries) // len(keys)
    logits = torch.stack([queries[head].float() @ keys[head // group].float().T for head in heads]) * rule.scale
    slots = torch.arange(total, device=logits.device)
    distance = (slots[-rows:, None] - slots)[:, :limit]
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
    query: Tensor, keys: Tensor, values: Tensor, segment: Segment, layout: Layout, rule: AttentionRule, out: Tensor
) -> None:
    """`query` and `out` are [heads, tokens, size]; `keys` and `values` are [kv_heads, slots, size]."""
    heads, count, _ = query.shape
    group = heads // len(keys)
    plain = rule.softcap is None and rule.sinks is None
    if plain and segment.past == 0 and segment.parents is None and (rule.window or count) >= count:
        # Repeated keys keep the fused kernels of every device available; the copy is small beside a prefill.
        keys, values = (x.repeat_interleave(group, 0)[None] for x in (keys, values))
        out[:] = scaled_dot_product_attention(query[None], keys, values, is_causal=True, scale=rule.scale)[0]
        return
    attention: Callable[..., Tensor] = _fused_attention if plain else explicit_attention
    for start in range(0, count, _QUERIES_AT_ONCE):
        stop = min(start + _QUERIES_AT_ONCE, count)
        newest = segment.past + (start if segment.parents is None else 0)
        slots = range(max(0, newest + 1 - rule.window) if rule.window else 0, segment.past + stop)
        mask = None
        if count > 1:
            name = (segment.row, rule.window, group, keys.device)
            if (mask := layout.derived.get(name)) is None:
                mask = segment.visible(range(start, stop), slots, rule.window, keys.device).repeat(group, 1)
            if count <= _QUERIES_AT_ONCE:
                layout.derived[name] = mask
        # A group's heads become extra queries of their shared key head, so that keys are not repeated.
        folded = query[:, start:stop].reshape(len(keys), -1, query.shape[-1])
        mixed = attention(folded, keys[:, slots.start : slots.stop], values[:, slots.start : slots.stop], mask, rule)
        out[:, start:stop] = mixed.reshape(heads, stop - start, -1)


def _fused_attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, rule: AttentionRule) -> Tensor:
    return scaled_dot_product_attention(query[None], keys[None], values[None], mask, scale=rule.scale)[0]


def explicit_attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, rule: AttentionRule) -> Tensor:
    sinks = None if rule.sinks is None else rule.sinks.view(len(keys), -1, 1)
    if sinks is not None:
        sinks = sinks.repeat_interleave(query.shape[1] // sinks.shape[1], 1)
    scores = (query @ keys.mT).to(torch.promote_types(query.dtype, torch.float32)) * rule.scale
    return _softmax(scores, mask, rule.softcap, sinks).to(values.dtype) @ values
