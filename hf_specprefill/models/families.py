"""Which models can run packed trees exactly. Everything here is an allow-list: unknown means stock generation."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache

from ..compat.quantisers import may_quantise_activations
from ..errors import Unsupported

# Each of these is compared with stock generation in tests/test_families.py.
MODEL_TYPES = frozenset(
    """
    apertus arcee cohere cohere2 ernie4_5 exaone4 gemma gemma2 gemma3_text glm glm4 gpt2 gpt_neox gpt_oss granite
    granitemoe granitemoehybrid helium llama ministral mistral mixtral nemotron olmo olmo2 olmo3 olmoe phi phi3 qwen2
    qwen2_moe qwen3 qwen3_moe seed_oss smollm3 stablelm starcoder2
    """.split()  # noqa: SIM905
)
LAYER_TYPES = frozenset({"attention", "full_attention", "sliding_attention"})
FIXED_ROTARY_TYPES = frozenset({"default", "linear", "llama3", "yarn"})
LENGTH_DEPENDENT_ROTARY_TYPES = frozenset({"dynamic", "longrope"})
QUANTISATIONS = frozenset({"awq", "bitsandbytes", "gguf", "gptq", "hqq", "mxfp4", "torchao"})
ATTENTION_IMPLEMENTATIONS = ("eager", "sdpa", "flex_attention", "flash_attention_")

# A subclass or instance that replaces one of these may depend on seeing one token at a time.
_GENERATION_METHODS = ("_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def check_model(model: Any) -> None:
    """Raise `Unsupported` unless this model's tokens interact only through causal attention that we can replace."""
    config = model.config
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise Unsupported("the model is an encoder-decoder")
    if unknown := set(getattr(config, "layer_types", None) or ()) - LAYER_TYPES:
        raise Unsupported(f"the model has {' and '.join(sorted(unknown))} layers")
    if config.model_type not in MODEL_TYPES:
        raise Unsupported(f"the model type {config.model_type!r} has not been verified")
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        raise Unsupported("the model's attention is not causal")
    if not (config._attn_implementation or "eager").startswith(ATTENTION_IMPLEMENTATIONS):
        raise Unsupported(f"the attention implementation {config._attn_implementation!r} is unknown")
    method = getattr(model, "quantization_method", None)
    if method is not None and (method := getattr(method, "value", method)) not in QUANTISATIONS:
        raise Unsupported(f"{method} quantisation may scale a token by the others in its pass")
    if any(type(parameter).__name__ == "DTensor" for parameter in model.parameters()):
        raise Unsupported("the model is sharded over processes, which would not agree on a tree")
    for rotary in _rotary_parameters(config):
        if rotary["rope_type"] not in FIXED_ROTARY_TYPES | LENGTH_DEPENDENT_ROTARY_TYPES:
            raise Unsupported(f"the rotary type {rotary['rope_type']!r} is unknown")
    for name in ("forward", *_GENERATION_METHODS):
        owner = next(cls for cls in type(model).__mro__ if name in vars(cls))
        if not owner.__module__.startswith("transformers."):
            raise Unsupported(f"{owner.__name__} has its own {name} method")
    for name in _GENERATION_METHODS:
        if name in vars(model) and not _is_harmless(vars(model)[name], model, name):
            raise Unsupported(f"the model's {name} method has been replaced")
    for module in model.modules():
        _check_module(module)
    if model.training and _is_random_in_training(model):
        raise Unsupported("the model is in training mode, with dropout or gradient checkpointing; call model.eval()")


def _is_harmless(method: Any, model: Any, name: str) -> bool:
    """Whether an instance attribute is the class's own method, or PEFT's pass-through for weight adapters."""
    adapter = getattr(getattr(method, "__self__", None), "active_peft_config", None)
    if adapter is None:
        return getattr(method, "__func__", None) is getattr(type(model), name)
    if adapter.is_prompt_learning:
        raise Unsupported("PEFT prompt learning acts outside the forward pass")
    return True


def _check_module(module: Any) -> None:
    cls = type(module)
    if "Attention" in cls.__name__ and not cls.__module__.startswith("transformers."):
        raise Unsupported(f"the attention layer {cls.__name__} is unknown")
    if cls.__name__ == "Linear8bitLt" and module.state.threshold:
        raise Unsupported("LLM.int8 picks its outlier columns from all the tokens of a pass")
    if cls.__name__.startswith("Gguf"):
        raise Unsupported("transformers' own packed GGUF layers have not been verified; use load_gguf")
    if cls.__module__.startswith("torch.ao."):
        raise Unsupported("torch.ao quantisation scales a token by the others in its pass")
    if any(map(may_quantise_activations, module._parameters.values())):
        raise Unsupported("this kind of torchao quantisation may scale a token by the others in its pass")
    for hook in module._forward_pre_hooks.values():
        if getattr(getattr(hook, "func", hook), "__module__", "").startswith("peft."):
            raise Unsupported("PEFT applies this adapter by row or by position")


def _is_random_in_training(model: Any) -> bool:
    rates = [rate for name, rate in vars(model.config).items() if "drop" in name or "jitter" in name]
    rates += [module.p for module in model.modules() if isinstance(module, nn.Dropout)]
    return model.is_gradient_checkpointing or any(isinstance(rate, float) and rate > 0 for rate in rates)


def _rotary_parameters(config: Any) -> Iterator[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    for candidate in (parameters, *parameters.values()):  # either one set, or one for each layer type
        if isinstance(candidate, dict) and "rope_type" in candidate:
            yield candidate


def max_positions(model: Any) -> int | None:
    """The number of positions that a model's config states."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def check_positions(config: Any, first_pass: int, final: int) -> None:
    """Raise `Unsupported` if rotary frequencies could change during a call.

    Dynamic and longrope scaling take them from the largest position in a pass. `first_pass` is the shortest length
    that any pass reaches, and `final` the longest.
    """
    for rotary in _rotary_parameters(config):
        if rotary["rope_type"] == "dynamic" and final > config.max_position_embeddings:
            raise Unsupported(f"dynamic rotary scaling changes at every token past {config.max_position_embeddings}")
        if rotary["rope_type"] == "longrope" and first_pass <= rotary["original_max_position_embeddings"] < final:
            raise Unsupported(f"longrope may switch frequencies at {rotary['original_max_position_embeddings']} tokens")
    # Phi-3 drops its cache on reaching this length, whatever its rotary type.
    if config.model_type == "phi3" and first_pass <= getattr(config, "original_max_position_embeddings", 0) < final:
        raise Unsupported(f"the model recomputes its cache at {config.original_max_position_embeddings} tokens")


def rotary_regime(config: Any, length: int) -> tuple[bool, ...]:
    """Which rotary frequencies a text of this length gets. Keys can only be reused within one regime."""
    longropes = [rotary for rotary in _rotary_parameters(config) if rotary["rope_type"] == "longrope"]
    return tuple(length > rotary["original_max_position_embeddings"] for rotary in longropes)


def follows_length(module: nn.Module) -> bool:
    """Whether this is a rotary module that rewrites its own frequencies as passes of different lengths go by."""
    kinds = vars(module).get("rope_type")
    return not LENGTH_DEPENDENT_ROTARY_TYPES.isdisjoint(kinds.values() if isinstance(kinds, dict) else [kinds])


def layer_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, as stock generation's cache applies it."""
    layers = DynamicCache(config=config).layers[: config.num_hidden_layers]
    return [getattr(layer, "sliding_window", None) for layer in layers]


def narrow_cache_dtype(model: Any) -> torch.dtype | None:
    """The type of the keys and values, if it is not the model's. `load_gguf` asks for fp16 beside fp32 activations."""
    is_narrow = model.dtype == torch.float32 and getattr(model.config, "native_cache_dtype", None) == "float16"
    return torch.float16 if is_narrow else None
