"""The tokenizer of a GGUF file: the one that `save_gguf` has stored, or one that is made of llama.cpp's vocabulary."""

from __future__ import annotations

import importlib
import json
import warnings
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.integrations import gguf as converters

from .gguf_files import open_gguf, read_value

TOKENIZER_KEY = "hf_specprefill.tokenizer"
"""The key under which a GGUF file that we wrote holds its tokenizer."""

HAS_CURRENT_CONVERTER = hasattr(converters, "convert_gguf_tokenizer")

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
    # `from_pretrained` would prefer a tokenizer.json that lies beside the file, whichever model that belongs to.
    if HAS_CURRENT_CONVERTER:
        architecture, vocabulary, settings = converters.get_gguf_tokenizer(str(path))
        backend, _ = converters.convert_gguf_tokenizer(architecture, vocabulary)
    else:
        backend, settings = _with_older_converter(path, reader)
    adds = {name: settings.pop(name) for name in ("add_bos_token", "add_eos_token") if name in settings}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **settings)
    if len(tokenizer) > tokenizer.vocab_size:
        tokenizer = _without_invented_tokens(tokenizer)
    if read_value(reader, "tokenizer.ggml.pre") in _LIKE_LLAMA_3:
        tokenizer.backend_tokenizer.model.ignore_merges = True
        adds.setdefault("add_bos_token", True)
    for name, value in adds.items():
        setattr(tokenizer, name, value)
    tokenizer.name_or_path = str(path)
    return tokenizer


def _with_older_converter(path: Path, reader: Any) -> tuple[Tokenizer, dict[str, Any]]:
    """The converter of transformers 5.17 takes BOS for EOS and fails without one, so only its backend is used."""
    parsed = importlib.import_module("transformers.modeling_gguf_pytorch_utils").load_gguf_checkpoint(str(path))
    vocabulary, model_type = parsed["tokenizer"], parsed["config"]["model_type"]
    convert = importlib.import_module("transformers.integrations.ggml").convert_gguf_tokenizer
    backend, _ = convert(model_type, {"bos_token_id": vocabulary.get("eos_token_id"), **vocabulary})
    settings = {"chat_template": read_value(reader, "tokenizer.chat_template")}
    for name, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        if (token_id := read_value(reader, f"tokenizer.ggml.{key}_token_id")) is not None:
            settings[f"{name}_token"] = vocabulary["tokens"][token_id]
    if vocabulary["tokenizer_type"] == "llama":  # SentencePiece
        settings["add_bos_token"] = True
    elif model_type == "llama" and (splitting := read_value(reader, "tokenizer.ggml.pre", "gpt-2")) != "gpt-2":
        warnings.warn(
            f"hf_specprefill: this release of transformers splits text as GPT-2 does, and {path.name} asks for "
            f"{splitting!r}, so some texts get other tokens. Upgrade transformers, or use the model's own tokenizer.",
            stacklevel=2,
        )
    for name in ("add_bos_token", "add_eos_token"):
        if (value := read_value(reader, f"tokenizer.ggml.{name}")) is not None:
            settings[name] = value
    return backend, settings


def _without_invented_tokens(tokenizer: Any) -> Any:
    """Transformers adds its tokenizer class's default special tokens, for which the model has no embedding."""
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    described["added_tokens"] = [token for token in described["added_tokens"] if token["id"] < tokenizer.vocab_size]
    backend = Tokenizer.from_str(json.dumps(described))
    special = {
        name: token for name, token in tokenizer.special_tokens_map.items() if backend.token_to_id(token) is not None
    }
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tokenizer.chat_template, **special)
