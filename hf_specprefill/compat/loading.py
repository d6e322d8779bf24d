"""Loading models and tokenizers by name, without remote code, and with errors of one line."""

from __future__ import annotations

import os
from typing import Any

from transformers import AutoTokenizer


def from_pretrained(kind: Any, name: str | os.PathLike[str], **options: Any) -> Any:
    try:
        return kind.from_pretrained(os.fspath(name), trust_remote_code=False, **options)
    except Exception as error:  # damaged files raise the errors of half a dozen libraries
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise (OSError if isinstance(error, OSError) else ValueError)(f"cannot load {name}: {reason}") from error


def load_tokenizer(name: str | os.PathLike[str], advice: str = "", **options: Any) -> Any:
    tokenizer = from_pretrained(AutoTokenizer, name, **options)
    # For a folder without tokenizer files, some families build a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ValueError(f"{name} holds no tokenizer{advice}")
    return tokenizer
