"""The config of a model that llama.cpp's converter has written, from the file's metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING

from ..compat.gguf_files import read_value
from .gguf_names import ARCHITECTURES

_END_TEXTS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>")


def foreign_config(reader: Any, tensors: Mapping[str, Any]) -> Any:
    architecture = read_value(reader, "general.architecture")
    if architecture not in ARCHITECTURES.values():
        raise ValueError(f"its architecture is {architecture!r}, and only {', '.join(ARCHITECTURES)} stay packed")
    if read_value(reader, "split.count", 1) > 1:
        raise ValueError("it is one part of a split model: join the parts with llama-gguf-split --merge")

    def setting(key: str, default: Any = None) -> Any:
        return read_value(reader, f"{architecture}.{key}", default)

    names = GGUF_CONFIG_MAPPING[architecture]
    values = {name: setting(key) for key, name in names.items() if name and setting(key) is not None}
    needed = {"num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "rms_norm_eps"}
    if missing := sorted(needed - set(values)) + sorted({"token_embd.weight"} - set(tensors)):
        raise ValueError(f"it lacks {missing[0]}")
    if values["num_hidden_layers"] > len(tensors):
        raise ValueError("it has fewer tensors than layers")
    if not (heads := values["num_attention_heads"]):
        raise ValueError("it has no attention heads")
    values["head_dim"] = setting("attention.key_length", values["hidden_size"] // heads)
    if values["head_dim"] > max(int(tensor.shape.max()) for tensor in tensors.values()):
        raise ValueError("its attention heads are wider than its tensors")
    if setting("rope.dimension_count", values["head_dim"]) != values["head_dim"]:
        raise ValueError("it rotates only a part of each head, which is not supported")
    values.setdefault("num_key_value_heads", heads)
    values["vocab_size"] = int(tensors["token_embd.weight"].shape[1])
    values["tie_word_embeddings"] = "output.weight" not in tensors
    if architecture != "qwen2":  # which always has these biases
        values["attention_bias"] = "blk.0.attn_q.bias" in tensors

    rotary = {"rope_type": "default", "rope_theta": values.pop("rope_theta", 1e4)}
    scaling, factor = (
        setting("rope.scaling.type", "linear"),
        setting("rope.scaling.factor", setting("rope.scale_linear", 1.0)),
    )
    if scaling not in ("none", "linear", "yarn"):
        raise ValueError(f"its rotary scaling, {scaling}, is not supported")
    if scaling != "none" and factor not in (0, 1):
        rotary |= {"rope_type": scaling, "factor": factor}
        if scaling == "yarn":
            original = setting("rope.scaling.original_context_length", values.get("max_position_embeddings"))
            rotary["original_max_position_embeddings"] = original
    for token in ("bos", "eos"):
        values[f"{token}_token_id"] = read_value(reader, f"tokenizer.ggml.{token}_token_id")
    return AutoConfig.for_model(architecture, rope_parameters=rotary, **values)


def end_tokens(reader: Any, tokenizer: Any) -> list[int]:
    """The tokens that end the text, a turn or a message. Most files name only one, so they are also found by text."""
    tokens = [read_value(reader, f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    tokens += map(tokenizer.backend_tokenizer.token_to_id, _END_TEXTS)
    return list(dict.fromkeys(token for token in tokens if token is not None))
