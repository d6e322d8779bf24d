"""The tokenizer of a GGUF file: the one that `save_gguf` has stored, or one that is made of llama.cpp's vocabulary."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from .gguf_files import open_gguf, read_value

TOKENIZER_KEY = "hf_specprefill.tokenizer"
"""The key under which a GGUF file that we wrote holds its tokenizer."""

_SETTINGS = (
    "chat_template",
    "clean_up_tokenization_spaces",
    "model_input_names",
    "model_max_length",
    "padding_side",
    "split_special_tokens",
    "truncation_side",
)
# For these pre-tokenizers, llama.cpp takes a word that is in the vocabulary whole, and starts a text with BOS unless
# the file says otherwise. No key of the file states either.
_LIKE_LLAMA_3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")


def tokenizer_as_json(tokenizer: Any) -> str:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"a {type(tokenizer).__name__} cannot be stored in a GGUF file")
    settings = {name: getattr(tokenizer, name) for name in _SETTINGS} | tokenizer.special_tokens_map
    settings["extra_special_tokens"] = [*map(str, tokenizer.extra_special_tokens)]
    return json.dumps({"tokenizer": tokenizer.backend_tokenizer.to_str(), "settings": settings})


def read_tokenizer(path: Path) -> Any:
    reader = open_gguf(path)
    if stored := json.loads(read_value(reader, TOKENIZER_KEY, "null")):
        return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(stored["tokenizer"]), **stored["settings"])
    # Transformers would prefer a tokenizer.json that lies beside the file, whichever model that belongs to.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.gguf").symlink_to(path.absolute())
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, gguf_file="model.gguf")
    if len(tokenizer) > tokenizer.vocab_size:
        tokenizer = _without_invented_tokens(tokenizer)
    if read_value(reader, "tokenizer.ggml.pre") in _LIKE_LLAMA_3:
        tokenizer.backend_tokenizer.model.ignore_merges = True
        tokenizer.add_bos_token = read_value(reader, "tokenizer.ggml.add_bos_token", True)
    tokenizer.name_or_path = str(path)
    return tokenizer


def _without_invented_tokens(tokenizer: Any) -> Any:
    """Transformers adds its tokenizer class's default special tokens, for which the model has no embedding."""
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    described["added_tokens"] = [token for token in described["added_tokens"] if token["id"] < tokenizer.vocab_size]
    backend = Tokenizer.from_str(json.dumps(described))
    special = {
        name: token for name, token in tokenizer.special_tokens_map.items() if backend.token_to_id(token) is not None
    }
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tokenizer.chat_template, **special)
