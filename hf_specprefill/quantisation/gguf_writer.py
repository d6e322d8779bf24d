"""Writing a loaded model as a GGUF file. Packed weights stay as they are."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from transformers import PreTrainedModel

from .. import hub, saving
from ..compat.gguf_tokenizers import TOKENIZER_KEY, tokenizer_as_json
from ..compat.loading import tokenizer_of
from ..compat.wrappers import unwrap
from ..kernels.block_layers import Packed, TiledLinear
from ..models.layers import layer_windows, text_config
from .gguf_names import (
    ARCHITECTURES,
    FORMAT,
    HEADER_KEY,
    OTHER_ARCHITECTURE,
    ROTARY_FACTORS,
    TILED,
    VERSION,
    file_names,
    file_order,
    head_dim,
)
from .guards import check_family


def save_gguf(model: Any, path: hub.StrPath, tokenizer: Any = None) -> None:
    """Save a model and its tokenizer in one file for `load_gguf`. By default that is the tokenizer stored with it."""
    check_family(inner := unwrap(model))
    if Path(path).suffix != ".gguf" or Path(path).is_dir():
        raise ValueError(f"{path} is not the name of a .gguf file")
    if any(type(module).__module__.startswith("peft.") for module in inner.modules()):
        raise ValueError("a GGUF file cannot hold adapters: save them with PEFT, and the model without them")
    tokenizer = tokenizer or getattr(model, "tokenizer", None) or tokenizer_of(inner, ": pass tokenizer=")
    with saving.replacing(path) as temporary:
        write_gguf(inner, temporary, tokenizer)


def llama_cpp_obstacle(model: PreTrainedModel) -> str | None:
    """Why llama.cpp could not run what `write_gguf` makes of this model, if so."""
    config = model.config
    if config.model_type not in ARCHITECTURES:
        return f"only these model types are converted: {', '.join(ARCHITECTURES)}"
    if any(layer_windows(config)) or config.hidden_act != "silu":
        return "sliding windows and activations other than SiLU are not converted"
    scalings = ("linear", "llama3") if ARCHITECTURES[config.model_type] == "llama" else ()
    if config.rope_parameters["rope_type"] not in ("default", *scalings):
        return f"{config.rope_parameters['rope_type']} rotary scaling is not converted"
    return None


def write_gguf(
    model: PreTrainedModel, path: Path, tokenizer: Any = None, *, matrices: torch.dtype | None = None
) -> None:
    """The file has no vocabulary for llama.cpp. Matrices that are not packed are converted to `matrices`, if given."""
    config = model.config
    architecture = OTHER_ARCHITECTURE if llama_cpp_obstacle(model) else ARCHITECTURES[config.model_type]
    # The tensors wait in a temporary file, so that memory holds one converted copy at a time.
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    header = {"format": FORMAT, "format_version": VERSION, "dtype": str(model.dtype).removeprefix("torch.")}
    # A checkpoint may ask for tied embeddings and hold two different matrices, which transformers then leaves untied.
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    header["config"] = config.to_dict() | {"tie_word_embeddings": is_tied}
    header["has_eager_attention"] = text_config(config)._attn_implementation == "eager"  # SDPA has no soft cap
    header["buffers"] = _buffers(model)
    header["generation_config"] = json.loads(model.generation_config.to_json_string())
    writer.add_string(HEADER_KEY, json.dumps(header))
    writer.add_string("tokenizer.ggml.model", "none")
    if tokenizer is not None:
        writer.add_string(TOKENIZER_KEY, tokenizer_as_json(tokenizer))
    if architecture != OTHER_ARCHITECTURE:
        _describe_for_llama_cpp(writer, model, architecture)

    for name, stored_name in file_names(model, architecture).items():
        owner, parameter = model.get_submodule(name.rpartition(".")[0]), model.get_parameter(name).detach()
        if isinstance(owner, Packed) and name.endswith(".weight"):
            rows = owner.file_rows(file_order(name, owner.matrix_shape[0], config, architecture))
            stored_name += TILED if isinstance(owner, TiledLinear) else ""
            writer.add_tensor(stored_name, rows, raw_dtype=gguf.GGMLQuantizationType[owner.format_name.upper()])
            continue
        if type(parameter) is not torch.Tensor or not parameter.is_floating_point() or parameter.is_meta:
            raise ValueError(f"{name} is offloaded or quantised by another library, and cannot be written")
        values = parameter.cpu()[file_order(name, len(parameter), config, architecture)]
        values = values.to(torch.float32 if values.ndim == 1 else matrices or values.dtype)
        if values.dtype == torch.bfloat16:
            writer.add_tensor(stored_name, values.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(stored_name, values.numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


def _buffers(model: PreTrainedModel) -> dict[str, Any]:
    """The persistent buffers, and rotary frequencies that do not follow a text's length: `model.to` may round those."""
    stored, buffers = model.state_dict(keep_vars=True), {}
    for name, buffer in model.named_buffers():
        kind = str(getattr(model.get_submodule(name.rpartition(".")[0]), "rope_type", ""))
        if name in stored or (name.endswith("inv_freq") and "dynamic" not in kind and "longrope" not in kind):
            buffers[name] = buffer.tolist()
    return buffers


def _describe_for_llama_cpp(writer: Any, model: PreTrainedModel, architecture: str) -> None:
    config, width = model.config, head_dim(model.config)
    base = float(config.rope_parameters["rope_theta"])
    for key, number in {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": width,
        "attention.value_length": width,
        "rope.dimension_count": width,
    }.items():
        writer.add_uint32(f"{architecture}.{key}", number)
    writer.add_float32(f"{architecture}.rope.freq_base", base)
    writer.add_float32(f"{architecture}.attention.layer_norm_rms_epsilon", config.rms_norm_eps)
    factors = base ** -(np.arange(0, width, 2) / width) / model.model.rotary_emb.inv_freq.float().cpu().numpy()
    if architecture == "llama" and not np.allclose(factors, 1, atol=0.01):
        writer.add_tensor(ROTARY_FACTORS, factors.astype(np.float32))
