"""Running a whole decoder layer in one native call, where a check shows that the layer computes that function."""

from __future__ import annotations

from array import array
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ...engine.view import has_global_hooks, has_hooks, shallow_copy
from ..attention import PackedAttention
from ..cache import KVCache
from ..layout import Layout, Segment
from ..reference import AttentionRule
from .arguments import DTYPES, address, attention_arguments, is_readable

# A numerical check cannot see what only happens at large values or late positions, so the class must be known too.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Granite", "GraniteMoeHybrid")
_LAYERS = frozenset(f"{family}DecoderLayer" for family in _FAMILIES)
_NORMS = frozenset(f"{family}RMSNorm" for family in _FAMILIES)
_AT_ONCE = 128  # the most tokens for which several layers run in one call, which holds the output of each


class FusedLayer:
    """Stands in for the `forward` of a pre-norm layer with RMS norms, rotary attention and a SiLU-gated MLP.

    It also runs its `followers`, the like layers after it, since Python is slow on caches that weights have just
    flushed. Each hands out its result when the model calls it on the very tensors that it was computed from.
    """

    def __init__(self, layer: Any, attention: PackedAttention, module: Any, limit: float) -> None:
        self.unfused, self.attention, self.module, self.limit = shallow_copy(layer), attention, module, limit
        heads = layer.self_attn
        self.index, self.size = heads.layer_idx, heads.head_dim
        self.rule = AttentionRule(heads.scaling, attention.windows[self.index])
        self.heads, self.hidden = len(heads.q_proj.weight) // self.size, heads.q_proj.weight.shape[1]
        self.dtype = heads.q_proj.weight.dtype
        self.like_key = heads.q_proj.weight.new_empty(0, len(heads.k_proj.weight) // self.size, self.size)

        tensors = [None if norm is None else norm.weight for norm in _norms(layer)]
        for linear in (heads.q_proj, heads.k_proj, heads.v_proj, heads.o_proj):
            tensors += [linear.weight, linear.bias]
        mlp = _mlp_tensors(layer)
        self.tensors = tensors + mlp
        self.addresses = array("Q", map(address, self.tensors))
        self.wide = len(mlp[0])
        self.constants = (layer.input_layernorm.variance_epsilon, getattr(layer, "residual_multiplier", 1.0))
        self.is_final = False
        """Whether this layer's output goes nowhere but to the logits, so that tokens without logits need none."""
        self.followers: list[FusedLayer] = []
        self.ready: tuple[Tensor, object, Tensor] | None = None

    def has_expected_shapes(self) -> bool:
        hidden, queries, keys = self.hidden, self.heads * self.size, self.like_key.shape[1] * self.size
        shapes: list[tuple[int, ...]] = [(hidden,), (self.size,), (self.size,), (hidden,)]
        linears = [(queries, hidden), (keys, hidden), (keys, hidden), (hidden, queries)]
        for outputs, inner in (*linears, (self.wide, hidden), (self.wide, hidden), (hidden, self.wide)):
            shapes += [(outputs, inner), (outputs,)]
        pairs = zip(self.tensors, shapes, strict=True)
        return all(x is None or (x.shape == shape and is_readable(x, self.dtype)) for x, shape in pairs)

    def is_like(self, other: FusedLayer) -> bool:
        """Whether the two differ only in their weights and window."""
        a, b = (
            (x.heads, x.like_key.shape, x.hidden, x.wide, x.dtype, x.constants, x.rule.scale) for x in (self, other)
        )
        return a == b

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layout, rotary = self.attention.layout, kwargs.get("position_embeddings")
        ready, self.ready = self.ready, None
        if ready is not None and ready[0] is hidden_states and ready[1] is rotary:
            self.attention.calls += 1
            return ready[2]
        count = layout.count
        if not (
            rotary is not None
            and count < self.limit
            and hidden_states.shape == (1, count, self.hidden)
            and is_readable(hidden_states, self.dtype)
            and all(x.shape == (1, count, self.size) and is_readable(x, self.dtype) for x in rotary)
        ):
            return self.unfused.forward(hidden_states, *args, **kwargs)
        layers = [self, *self.followers] if count <= _AT_ONCE else [self]
        outputs, table = hidden_states.new_empty(len(layers), *hidden_states.shape), array("Q")
        for layer in layers:
            buffers = self.attention.cache.layer(layer.index, self.like_key, self.like_key)
            table.extend((layer.addresses.buffer_info()[0], *map(address, buffers), layer.rule.window or 0))
        self.module.decode(
            DTYPES[self.dtype],
            torch.get_num_threads(),
            attention_arguments(buffers, layout, self.heads, self.rule),
            table.buffer_info()[0],
            len(layers),
            *(x.data_ptr() for x in (hidden_states, *rotary, outputs)),
            *(count, layout.unread if layers[-1].is_final else 0, self.hidden, self.wide, *self.constants),
        )
        results = outputs.unbind()
        for layer, given, result in zip(layers[1:], results, results[1:], strict=False):
            layer.ready = given, rotary, result
        self.attention.calls += 1
        return results[0]

    def matches_unfused(self) -> bool:
        """Compare both forms on three random tokens, in a cache of their own."""
        generator = torch.Generator().manual_seed(0)
        x, angles = (torch.randn(1, 3, n, generator=generator, device="cpu") for n in (self.hidden, self.size))
        x = (x / 64).to(self.dtype)  # small, so that the residual does not drown what the layer adds
        rotary = (angles.cos().to(self.dtype), angles.sin().to(self.dtype))
        cache, self.attention.cache = self.attention.cache, KVCache(1)
        self.attention.cache.reserve(3)
        self.attention.layout = Layout([Segment(0, 0, 3)])
        try:
            expected = self.unfused.forward(x, position_embeddings=rotary, attention_mask=None).float()
            error = self(x, position_embeddings=rotary).float() - expected
        finally:
            self.attention.cache = cache
        return bool(error.norm() <= max(2 * torch.finfo(self.dtype).eps, 1e-5) * expected.norm())


def _norms(layer: Any) -> list[Any]:
    by_head = [getattr(layer.self_attn, name, None) for name in ("q_norm", "k_norm")]
    return [layer.input_layernorm, *by_head, layer.post_attention_layernorm]


def _mlp_tensors(layer: Any) -> list[Any]:
    """The weight and bias of the gate, up and down projections."""
    if hasattr(layer, "shared_mlp"):
        (gate, up), down = layer.shared_mlp.input_linear.weight.chunk(2), layer.shared_mlp.output_linear
        return [gate, None, up, None, down.weight, down.bias]
    linears = (layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj)
    return [tensor for linear in linears for tensor in (linear.weight, linear.bias)]


def _is_stock(layer: Any, linears: Collection[int]) -> bool:
    """Whether a layer is built from transformers' own parts and plain linear layers, with nothing watching them."""
    if type(layer).__name__ not in _LAYERS or getattr(layer, "block_sparse_moe", None) is not None:
        return False
    for part in layer.modules():
        own = type(part).__module__.startswith("transformers.") and "forward" not in vars(part)
        if not (own or id(part) in linears or type(part) is nn.SiLU) or (part is not layer and has_hooks(part)):
            return False
    norms = [norm for norm in _norms(layer) if norm is not None]
    return (
        layer.self_attn.config.hidden_act == "silu"
        and all(type(norm).__name__ in _NORMS for norm in norms)
        and len({norm.variance_epsilon for norm in norms}) == 1
    )


def fuse_decoder_layers(
    view: Any, attention: PackedAttention, module: Any, linears: Collection[int], limit: float
) -> int:
    """Fuse the view's layers that qualify, and count them. `linears` holds the ids of its plain linear layers."""
    count, leader = 0, None
    for layer in getattr(view.base_model, "layers", ()):
        previous, leader = leader, None
        if not _is_stock(layer, linears) or layer.self_attn.layer_idx in attention.observed:
            continue
        fused = FusedLayer(layer, attention, module, limit)
        if not fused.has_expected_shapes():
            continue
        # One layer speaks for the others: what differs from our kernel would be in the code that they share.
        if count == 0 and not fused.matches_unfused():
            break
        vars(layer)["forward"] = fused
        count += 1
        if not has_hooks(layer) and not has_global_hooks():  # a hook may change a layer's input or output in place
            leader = previous if previous is not None and previous.is_like(fused) else fused
            if leader is not fused:
                leader.followers.append(fused)
            base = view.base_model
            fused.is_final = layer is base.layers[-1] and not any(map(has_hooks, (base, *base.children())))
    return count
