"""Loading models and tokenizers by name, without remote code, and with errors of one line."""

from __future__ import annotations

import logging
import os
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from transformers import AutoConfig, AutoTokenizer

from .gguf_files import GgufFile, errors_of, is_gguf, open_gguf
from .gguf_hub import find_gguf
from .gguf_tokenizers import read_tokenizer

logger = logging.getLogger(__name__)

_KEPT_TOKENIZERS: dict[int, Any] = {}  # by the `id` of a config, which cannot be hashed


def from_pretrained(kind: Any, name: str | os.PathLike[str], **options: Any) -> Any:
    try:
        return kind.from_pretrained(os.fspath(name), trust_remote_code=False, **options)
    except Exception as error:  # damaged files raise the errors of half a dozen libraries
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise (OSError if isinstance(error, OSError) else ValueError)(f"cannot load {name}: {reason}") from error


def load_tokenizer(name: str | os.PathLike[str], advice: str = "", **options: Any) -> Any:
    if is_gguf(name):
        with errors_of(path := find_gguf(name, **options)):
            file = open_gguf(path)
        return gguf_tokenizer(file)
    tokenizer = from_pretrained(AutoTokenizer, name, **options)
    # For a folder without tokenizer files, some families build a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ValueError(f"{name} holds no tokenizer{advice}")
    return tokenizer


def gguf_tokenizer(file: GgufFile) -> Any:
    with errors_of(file.path, "a tokenizer from "):
        return read_tokenizer(file)


def keep_tokenizer(config: Any, tokenizer: Any) -> None:
    """Have `tokenizer_of` give this tokenizer for as long as the config lives, whatever becomes of the model's file."""
    _KEPT_TOKENIZERS[id(config)] = tokenizer
    weakref.finalize(config, _KEPT_TOKENIZERS.pop, id(config))


def tokenizer_of(model_or_config: Any, advice: str = "") -> Any:
    """The tokenizer that is stored with a model, at the model's revision. A cached one needs no network.

    It cannot know of tokens that were added in memory, so a model whose embedding has been resized to hold more tokens
    gets a warning. If there is no tokenizer, this raises `OSError` or `ValueError`; `advice` ends the latter's message.
    """
    config = getattr(model_or_config, "config", model_or_config)
    if id(config) in _KEPT_TOKENIZERS:
        return _KEPT_TOKENIZERS[id(config)]
    if not (name := config.name_or_path):
        raise ValueError(f"this {config.model_type} model was not loaded by name, so it has no tokenizer{advice}")
    if is_gguf(name):
        return load_tokenizer(name, advice)
    revision = _revision_of(config)
    try:
        tokenizer = load_tokenizer(name, advice, revision=revision, local_files_only=True)
    except (OSError, ValueError):
        tokenizer = load_tokenizer(name, advice, revision=revision)
    # Many checkpoints pad their embedding beyond the tokenizer. That padding is in the stored config too.
    vocab_size = config.get_text_config().vocab_size
    if vocab_size > len(tokenizer) and _stored_vocab_size(name, revision) not in (None, vocab_size):
        logger.warning(
            "The embedding of %s has been resized to %d tokens, and its stored tokenizer has %d. "
            "If you have added tokens, pass your tokenizer as tokenizer=.",
            name,
            vocab_size,
            len(tokenizer),
        )
    return tokenizer


def checkpoint_folder(config: Any) -> Path | None:
    """The folder with the safetensors files that a model was loaded from, if it can be found without the network."""
    folder = Path(config.name_or_path)
    if config.name_or_path and not folder.is_dir():
        folder = _cached_repository(config) / "snapshots" / (_revision_of(config) or "")
    return folder if config.name_or_path and any(folder.glob("model*.safetensors")) else None


def _cached_repository(config: Any) -> Path:
    return Path(constants.HF_HUB_CACHE, "--".join(["models", *config.name_or_path.split("/")]))


def _revision_of(config: Any) -> str | None:
    """The commit that a model was loaded from. None stands for a folder, or the default branch.

    Later releases of transformers do not record it. It is then looked for among the commits whose weights are in the
    Hub's cache: those with the model's vocabulary size come first, then the default branch, then the newest download.
    """
    if os.path.isdir(config.name_or_path):
        return None
    if commit := getattr(config, "_commit_hash", None):
        return commit
    repository = _cached_repository(config)
    weights = ("*.safetensors", "pytorch_model*.bin")
    snapshots = {path.parent for pattern in weights for path in repository.glob(f"snapshots/*/{pattern}")}
    if len(snapshots) < 2:
        return snapshots.pop().name if snapshots else None
    default = [path.read_text() for path in repository.glob("refs/main")]

    def likelihood(snapshot: Path) -> tuple[bool, bool, float]:
        same_size = _stored_vocab_size(snapshot) == config.get_text_config().vocab_size
        return same_size, snapshot.name in default, snapshot.stat().st_mtime

    return max(snapshots, key=likelihood).name


def _stored_vocab_size(name: str | os.PathLike[str], revision: str | None = None) -> int | None:
    with suppress(OSError, ValueError):
        return from_pretrained(AutoConfig, name, revision=revision, local_files_only=True).get_text_config().vocab_size
    return None
