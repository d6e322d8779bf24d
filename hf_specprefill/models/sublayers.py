"""A decoder layer as the native stack sees it: a sequence of sublayers, each with named parts and settings.

The names are those that `kernels/cpu/bind_stack.h` reads. The functions here go by the attributes of a module, so they
may only be given modules of the classes that `decoder.py` knows. They raise `AttributeError` or `KeyError` for a layer
that the native stack cannot run.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from torch import nn

ACTIVATIONS = {"SiLU": 0, "SiLUActivation": 0, "GELUTanh": 1, "ReLUSquaredActivation": 2}


class Kind(IntEnum):
    ATTENTION, GATED_CONVOLUTION, RECURRENT_MIXER, MLP, MIXTURE = range(5)


class NormStyle(IntEnum):
    ROUNDS_FIRST = 1
    """The normalised values are rounded to the model's dtype, and then weighted."""
    WEIGHTED = 2
    ZERO_CENTRED = 3
    """The factor is 1 + weight."""
    UNWEIGHTED = 4


_NORM_STYLES = {
    **dict.fromkeys(("Gemma", "Gemma2", "Gemma3", "Qwen3_5", "Qwen3_5Moe"), NormStyle.ZERO_CENTRED),
    **dict.fromkeys(("Gemma4", "Gemma4Unified", "GptOss", "NemotronH"), NormStyle.WEIGHTED),
}


@dataclass(frozen=True)
class Norm:
    module: Any
    style: NormStyle
    epsilon: float
    name: str = "weight"


@dataclass(frozen=True)
class Projection:
    """A linear layer, or some of its rows."""

    module: nn.Module
    rows: range | None = None


@dataclass(frozen=True)
class Weight:
    """A matrix, or a stack of matrices, that is an attribute of a module."""

    module: nn.Module
    name: str
    bias_name: str = ""


@dataclass(frozen=True)
class Values:
    """A parameter or buffer that is no matrix."""

    module: nn.Module
    name: str


Sublayer = dict[str, Any]
"""Its parts, which are of the four classes above, and its settings."""


def describe_norm(module: Any) -> Norm | None:
    if module is None or type(module) is nn.Identity:
        return None
    family, found, gated = type(module).__name__.partition("RMSNorm")
    if not found:
        raise KeyError(family)
    style = NormStyle.ROUNDS_FIRST if gated else _NORM_STYLES.get(family, NormStyle.ROUNDS_FIRST)
    epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
    return Norm(module, style if getattr(module, "with_scale", True) else NormStyle.UNWEIGHTED, epsilon)


def describe_layer(layer: Any) -> list[Sublayer]:
    if (mixer := _child(layer, "mixer")) is not None:  # Nemotron-H has one sublayer in a layer
        describe = {"mlp": _mlp, "moe": _nemotron_mixture}.get(layer.block_type, _mixer)
        return [_residual(layer, describe(mixer), layer.norm)]
    mixer = _mixer(_child(layer, "self_attn", "linear_attn", "mamba", "conv"))
    if hasattr(layer, "operator_norm"):
        names = "operator_norm", "post_operator_norm", "ffn_norm", "post_ffn_norm"
    elif hasattr(layer, "pre_feedforward_layernorm"):
        names = "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
    else:
        names = "input_layernorm", "", "post_attention_layernorm", ""
    norms = [_child(layer, name) for name in names]
    sublayers = [_residual(layer, mixer, *norms[:2]), _residual(layer, _feed_forward(layer), *norms[2:])]
    if getattr(layer, "hidden_size_per_layer_input", 0):
        gate, down = Projection(layer.per_layer_input_gate), Projection(layer.per_layer_projection)
        parts = {"kind": Kind.MLP, "gate": gate, "down": down, "activation": _activation(layer)}
        sublayers.append(_residual(layer, parts, None, layer.post_per_layer_input_norm))
    if hasattr(layer, "layer_scalar"):
        sublayers[-1]["sum_scale"] = Values(layer, "layer_scalar")
    return sublayers


def _child(module: nn.Module, *names: str) -> Any:
    """The first of these submodules that a module has, or None."""
    return next((child for name in names if (child := module._modules.get(name)) is not None), None)


def _residual(layer: Any, parts: Sublayer, norm: Any, output_norm: Any = None) -> Sublayer:
    scale = getattr(layer, "residual_multiplier", 1.0)
    return {**parts, "norm": describe_norm(norm), "output_norm": describe_norm(output_norm), "residual_scale": scale}


def _split(module: nn.Module, **sizes: int) -> dict[str, Projection]:
    """The projections that one linear layer holds, one after the other."""
    projections, start = {}, 0
    for name, size in sizes.items():
        projections[name], start = Projection(module, range(start, start + size)), start + size
    return projections


def _mixer(module: Any) -> Sublayer:
    if hasattr(module, "A_log"):
        return _recurrent_mixer(module)
    if hasattr(module, "conv"):
        projections = {"input": Projection(module.in_proj), "output": Projection(module.out_proj)}
        return {"kind": Kind.GATED_CONVOLUTION, **projections, **_convolution(module.conv), "has_silu": False}
    return _attention(module)


def _attention(module: Any) -> Sublayer:
    output, head_gate = _child(module, "o_proj", "out_proj"), _child(module, "g_proj")
    if hasattr(module, "qkv_proj"):
        size = module.num_key_value_heads * module.head_dim
        projections = _split(module.qkv_proj, query=output.in_features, key=size, value=size)
    else:
        linears = {name: _child(module, f"{name[0]}_proj") for name in ("query", "key", "value")}
        projections = {name: Projection(linear) for name, linear in linears.items() if linear is not None}
    # Stock SDPA attention drops the soft cap, and stock is what we have to equal.
    applies_softcap = module.config._attn_implementation != "sdpa" and type(module).__name__ == "Gemma2Attention"
    return {
        "kind": Kind.ATTENTION,
        **projections,
        "output": Projection(output),
        "head_gate": None if head_gate is None else Projection(head_gate),
        "query_norm": describe_norm(_child(module, "q_norm", "q_layernorm")),
        "key_norm": describe_norm(_child(module, "k_norm", "k_layernorm")),
        "value_norm": describe_norm(_child(module, "v_norm")),
        "sink_logits": Values(module, "sinks") if hasattr(module, "sinks") else None,
        "has_gate": type(module).__name__.startswith("Qwen3_5"),
        "head_dim": module.head_dim,
        "n_kv_heads": output.in_features // module.head_dim // module.num_key_value_groups,
        "scale": module.scaling,
        "softcap": module.attn_logit_softcapping if applies_softcap else None,
    }


def _convolution(module: nn.Module) -> Sublayer:
    return {"convolution": Values(module, "weight"), "convolution_bias": Values(module, "bias")}


def _recurrent_mixer(module: Any) -> Sublayer:
    if module.activation not in ("silu", "swish") or getattr(module.norm, "activation", "silu") != "silu":
        raise KeyError(module.activation)
    shared = {
        "kind": Kind.RECURRENT_MIXER,
        **_convolution(module.conv1d),
        "has_silu": True,
        "log_speeds": Values(module, "A_log"),
        "step_biases": Values(module, "dt_bias"),
        "gated_norm": describe_norm(module.norm),
        "output": Projection(module.out_proj),
    }
    if hasattr(module, "in_proj_qkv"):
        linears = {"input": "qkv", "gate": "z", "step": "a", "rate": "b"}
        return {
            **shared,
            **{name: Projection(getattr(module, f"in_proj_{suffix}")) for name, suffix in linears.items()},
            "is_delta": True,
            "is_tiled": hasattr(module.out_proj, "file_columns"),
            "n_heads": module.num_v_heads,
            "n_key_heads": module.num_k_heads,
            "key_dim": module.head_k_dim,
            "value_dim": module.head_v_dim,
        }
    return {
        **shared,
        **_split(module.in_proj, gate=module.intermediate_size, input=module.conv_dim, step=module.num_heads),
        "skips": Values(module, "D"),
        "norm_size": module.norm.group_size,
        "is_delta": False,
        "n_heads": module.num_heads,
        "n_key_heads": module.n_groups,
        "key_dim": module.ssm_state_size,
        "value_dim": module.head_dim,
    }


def _feed_forward(layer: Any) -> Sublayer:
    if getattr(layer, "enable_moe_block", False):
        return _gemma4_mixture(layer)
    if (mixture := _child(layer, "block_sparse_moe")) is not None:
        return _mixture(mixture, _child(layer, "shared_mlp"))
    module = _child(layer, "mlp", "feed_forward", "shared_mlp")
    return _mixture(module, _child(module, "shared_expert")) if hasattr(module, "experts") else _mlp(module)


def _activation(module: nn.Module) -> int:
    # LFM's is no module, and gpt-oss's is a clamped kind of it.
    if hasattr(module, "w1") or hasattr(module, "limit") or getattr(module, "act_fn", None) is nn.functional.silu:
        return ACTIVATIONS["SiLU"]
    return ACTIVATIONS[type(_child(module, "act_fn", "activation_fn", "activation")).__name__]


def _mlp(module: Any) -> Sublayer:
    down = _child(module, "down_proj", "output_linear", "w2")
    if (both := _child(module, "gate_up_proj", "input_linear")) is not None:
        projections = _split(both, gate=down.in_features, up=down.in_features)
    else:  # where there is one projection alone, it is the one that gets the activation
        linears = [one for name in ("gate_proj", "up_proj", "w1", "w3") if (one := _child(module, name)) is not None]
        projections = dict(zip(("gate", "up"), map(Projection, linears), strict=False))
    return {"kind": Kind.MLP, **projections, "down": Projection(down), "activation": _activation(module)}


_SOFTMAX_ROUTING = {
    "has_sigmoid": False,
    "rounds_scores": True,
    "normalises": True,
    "epsilon": 0.0,
    "weight_scale": 1.0,
}


def _experts(experts: Any, shared: Any) -> Sublayer:
    """All parts of a mixture but its router. The experts' matrices are stacked, or packed as two linear layers."""
    parts = {"activation": _activation(experts)} if shared is None else _mlp(shared)
    if parts["activation"] != _activation(experts):
        raise KeyError("experts with different activations")
    is_stacked = not isinstance(down := experts.down_proj, nn.Module)
    is_transposed = is_stacked and getattr(experts, "is_transposed", False)
    form, has_up = "transposed" if is_transposed else "experts", hasattr(experts, "gate_up_proj")
    parts |= {
        "kind": Kind.MIXTURE,
        f"{form}_gate_up": Weight(experts, "gate_up_proj" if has_up else "up_proj"),
        f"{form}_down": Weight(experts, "down_proj"),
        "has_up": has_up,
        "inner_size": down.shape[1 if is_transposed else 2] if is_stacked else down.in_features,
    }
    if hasattr(experts, "limit"):
        parts |= {f"{name}_biases": Values(experts, f"{name}_proj_bias") for name in ("gate_up", "down")}
        parts["clamp"] = experts.limit, experts.alpha
    return parts | _SOFTMAX_ROUTING


def _mixture(module: Any, shared: Any) -> Sublayer:
    router, shared_gate = _child(module, "gate", "router"), _child(module, "shared_expert_gate")
    parts = _experts(module.experts, shared) | {
        "router": Weight(router, "weight", "bias" if "bias" in router._parameters else ""),
        "shared_gate": None if shared_gate is None else Projection(shared_gate),
        "top_k": router.top_k,
        "normalises": getattr(router, "norm_topk_prob", True),
    }
    if type(router).__name__.startswith("Lfm2Moe"):
        parts |= {"has_sigmoid": True, "epsilon": 1e-6, "weight_scale": router.routed_scaling_factor}
        parts["choice_biases"] = Values(module, "expert_bias") if router.use_expert_bias else None
    return parts


def _nemotron_mixture(module: Any) -> Sublayer:
    router = module.gate
    if router.topk_group != router.num_group or type(module.fc1_latent_proj) is not nn.Identity:
        raise KeyError("experts that are chosen by groups, or that work on a latent")
    return _mixture(module, module.shared_experts) | {
        "has_sigmoid": True,
        "rounds_scores": False,
        "epsilon": 1e-20,
        "weight_scale": router.routed_scaling_factor,
        "choice_biases": Values(router, "e_score_correction_bias"),
    }


def _gemma4_mixture(layer: Any) -> Sublayer:
    """The layer's MLP is the shared expert."""
    router = layer.router
    return _experts(layer.experts, layer.mlp) | {
        "router": Projection(router.proj),
        "router_norm": Norm(router, NormStyle.ROUNDS_FIRST, router.eps, "scale"),
        "router_scale": router.scalar_root_size,
        "expert_scales": Values(router, "per_expert_scale"),
        "top_k": router.config.top_k_experts,
        "experts_norm": describe_norm(layer.pre_feedforward_layernorm_2),
        "experts_output_norm": describe_norm(layer.post_feedforward_layernorm_2),
        "shared_output_norm": describe_norm(layer.post_feedforward_layernorm_1),
    }
