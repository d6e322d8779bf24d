"""The parts of a model that can run as one native call.

A numerical check cannot see what happens only at large values or at late positions, so every module must also be of a
known class and run that class's own code.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .layers import text_config
from .sublayers import ACTIVATIONS, Norm, Sublayer, describe_layer, describe_norm

_FAMILIES = """
    Arcee Gemma Gemma2 Gemma3 Gemma4 Gemma4Unified GptOss Granite GraniteMoe GraniteMoeHybrid Lfm2 Lfm2Moe Lfm3 Llama
    Ministral Ministral3 Mistral Mixtral NemotronH Phi3 Qwen2 Qwen2Moe Qwen2VL Qwen2_5_VL Qwen3 Qwen3Moe Qwen3VL
    Qwen3VLMoe Qwen3_5 Qwen3_5Moe SeedOss SmolLM3
    """.split()  # noqa: SIM905
_PARTS = """
    Attention Block DecoderLayer Experts ForCausalLM GatedDeltaNet Mamba2Mixer MambaLayer MLP Model MoE RMSNorm
    RMSNormGated RotaryEmbedding Router ScaledWordEmbedding ShortConv SparseMoeBlock TopKRouter TopkRouter
    """.split()  # noqa: SIM905
# Multimodal models that, given only text, do no more than run their text model and its output layer.
_WRAPPERS = """
    Gemma3 Gemma4 Gemma4Unified Idefics3 Lfm2Vl Llava Mistral3 Qwen2VL Qwen2_5_VL Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe
    SmolVLM
    """.split()  # noqa: SIM905
_KNOWN_CLASSES = frozenset(
    {f"{family}{text}{part}" for family in _FAMILIES for text in ("", "Text") for part in _PARTS}
    | {f"{family}{part}" for family in _WRAPPERS for part in ("ForConditionalGeneration", "Model")}
    | {"Conv1d", "Dropout", "Embedding", "Identity", "Linear", "Linear4bit", "ModuleList", *ACTIVATIONS}
    | {"QuantizedEmbedding", "QuantizedExperts", "QuantizedLinear"}
)
_LIBRARIES = ("transformers.", "torch.", "kernels.", "bitsandbytes.", "hf_specprefill.")


@dataclass(frozen=True)
class Decoder:
    text_model: Any
    embedding: nn.Module
    embedding_scale: float
    replaced_tokens: dict[int, int]
    """The placeholders for images and audio that a wrapper embeds as other tokens."""
    rotary: nn.Module | None
    rotary_arguments: list[tuple[str, ...] | None]
    """For each layer, what `rotary` is given after the positions, or None if the layer does not rotate."""
    rotary_repeats: int
    """How often the angles that `rotary` gives have to be repeated, to have one for each rotated value."""
    query_scaling: tuple[float, int] | None
    """(beta, length), if queries are scaled by 1 + beta log(1 + position // length)."""
    layers: list[list[Sublayer]]
    final_norm: Norm
    output: nn.Linear
    logit_divisor: float
    logit_softcap: float | None


def describe_decoder(model: PreTrainedModel) -> Decoder | None:
    """The model's parts, or None if it computes anything else than they say."""
    base, config, output = model.get_decoder(), text_config(model.config), model.get_output_embeddings()
    if not all(map(_is_known, [model, model.base_model, *base.modules(), *output.modules()])):
        return None
    try:
        layers = [describe_layer(layer) for layer in base.layers]
        final_norm = describe_norm(next(filter(None, map(base._modules.get, ("norm", "embedding_norm", "norm_f")))))
    except (AttributeError, KeyError, StopIteration):  # a part has been removed, or is one that the stack lacks
        return None
    if final_norm is None or len(layers) != config.num_hidden_layers:
        return None
    family, rotary = config.model_type, getattr(base, "rotary_emb", None)
    is_granite, is_by_type = family.startswith("granite"), isinstance(getattr(rotary, "rope_type", None), dict)
    has_softcap = family.startswith(("gemma2", "gemma3", "gemma4")) and model.config.model_type != "gemma3"
    scaling_names = "llama_4_scaling_beta", "original_max_position_embeddings"
    return Decoder(
        text_model=base,
        embedding=base.get_input_embeddings(),
        embedding_scale=base.embedding_multiplier if is_granite else 1.0,
        replaced_tokens=_replaced_tokens(model.config),
        rotary=rotary,
        rotary_arguments=[
            ((config.layer_types[index],) if is_by_type else ()) if _rotates(layer) else None
            for index, layer in enumerate(base.layers)
        ],
        rotary_repeats=2 if family == "gpt_oss" else 1,
        query_scaling=tuple(map(config.rope_parameters.get, scaling_names)) if family == "ministral3" else None,
        layers=layers,
        final_norm=final_norm,
        output=output,
        logit_divisor=vars(model).get("logits_scaling", config.logits_scaling) if is_granite else 1.0,
        logit_softcap=config.final_logit_softcapping if has_softcap else None,
    )


def _rotates(layer: nn.Module) -> bool:
    return bool(getattr(layer._modules.get("self_attn"), "use_rope", True))


def _replaced_tokens(config: Any) -> dict[int, int]:
    if config.model_type in ("gemma4", "gemma4_unified"):
        placeholders = config.image_token_id, config.video_token_id, config.audio_token_id
        return dict.fromkeys(placeholders, config.text_config.pad_token_id)
    if config.model_type == "gemma3" and config.image_token_id >= config.text_config.vocab_size:
        return {config.image_token_id: 0}
    return {}


def _is_known(module: nn.Module) -> bool:
    """Whether a module runs the unpatched `forward` of a known class, or of a subclass that does not override it."""
    cls = next(cls for cls in type(module).__mro__ if "forward" in vars(cls) or cls is nn.ModuleList)
    function: Any = cls.forward  # type: ignore[attr-defined]
    while function is not None:
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES):
            return False
        function = getattr(function, "__wrapped__", None)
    return cls.__name__ in _KNOWN_CLASSES and "_hf_hook" not in vars(module)
