"""What drafters may know of the model they draft for."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from ..compat.loading import tokenizer_of
from ..compat.quantisers import is_distributed, is_foreign
from ..kernels.matrix import BlockLayer

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Target:
    """A model's config and tokenizer. It holds no weights, so a drafter never keeps a model alive."""

    sketch: list[float] | None = None
    """A few numbers of the input embedding. Fine-tuning hardly moves them, and another model's are unrelated."""

    def __init__(self, config: Any, tokenizer: Any = None) -> None:
        self.config = config
        if tokenizer is not None:
            self.tokenizer = tokenizer

    @classmethod
    def of(cls, model: PreTrainedModel, tokenizer: Any = None) -> Target:
        target = cls(model.config, tokenizer)
        with suppress(NotImplementedError):  # a model without a table, or with an offloaded one
            table = getattr(embedding := model.get_input_embeddings(), "weight", None)
            if isinstance(embedding, BlockLayer):
                table = embedding.rows(torch.arange(min(256, embedding.matrix().rows)))
            if table is None or is_foreign(table) or is_distributed(table):
                return target
            if table.ndim == 2 and table.is_floating_point() and not table.is_meta:
                target.sketch = [float(f"{value:.3g}") for value in table[32:256:28, :16].flatten().tolist()]
        return target

    @property
    def name(self) -> str:
        return self.config.name_or_path or self.config.model_type

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer that was given, or the one stored with the model, or None."""
        with suppress(OSError, ValueError):
            return tokenizer_of(self.config)
        return None

    def require_tokenizer(self, purpose: str) -> Any:
        if self.tokenizer is None:
            raise ValueError(
                f"{purpose} needs the tokenizer of {self.name}: pass tokenizer= to load_drafter or generate"
            )
        return self.tokenizer

    @cached_property
    def fingerprint(self) -> str | None:
        return None if self.tokenizer is None else fingerprint(self.tokenizer)


def fingerprint(tokenizer: Any) -> str:
    """A hash of a tokenizer's base vocabulary. Tokens that a fine-tune adds after it do not count."""
    size = tokenizer.vocab_size
    return hashlib.sha256(json.dumps(tokenizer.convert_ids_to_tokens(list(range(size)))).encode()).hexdigest()[:32]
