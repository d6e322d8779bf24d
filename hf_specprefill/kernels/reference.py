"""The backend in plain torch. It runs on any device, and every faster one is tested against it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .cache import KVCache
from .layout import Layout, Segment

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


class TorchBackend:
    name = "torch"

    def install(self, view: Any, attention: PackedAttention) -> str:
        """Put this backend's layers on a view of a model, and say in a phrase what runs where."""
        return "the model's own layers with an in-place cache; the native kernels need a CPU and a compiler at install"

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
                    indices[buffer.device] = torch.tensor(pairs, device=buffer.device).T
                sources, targets = indices[buffer.device]
                buffer[row].index_copy_(1, targets, buffer[row].index_select(1, sources))

    def top(self, logits: Tensor, k: int) -> Top:
        """The `k` likeliest tokens of each row of [tokens, vocabulary], and their probabilities among themselves."""
        values, indices = logits.topk(k)
        return indices.tolist(), values.float().softmax(-1).nan_to_num().tolist()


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
    attention: Callable[..., Tensor] = _fused_attention if plain else _explicit_attention
    for start in range(0, count, _QUERIES_AT_ONCE):
        stop = min(start + _QUERIES_AT_ONCE, count)
        newest = segment.past + (start if segment.parents is None else 0)
        slots = range(max(0, newest + 1 - rule.window) if rule.window else 0, segment.past + stop)
        mask = None
        if count > 1:
            name = (segment.row, rule.window, group, keys.device)
            if (mask := layout.masks.get(name)) is None:
                mask = segment.visible(range(start, stop), slots, rule.window, keys.device).repeat(group, 1)
            if count <= _QUERIES_AT_ONCE:
                layout.masks[name] = mask
        # A group's heads become extra queries of their shared key head, so that keys are not repeated.
        folded = query[:, start:stop].reshape(len(keys), -1, query.shape[-1])
        mixed = attention(folded, keys[:, slots.start : slots.stop], values[:, slots.start : slots.stop], mask, rule)
        out[:, start:stop] = mixed.reshape(heads, stop - start, -1)


def _fused_attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, rule: AttentionRule) -> Tensor:
    return scaled_dot_product_attention(query[None], keys[None], values[None], mask, scale=rule.scale)[0]


def _explicit_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, rule: AttentionRule
) -> Tensor:
    scores = (query @ keys.mT).float() * rule.scale
    if rule.softcap is not None:
        scores = (scores / rule.softcap).tanh() * rule.softcap
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    if rule.sinks is not None:
        sinks = rule.sinks.view(len(keys), -1, 1)
        scores = torch.cat([scores, sinks.repeat_interleave(query.shape[1] // sinks.shape[1], 1).to(scores)], -1)
    return scores.softmax(-1)[..., : keys.shape[1]].to(values.dtype) @ values
