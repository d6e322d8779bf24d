"""Which models can run packed trees exactly. What is not listed here is probed, or means stock generation."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..compat.quantisers import is_distributed, may_quantise_activations, scheme_mixes_tokens
from ..compat.training import without_wrappers
from ..compat.versions import CAN_PATCH_RECURRENCES
from ..errors import Unsupported
from .layers import LAYER_TYPES, RECURRENT_TYPES, Layer, are_plain, describe_layers, layer_types, text_config

# Each of these is compared with stock generation in tests/test_families.py.
MODEL_TYPES = frozenset(
    """
    apertus arcee cohere cohere2 ernie4_5 exaone4 gemma gemma2 gemma3_text glm glm4 gpt2 gpt_neox gpt_oss granite
    granitemoe granitemoehybrid helium llama ministral mistral mixtral nemotron olmo olmo2 olmo3 olmoe phi phi3 qwen2
    qwen2_moe qwen3 qwen3_moe seed_oss smollm3 stablelm starcoder2
    """.split()  # noqa: SIM905
)
# So are these, which on an older transformers are probed like any type that is not listed.
RECENT_MODEL_TYPES = frozenset(
    """
    deepseek_v3 gemma3 gemma4 gemma4_text gemma4_unified gemma4_unified_text lfm2 lfm2_moe lfm3 llama4 llama4_text
    ministral3 mistral3 nemotron_h qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next qwen3_vl qwen3_vl_moe
    qwen3_vl_moe_text qwen3_vl_text
    """.split()  # noqa: SIM905
)
FIXED_ROTARY_TYPES = frozenset({"default", "linear", "llama3", "proportional", "yarn"})
LENGTH_DEPENDENT_ROTARY_TYPES = frozenset({"dynamic", "longrope"})
# These leave the activations alone, scale each token by itself or by a constant, or are checked layer by layer.
QUANTISATIONS = frozenset(
    {
        "awq",
        "bitsandbytes",
        "compressed-tensors",
        "fbgemm_fp8",
        "fp8",
        "gguf",
        "gptq",
        "hqq",
        "mxfp4",
        "mxfp8",
        "torchao",
    }
)
ATTENTION_IMPLEMENTATIONS = ("eager", "sdpa", "flex_attention", "flash_attention_")
# Without the flash_attn package, transformers loads the same attention from the Hub, under names that start like these.
_HUB_ATTENTION = ("kernels-community/flash-attn", "kernels-community/vllm-flash-attn", "kernels-community/metal-flash")

# A subclass or instance that replaces one of these may depend on seeing one token at a time.
_GENERATION_METHODS = ("_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def is_listed(model: PreTrainedModel) -> bool:
    """Whether the model and its text model are of types that our tests compare with stock generation."""
    listed = MODEL_TYPES | RECENT_MODEL_TYPES if CAN_PATCH_RECURRENCES else MODEL_TYPES
    return {model.config.model_type, text_config(model.config).model_type} <= listed


def check_model(model: PreTrainedModel) -> None:
    """Raise `Unsupported` unless this is a listed model in which tokens meet only through plain causal attention."""
    check_parts(model)
    if not is_listed(model):
        raise Unsupported(f"the model type {model.config.model_type!r} has not been verified")
    if not are_plain(describe_layers(model)):
        raise Unsupported("the model has recurrent layers, or shared, latent or chunked attention")


def check_parts(model: PreTrainedModel, *, in_step: bool = False) -> None:
    """Raise `Unsupported` if a part of the model is known to stand in the way. An unlisted one must also be probed.

    `in_step` says that the caller keeps the processes of a sharded model running the same passes.
    """
    if model.config.is_encoder_decoder or getattr(model.config, "add_cross_attention", False):
        raise Unsupported("the model is an encoder-decoder")
    if not model.can_generate():
        raise Unsupported("the model cannot generate")
    config = text_config(model.config)
    if unknown := layer_types(config) - LAYER_TYPES:
        raise Unsupported(f"the model has {' and '.join(sorted(unknown))} layers")
    if layer_types(config) & RECURRENT_TYPES and not CAN_PATCH_RECURRENCES:
        raise Unsupported("convolution and recurrent layers need transformers 5.27 or later")
    if "position_ids" not in inspect.signature(type(model).forward).parameters and not is_listed(model):
        raise Unsupported(f"the model type {model.config.model_type!r} cannot be told the positions of a tree's tokens")
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if is_bidirectional or not getattr(config, "is_causal", True):
        raise Unsupported("the model's attention is not causal")
    if not (config._attn_implementation or "eager").startswith((*ATTENTION_IMPLEMENTATIONS, *_HUB_ATTENTION)):
        raise Unsupported(f"the attention implementation {config._attn_implementation!r} is unknown")
    method = getattr(model, "quantization_method", None)
    if method is not None and (method := getattr(method, "value", method)) not in QUANTISATIONS:
        raise Unsupported(f"{method} quantisation may scale a token by the others in its pass")
    if is_sharded(model):
        _check_sharding(model, in_step)
    for rotary in rotary_parameters(config):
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
        if module is not model and "forward" in vars(module) and without_wrappers(module)[1]:
            raise Unsupported("only a part of the model runs under autocast")
    for cls in map(type, model.get_decoder().modules()):
        if "Attention" in cls.__name__ and not cls.__module__.startswith("transformers."):
            raise Unsupported(f"the attention layer {cls.__name__} is unknown")
    if model.training and _is_random_in_training(model):
        raise Unsupported("the model is in training mode, with dropout or gradient checkpointing; call model.eval()")


def is_sharded(model: PreTrainedModel) -> bool:
    """Whether several processes each hold a part of the model."""
    n_stages = getattr(getattr(model.config, "distributed_config", None), "pp_size", None) or 1
    return n_stages > 1 or any(map(is_distributed, model.parameters()))


def _check_sharding(model: PreTrainedModel, in_step: bool) -> None:
    if not in_step:
        raise Unsupported("the model is sharded over processes, which would not agree on their passes")
    tp_size = getattr(getattr(model.config, "distributed_config", None), "tp_size", None)
    if not torch.distributed.is_initialized() or tp_size != torch.distributed.get_world_size():
        raise Unsupported("the model is sharded in another way than by tensor parallelism over all processes")
    if not is_listed(model) or not are_plain(describe_layers(model)):
        raise Unsupported("tensor parallelism is verified only for listed model types with plain attention")


def _is_harmless(method: Any, model: PreTrainedModel, name: str) -> bool:
    """Whether an instance attribute is the class's own method, or PEFT's pass-through for weight adapters."""
    adapter = getattr(getattr(method, "__self__", None), "active_peft_config", None)
    if adapter is None:
        return getattr(method, "__func__", None) is getattr(type(model), name)
    if adapter.is_prompt_learning:
        raise Unsupported("PEFT prompt learning acts outside the forward pass")
    return True


def _check_module(module: Any) -> None:
    cls = type(module)
    if tuple(vars(module).get("time_step_limit") or (0, torch.inf)) != (0, torch.inf):
        raise Unsupported("the model limits Mamba2's time step in a prefill and not in decoding")
    if cls.__name__ == "Linear8bitLt" and module.state.threshold:
        raise Unsupported("LLM.int8 picks its outlier columns from all the tokens of a pass")
    if cls.__name__.startswith("Gguf"):
        raise Unsupported("transformers' own packed GGUF layers have not been verified; use load_gguf")
    if cls.__module__.startswith("torch.ao."):
        raise Unsupported("torch.ao quantisation scales a token by the others in its pass")
    if any(map(may_quantise_activations, module._parameters.values())):
        raise Unsupported("this kind of torchao quantisation may scale a token by the others in its pass")
    if scheme_mixes_tokens(module):
        raise Unsupported("this compressed-tensors scheme quantises keys, or scales a token by the others in its pass")
    for hook in module._forward_pre_hooks.values():
        if getattr(getattr(hook, "func", hook), "__module__", "").startswith("peft."):
            raise Unsupported("PEFT applies this adapter by row or by position")


def _is_random_in_training(model: PreTrainedModel) -> bool:
    rates = [rate for name, rate in vars(text_config(model.config)).items() if "drop" in name or "jitter" in name]
    rates += [module.p for module in model.modules() if isinstance(module, nn.Dropout)]
    is_checkpointing = any(vars(module).get("gradient_checkpointing") for module in model.modules())
    return is_checkpointing or any(isinstance(rate, float) and rate > 0 for rate in rates)


def rotary_parameters(config: Any) -> Iterator[dict[str, Any]]:
    parameters = getattr(text_config(config), "rope_parameters", None) or {}
    for candidate in (parameters, *parameters.values()):  # either one set, or one for each layer type
        if isinstance(candidate, dict) and "rope_type" in candidate:
            yield candidate


def max_positions(model: PreTrainedModel) -> int | None:
    """The number of positions that a model's config states."""
    return getattr(text_config(model.config), "max_position_embeddings", None)


def check_positions(config: Any, first_pass: int, final: int) -> None:
    """Raise `Unsupported` if rotary frequencies could change during a call.

    Dynamic and longrope scaling take them from the largest position in a pass. `first_pass` is the shortest length
    that any pass reaches, and `final` the longest.
    """
    config = text_config(config)
    for rotary in rotary_parameters(config):
        if rotary["rope_type"] == "dynamic" and final > config.max_position_embeddings:
            raise Unsupported(f"dynamic rotary scaling changes at every token past {config.max_position_embeddings}")
        if rotary["rope_type"] == "longrope" and first_pass <= rotary["original_max_position_embeddings"] < final:
            raise Unsupported(f"longrope may switch frequencies at {rotary['original_max_position_embeddings']} tokens")
    # Phi-3 and its relatives drop their cache on reaching this length, whatever their rotary type.
    is_like_phi3 = config.model_type == "phi3" or config.model_type not in MODEL_TYPES | RECENT_MODEL_TYPES
    if is_like_phi3 and first_pass <= (getattr(config, "original_max_position_embeddings", None) or 0) < final:
        raise Unsupported(f"the model recomputes its cache at {config.original_max_position_embeddings} tokens")


def rotary_regime(config: Any, length: int) -> tuple[bool, ...]:
    """Which rotary frequencies a text of this length gets. Keys can only be reused within one regime."""
    longropes = [rotary for rotary in rotary_parameters(config) if rotary["rope_type"] == "longrope"]
    return tuple(length > rotary["original_max_position_embeddings"] for rotary in longropes)


def follows_length(module: nn.Module) -> bool:
    """Whether this is a rotary module that rewrites its own frequencies as passes of different lengths go by."""
    kinds = vars(module).get("rope_type")
    return not LENGTH_DEPENDENT_ROTARY_TYPES.isdisjoint(kinds.values() if isinstance(kinds, dict) else [kinds])


def rotary_sources(module: Any) -> list[Tensor]:
    """The buffers of a module that `follows_length`, without those that longrope rewrites in every pass."""
    is_rewritten = "longrope" in str(module.rope_type)
    return [buffer for name, buffer in module._buffers.items() if "original" in name or not is_rewritten]


def has_plain_experts(module: nn.Module) -> bool:
    """Whether this is a stack of experts with transformers' own interface, as [experts, rows, columns] without bias."""
    flags, cls = vars(module), type(module)
    others = ("is_transposed", "has_bias", "has_post_expert_norm", "_is_expert_parallel")
    is_own = all(one.__module__.startswith("transformers.") for one in (cls, cls.forward))
    return is_own and "has_gate" in flags and not any(map(flags.get, others))


def check_mask(model: PreTrainedModel, layers: list[Layer], mask: Tensor, chunk_size: int | None) -> None:
    """Raise `Unsupported` if padding, which we leave out, would reach the real tokens of stock generation."""
    has_holes = (mask[:, :-1] & ~mask[:, 1:]).any()
    if has_holes and any(layer.window or layer.convolves for layer in layers):
        raise Unsupported("the attention mask has holes, which a sliding window or a recurrent layer would count")
    if any(layer.convolves for layer in layers) and not mask.all():
        if chunk_size == 1:
            raise Unsupported("with prefill_chunk_size=1, stock lets padding into the recurrent layers")
        inputs = (child for name, child in model.get_decoder().named_modules() if name.endswith(".in_proj"))
        if any(getattr(linear, "bias", None) is not None for linear in inputs):
            raise Unsupported("the biases of the model's convolution layers carry padding into the text")


def counts_padding(config: Any, n_columns: int) -> bool:
    """Whether a token's queries depend on the padding before it in a batch of this width, as they do in Llama 4."""
    config = text_config(config)
    return getattr(config, "attn_temperature_tuning", False) and n_columns >= config.floor_scale


def narrow_cache_dtype(model: PreTrainedModel) -> torch.dtype | None:
    """The type of the keys and values, if it is not the model's. `load_gguf` asks for fp16 beside fp32 activations."""
    is_narrow = model.dtype == torch.float32 and getattr(model.config, "native_cache_dtype", None) == "float16"
    return torch.float16 if is_narrow else None
