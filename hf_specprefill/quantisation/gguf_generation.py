"""The generation config that the metadata of a file of llama.cpp's stands for."""

from __future__ import annotations

import warnings
from typing import Any

from transformers import GenerationConfig

from ..compat.gguf_files import GgufFile
from ..compat.gguf_tokenizers import Vocabulary

_SAMPLING = "general.sampling."
_NAMES = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SWITCHES = ("mirostat", "xtc_probability")  # of samplers that transformers lacks


def generation_config(file: GgufFile, vocabulary: Vocabulary) -> Any:
    """A file that has settings for sampling is sampled, as it is by llama.cpp."""
    values = {name: value for key, name in _NAMES.items() if (value := file.get(_SAMPLING + key)) is not None}
    if "top_k" in values:
        values["top_k"] = max(values["top_k"], 0)
    values = {**values, "do_sample": True} if values and values.get("temperature", 1) > 0 else {}
    if (penalty := file.get(f"{_SAMPLING}penalty_repeat")) and file.get(f"{_SAMPLING}penalty_last_n") != 0:
        values["repetition_penalty"] = penalty
    if lacking := [key for key in _SWITCHES if file.get(_SAMPLING + key)]:
        warnings.warn(
            f"hf_specprefill: {file.path.name} is to be sampled with {lacking[0]}, which transformers lacks",
            stacklevel=2,
        )
    suppressed = file.get("tokenizer.ggml.suppress_tokens", ())
    return GenerationConfig(
        bos_token_id=vocabulary.special("bos"),
        eos_token_id=vocabulary.end_tokens() or None,
        pad_token_id=vocabulary.special("padding"),
        suppress_tokens=[token for token in suppressed if 0 <= token < len(vocabulary.texts)] or None,
        **values,
    )
