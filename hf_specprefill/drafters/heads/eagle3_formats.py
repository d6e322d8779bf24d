"""Reading EAGLE-3 heads in the formats of the original code, SpecForge, NVIDIA and speculators."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoConfig
from transformers.activations import ACT2FN

from ...checks import check_count, check_flag, check_number
from ..converters import Config, ReadWeights, assign_tensors, family_of_architectures, register
from .eagle3 import Eagle3Drafter, Eagle3Head, Eagle3Settings

_ARCHITECTURES = ("LlamaForCausalLM", "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM")
_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_LAYER_KEYS = """attention_bias head_dim hidden_act hidden_size intermediate_size max_position_embeddings mlp_bias
    num_attention_heads num_key_value_heads rms_norm_eps rope_parameters rope_scaling rope_theta vocab_size"""
_IDS = "eagle_aux_hidden_state_layer_ids"
# Options of NVIDIA's format, with the one value of each that we can run.
_FIXED = {
    "parallel_draft_step": 1,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_mtp_layernorm": False,
}


def _is_eagle3(config: Config) -> bool:
    is_named = "eagle3" in str(config.get("architectures")).lower()
    return "speculators_model_type" in config or "draft_vocab_size" in config or is_named


@register(lambda config: _is_eagle3(config) and "format" not in config)
def _eagle3(config: Config, read_weights: ReadWeights) -> Eagle3Drafter:
    settings = _settings(config)
    tensors = {
        name.removeprefix("model.").replace("midlayer.", "layers.0.", 1): tensor
        for name, tensor in read_weights().items()
        if not name.endswith(("t2d", "inv_freq"))  # both follow from the rest
    }
    if not any(".q_norm." in name for name in tensors):  # SpecForge leaves the target's type on a Llama layer
        settings = _settings({**config, "model_type": "llama"})
    if not settings.has_last_norm:
        tensors.pop("norm.weight", None)
    with torch.device("meta"):
        head = Eagle3Head(settings, has_embedding="embed_tokens.weight" in tensors)
    if head.d2t is None:
        tensors.pop("d2t", None)
    assign_tensors(head, tensors)
    if (tokens := head.tokens) and not 0 <= min(tokens) <= max(tokens) < settings.layer.vocab_size:
        raise ValueError("the tensor d2t leads to tokens outside the vocabulary")
    return Eagle3Drafter(head)


def _settings(config: Config) -> Eagle3Settings:
    if is_speculators := "speculators_model_type" in config:
        if config["speculators_model_type"] != "eagle3":
            raise ValueError(f"of speculators' types only eagle3 is supported, not {config['speculators_model_type']}")
        layer = {"model_type": "qwen3", **config["transformer_layer_config"]}
    else:
        layer = {"model_type": "llama", **config}
        if unknown := [name for name in config.get("architectures") or () if name not in _ARCHITECTURES]:
            raise ValueError(f"only heads with a Llama or Qwen3 layer are supported, not {unknown[0]}")
        if config.get("architectures") and layer["model_type"] != "qwen3":
            layer["model_type"] = "llama"
    if layer["model_type"] not in ("llama", "qwen3"):
        raise ValueError(f"only heads with a Llama or Qwen3 layer are supported, not {layer['model_type']}")
    # SpecForge nests some options.
    options = {**(config.get("eagle_config") or {}), **(config.get("spec_config") or {}), **config}
    for name, supported in _FIXED.items():
        if options.get(name) not in (None, supported):
            raise ValueError(f"its {name} is {options[name]}, and only {supported} is supported")
    ids = [check_count(f"each of {_IDS}", one) for one in options.get(_IDS) or options.get("target_layer_ids") or ()]
    verifier = (config.get("speculators_config") or {}).get("verifier") or {}
    return Eagle3Settings(
        layer=(layer_config := _layer_config(layer)),
        windows=_windows(layer, is_speculators),
        target_hidden_size=options.get("target_hidden_size") or layer_config.hidden_size,
        draft_vocab_size=options.get("draft_vocab_size") or layer_config.vocab_size,
        n_features=len(ids) if ids else 3,
        feature_ids=ids or None,
        # Nested ids come in both conventions. As SGLang does, we tell by the first, which as an input is 2 or more.
        ids_name_outputs=not options.get(_IDS) or (not config.get(_IDS) and ids[0] < 2),
        has_last_norm=check_flag("use_last_layernorm", options.get("use_last_layernorm", True)),
        logit_scale=check_number("logit_scale", options.get("logit_scale") or 1.0),
        target_name=verifier.get("name_or_path") or "",
        target_family=family_of_architectures(verifier.get("architectures") or []),
        **{name: check_flag(name, options.get(name, False)) for name in _FLAGS},
    )


def _layer_config(layer: Config) -> Any:
    stated = {name: layer[name] for name in _LAYER_KEYS.split() if layer.get(name) is not None}
    rope = stated.get("rope_parameters") or {}
    if "sliding_attention" in rope or "full_attention" in rope:  # copied from a target with two kinds of layer
        rope = stated["rope_parameters"] = rope.get("sliding_attention") or rope["full_attention"]
    for name in ("rope_parameters", "rope_scaling"):  # for text, the three axes of Qwen2.5-VL are the default rotation
        if "mrope" in map(stated.get(name, {}).get, ("type", "rope_type")):
            stated[name] = {key: value for key, value in stated[name].items() if key == "rope_theta"}
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError("it turns only a part of each attention head, which is not supported")
    if stated.get("hidden_act", "silu") not in ACT2FN:
        raise ValueError(f"its hidden_act {stated['hidden_act']!r} is unknown")
    heads = check_count("num_attention_heads", stated["num_attention_heads"], 1, 1024)
    width = check_count("hidden_size", stated["hidden_size"], 1)
    head_dim = stated.get("head_dim", width // heads)
    stated["head_dim"] = check_count("head_dim", head_dim, 2, 1024)
    if heads % check_count("num_key_value_heads", stated.setdefault("num_key_value_heads", heads), 1) or head_dim % 2:
        raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    # Llama's config refuses a width that the heads do not divide, although its layers go by `head_dim`.
    config = AutoConfig.for_model(layer["model_type"], **stated | {"hidden_size": heads * head_dim})
    config.hidden_size = width
    return config


def _windows(layer: Config, is_speculators: bool) -> list[int | None]:
    count = check_count("num_hidden_layers", layer.get("num_hidden_layers", 1), 1, 16)
    kinds = (is_speculators and layer.get("layer_types")) or ["full_attention"] * count
    windows = [layer.get("sliding_window") if kind == "sliding_attention" else None for kind in kinds[:count]]
    return [window and check_count("sliding_window", window, 1) for window in windows]
