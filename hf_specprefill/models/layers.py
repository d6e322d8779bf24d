"""What each layer of a model remembers of the tokens that it has read."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import DynamicCache, PreTrainedModel

from ..errors import Unsupported

# The functions through which transformers' convolution and recurrent layers let tokens meet. Each modeling file has its
# own copies of them.
CONVOLUTION, DELTA_RULE, MAMBA_SCAN = "causal_conv1d_forward", "torch_chunk_gated_delta_rule", "mamba2_scan_forward"

_ATTENTION_TYPES = frozenset({"attention", "full_attention", "sliding_attention"})
RECURRENT_TYPES = frozenset({"conv", "linear_attention", "hybrid"})
_STATELESS_TYPES = frozenset({"mlp", "moe"})
LAYER_TYPES = _ATTENTION_TYPES | RECURRENT_TYPES | _STATELESS_TYPES | {"chunked_attention"}


@dataclass(frozen=True)
class Layer:
    source: int | None
    """The layer whose keys and values this one attends to, which is usually itself. None if it has no attention."""
    window: int | None = None
    is_chunked: bool = False
    """Whether the window starts anew at each multiple of its length, and does not slide."""
    latent_dim: int | None = None
    """In latent attention, the size of the vector from which a token's keys and values are made."""
    convolves: bool = False
    recurrence: str | None = None
    """`DELTA_RULE` or `MAMBA_SCAN`."""


def text_config(config: Any) -> Any:
    """The config of the text model, which in a multimodal model is a part of the whole."""
    return config.get_text_config(decoder=True)


def layer_types(config: Any) -> set[str]:
    return set(getattr(text_config(config), "layer_types", None) or ())


def layer_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, as stock generation's cache applies it."""
    layers = DynamicCache(config=config).layers[: text_config(config).num_hidden_layers]
    return [getattr(layer, "sliding_window", None) for layer in layers]


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The text model's layers, or none if they cannot be found."""
    count = text_config(model.config).num_hidden_layers
    lists = (module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))
    return list(next((layers for layers in lists if len(layers) >= count), ()))[:count]


def head_dims(model: PreTrainedModel) -> set[int]:
    """The sizes of the attention heads, which may differ by layer."""
    config, modules = text_config(model.config), map(vars, model.get_decoder().modules())
    sizes = {held["head_dim"] for held in modules if "layer_idx" in held and "head_dim" in held}
    return sizes or {config.hidden_size // config.num_attention_heads}


def called_functions(module: nn.Module) -> tuple[str, ...]:
    """The global names and attributes that occur in a module's `forward`."""
    return getattr(getattr(inspect.unwrap(type(module).forward), "__code__", None), "co_names", ())


def has_latent_attention(module: nn.Module) -> bool:
    return hasattr(type(module), "expand_kv") and "kv_b_proj" in module._modules


def describe_layers(model: PreTrainedModel) -> list[Layer]:
    config, windows = text_config(model.config), layer_windows(model.config)
    if len(windows) != config.num_hidden_layers:
        raise Unsupported("the model's cache does not have an entry for each layer")
    types = getattr(config, "layer_types", None) or ["attention"] * len(windows)
    sharing = getattr(config, "kv_sharing_modes", None) or [None] * len(windows)
    modules = [module for module in model.get_decoder().modules() if "layer_idx" in vars(module)]
    latent_dims = {module.layer_idx: module.kv_lora_rank for module in modules if has_latent_attention(module)}
    recurrences = {
        module.layer_idx: name
        for module in modules
        for name in (DELTA_RULE, MAMBA_SCAN)
        if name in called_functions(module)
    }
    layers, stored = [], {}
    for index, kind in enumerate(types[: len(windows)]):
        if kind in RECURRENT_TYPES and kind != "conv" and index not in recurrences:
            raise Unsupported(f"the model's {kind} layers are neither Gated DeltaNet nor Mamba2")
        if sharing[index] == "store":
            stored[kind] = index
        source = stored[kind] if sharing[index] == "reuse" else index
        layers.append(
            Layer(
                source=None if kind in (RECURRENT_TYPES | _STATELESS_TYPES) - {"hybrid"} else source,
                window=windows[source],
                is_chunked=kind == "chunked_attention",
                latent_dim=latent_dims.get(index),
                convolves=kind in RECURRENT_TYPES,
                recurrence=recurrences.get(index),
            )
        )
    if all(layer.source is None for layer in layers):
        raise Unsupported("the model has no attention layer")
    return layers


def are_plain(layers: list[Layer]) -> bool:
    """Whether every layer has keys and values of its own for each head, and nothing else."""
    return all(layer == Layer(index, layer.window) for index, layer in enumerate(layers))
