"""Writing a loaded model as an f16 GGUF file without a vocabulary, so that llama.cpp runs the same weights."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from ..checks import require
from ..models.families import layer_windows

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}


def obstacle(model: Any) -> str | None:
    """Why this model cannot be written, if so."""
    config = model.config
    if config.model_type not in _ARCHITECTURES:
        return f"only these model types are converted: {', '.join(_ARCHITECTURES)}"
    if any(layer_windows(config)) or config.hidden_act != "silu":
        return "sliding windows and activations other than SiLU are not converted"
    if config.rope_parameters["rope_type"] not in ("default", *(("linear", "llama3") if _is_llama(config) else ())):
        return f"{config.rope_parameters['rope_type']} rotary scaling is not converted"
    if model.device.type != "cpu" or getattr(model, "is_quantized", False):
        return "the model must be on the CPU, and not quantised"
    return None


def _is_llama(config: Any) -> bool:
    return _ARCHITECTURES[config.model_type] == "llama"


def write_gguf(model: Any, path: Path) -> None:
    gguf, config = require("gguf", "llama-cpp"), model.config
    architecture, size = _ARCHITECTURES[config.model_type], model.model.layers[0].self_attn.head_dim
    base = float(config.rope_parameters["rope_theta"])
    # The tensors wait in a temporary file, so that memory holds one converted copy at a time.
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    for key, number in {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "rope.dimension_count": size,
    }.items():
        writer.add_uint32(f"{architecture}.{key}", number)
    writer.add_float32(f"{architecture}.rope.freq_base", base)
    writer.add_float32(f"{architecture}.attention.layer_norm_rms_epsilon", config.rms_norm_eps)
    writer.add_string("tokenizer.ggml.model", "none")

    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.TensorNameMap(kind, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = parameter.detach().to(torch.float16 if parameter.ndim > 1 else torch.float32)
        if _is_llama(config) and name.split(".")[-2] in ("q_proj", "k_proj"):
            # Its Llama pairs neighbouring dimensions, where transformers pairs those that are half a head apart.
            tensor = tensor[torch.arange(len(tensor)).view(-1, 2, size // 2).mT.flatten()]
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), tensor.numpy())
    if config.rope_parameters["rope_type"] != "default":
        unscaled = base ** -(torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (unscaled / model.model.rotary_emb.inv_freq).float().numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
