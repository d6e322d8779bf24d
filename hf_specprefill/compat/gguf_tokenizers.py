"""The tokenizer of a GGUF file: the one that `save_gguf` has stored, or one that is made of llama.cpp's vocabulary."""

from __future__ import annotations

import importlib
import json
import warnings
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer, pre_tokenizers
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
_LIKE_GPT_2 = ("gpt-2", "phi-2", "mpt", "olmo", "jais")
_DIGITS_THEN_GPT_2 = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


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
        known = importlib.import_module(f"{converters.__name__}.gguf_tokenizer_mapping").GGUF_PRE_TOKENIZER_SPLITS
    else:
        backend, vocabulary, settings = _with_older_converter(path, reader)
        known = () if read_value(reader, "general.architecture") == "llama" else ("qwen2", "deepseek-r1-qwen")
    backend = _with_added_tokens(backend, vocabulary["tokens"], [*vocabulary.get("token_type", ())])
    adds = {name: settings.pop(name) for name in ("add_bos_token", "add_eos_token") if name in settings}
    splitting = read_value(reader, "tokenizer.ggml.pre", "gpt-2") if vocabulary["tokenizer_type"] == "gpt2" else "gpt-2"
    if splitting in _LIKE_LLAMA_3:
        backend.model.ignore_merges = True
        adds.setdefault("add_bos_token", True)
    if splitting in _DIGITS_THEN_GPT_2:
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif splitting not in (*known, *_LIKE_GPT_2):
        warnings.warn(
            f"hf_specprefill: {path.name} asks for {splitting!r} splitting of text, which this release of transformers "
            "does not know, so some texts get other tokens. Upgrade transformers, or use the model's own tokenizer.",
            stacklevel=2,
        )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **settings)
    for name, value in adds.items():
        setattr(tokenizer, name, value)
    tokenizer.name_or_path = str(path)
    return tokenizer


def _with_older_converter(path: Path, reader: Any) -> tuple[Tokenizer, dict[str, Any], dict[str, Any]]:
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
    for name in ("add_bos_token", "add_eos_token"):
        if (value := read_value(reader, f"tokenizer.ggml.{name}")) is not None:
            settings[name] = value
    return backend, vocabulary, settings


def _with_added_tokens(backend: Tokenizer, tokens: list[str], kinds: list[int]) -> Tokenizer:
    """Make the file's special and user-defined tokens the only added ones, spelt as the file spells them.

    The converter respells some, and invents others for which the model has no embedding. Those that end the vocabulary
    are taken out of it, as they are in the original tokenizer, so that a drafter recognises the two as the same.
    """
    described = json.loads(backend.to_str())
    added = {index: tokens[index] for index, kind in enumerate(kinds) if kind in _ADDED and tokens[index]}
    n_used = next((index + 1 for index in reversed(range(len(kinds))) if kinds[index] != TokenType.UNUSED), len(tokens))
    n_base = next(index for index in range(n_used, -1, -1) if index - 1 not in added)
    if len(set(tokens)) < len(tokens):  # the library numbers added tokens from the count of distinct ones
        n_base = len(tokens)
    model = described["model"]
    vocab = model["vocab"] = {added.get(index, text): index for text, index in model["vocab"].items() if index < n_base}
    model["merges"] = [[a, b] for a, b in model["merges"] if a in vocab and b in vocab and a + b in vocab]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    described["added_tokens"] = [
        {"id": index, "content": text, "special": bool(kinds[index] != TokenType.USER_DEFINED), **flags}
        for index, text in added.items()
    ]
    return Tokenizer.from_str(json.dumps(described))
