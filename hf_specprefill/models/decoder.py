"""The parts of a Llama-style decoder: RMS norms, rotary attention and a SiLU-gated MLP in every layer.

A model of this shape can run as one native call. A numerical check cannot see what happens only at large values, at
late positions or in a later layer, so every module must also be of a known class and run that class's own code.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Granite", "GraniteMoeHybrid")
_LIBRARIES = ("transformers.", "torch.", "kernels.", "bitsandbytes.", "hf_specprefill.")
_PARTS = ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding")
_KNOWN_CLASSES = frozenset(
    {f"{family}{part}" for family in _FAMILIES for part in _PARTS}
    | {
        "Embedding",
        "Linear",
        "Linear4bit",
        "ModuleList",
        "QuantizedEmbedding",
        "QuantizedLinear",
        "SiLU",
        "SiLUActivation",
    }
)


@dataclass(frozen=True)
class Projection:
    """A linear layer, or the `index`-th of `count` projections that one linear layer holds."""

    module: nn.Module
    index: int = 0
    count: int = 1


@dataclass(frozen=True)
class DecoderLayer:
    """The keys of `norms` and `projections` are the names that the native kernels know them by."""

    norms: dict[str, Any]
    projections: dict[str, Projection]
    scale: float
    residual_scale: float


@dataclass(frozen=True)
class Decoder:
    embedding: nn.Embedding
    embedding_scale: float
    rotary: nn.Module
    head_dim: int
    layers: list[DecoderLayer]
    final_norm: Any
    output: Projection
    logit_divisor: float


def describe_decoder(model: Any) -> Decoder | None:
    """The model's parts, or None if it computes anything else than they say."""
    if not all(map(_is_known, model.modules())):
        return None
    base, config = model.base_model, model.config
    if base.rotary_emb is None or len(base.layers) != config.num_hidden_layers:
        return None
    try:
        layers = [_describe_layer(layer) for layer in base.layers]
        attentions = [layer.self_attn for layer in base.layers]
        norms = [base.norm, *(norm for layer in layers for norm in layer.norms.values())]
    except AttributeError:  # a part has been removed
        return None
    head_dim = attentions[0].head_dim
    if any((one.layer_idx, one.head_dim) != (index, head_dim) for index, one in enumerate(attentions)):
        return None
    if not all(type(norm).__name__.endswith("RMSNorm") for norm in norms) or not all(map(_has_silu, base.layers)):
        return None
    is_granite = config.model_type.startswith("granite")
    return Decoder(
        embedding=base.embed_tokens,
        embedding_scale=base.embedding_multiplier if is_granite else 1.0,
        rotary=base.rotary_emb,
        head_dim=head_dim,
        layers=layers,
        final_norm=base.norm,
        output=Projection(model.lm_head),
        logit_divisor=vars(model).get("logits_scaling", config.logits_scaling) if is_granite else 1.0,
    )


def attention_windows(model: Any) -> list[int | None]:
    """The sliding window that each layer of a described decoder gives to its attention function."""
    shared = model.config.sliding_window if model.config.model_type == "mistral" else None
    return [getattr(layer.self_attn, "sliding_window", shared) for layer in model.base_model.layers]


def _describe_layer(layer: Any) -> DecoderLayer:
    attention = layer.self_attn
    norms = {"attention_norm": layer.input_layernorm, "mlp_norm": layer.post_attention_layernorm}
    if type(attention).__name__ == "Qwen3Attention":
        norms |= {"query_norm": attention.q_norm, "key_norm": attention.k_norm}
    linears = {
        "query": attention.q_proj,
        "key": attention.k_proj,
        "value": attention.v_proj,
        "output": attention.o_proj,
    }
    projections = {name: Projection(module) for name, module in linears.items()}
    if hasattr(layer, "shared_mlp"):
        both, down = layer.shared_mlp.input_linear, layer.shared_mlp.output_linear
        projections |= {"gate": Projection(both, 0, 2), "up": Projection(both, 1, 2), "down": Projection(down)}
    else:
        projections |= {name: Projection(getattr(layer.mlp, f"{name}_proj")) for name in ("gate", "up", "down")}
    return DecoderLayer(norms, projections, attention.scaling, getattr(layer, "residual_multiplier", 1.0))


def _has_silu(layer: Any) -> bool:
    activation = layer.shared_mlp.activation if hasattr(layer, "shared_mlp") else layer.mlp.act_fn
    return type(activation).__name__.startswith("SiLU")


def _is_known(module: nn.Module) -> bool:
    """Whether a module runs the unpatched `forward` of a known class, or of a subclass that does not override it."""
    cls = next(cls for cls in type(module).__mro__ if "forward" in vars(cls) or cls is nn.ModuleList)
    function: Any = cls.forward  # type: ignore[attr-defined]
    while function is not None:
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES):
            return False
        function = getattr(function, "__wrapped__", None)
    return cls.__name__ in _KNOWN_CLASSES and "_hf_hook" not in vars(module)
