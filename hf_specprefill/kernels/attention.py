"""The attention function of a packed model: it owns the cache and hands each layer to the backend."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from ..models.families import layer_windows
from ..errors import Unsupported
from .cache import KVCache
from .layout import Layout
from .reference import AttentionRule, TorchBackend

Observer = Callable[[int, Tensor, Tensor, AttentionRule], None]
"""Gets a layer's index, the rotated queries [heads, new tokens, size] and the keys [kv_heads, all tokens, size]."""

# Arguments that models pass through to their attention function and that do not change its result.
_INERT = frozenset(
    {"cache_position", "output_attentions", "output_hidden_states", "output_router_logits", "position_ids", "use_cache"}
)


class PackedAttention:
    def __init__(
        self, config: Any, backend: TorchBackend, rows: int, observer: Observer | None, observed: Collection[int]
    ) -> None:
        self.backend = backend
        self.cache = KVCache(rows)
        self.layout = Layout([])
        self.windows = layer_windows(config)
        self.observer, self.observed = observer, observed
        self.calls = 0
        # Stock SDPA attention drops the cap where it accepts it at all, and stock is what we have to equal.
        self._caps = config._attn_implementation != "sdpa"

    def __call__(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        *,
        scaling: float | None = None,
        dropout: float = 0.0,
        sliding_window: int | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        """`query`, `key` and `value` are [1, heads, tokens, size], and hold the new tokens only."""
        layer = module.layer_idx
        unknown = [name for name, given in others.items() if name not in _INERT and given is not None]
        if unknown or dropout or attention_mask is not None:
            raise Unsupported(f"the model's attention takes {', '.join(unknown) or 'dropout or its own mask'}")
        if sliding_window != self.windows[layer]:
            raise Unsupported("the model's attention and its cache disagree about the sliding window")
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        rule = AttentionRule(scale, sliding_window, softcap if self._caps else None, s_aux)
        queries, keys, values = (x[0].transpose(0, 1) for x in (query, key, value))
        buffers = self.cache.layer(layer, keys, values)
        out = self.backend.attend(queries, keys, values, buffers, self.layout, rule)
        self.calls += 1
        if self.observer is not None and layer in self.observed:
            (segment,) = self.layout.segments
            self.observer(layer, query[0], buffers[0][segment.row, :, : segment.past + segment.count], rule)
        return out[None], None
