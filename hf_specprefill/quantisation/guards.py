"""Refusing what would take a model's packed weights for plain matrices."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, cast

from torch import nn

from ..models.families import is_listed


def check_family(model: Any) -> None:
    """Other models' code may use a layer's weight directly, or cast activations to its dtype."""
    if not is_listed(model):
        raise ValueError(f"packed weights have not been verified for {model.config.model_type} models")


def guard_methods(model: Any) -> None:
    """Replace the model's methods that would take its packed weights for plain matrices."""
    vars(model)["save_pretrained"] = _SaveAdapters(model)
    vars(model)["resize_token_embeddings"] = partial(_keep_size, model.get_input_embeddings())


def _keep_size(
    embedding: nn.Embedding,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *_: Any,
    **__: Any,
) -> nn.Embedding:
    if new_num_tokens not in (None, embedding.num_embeddings) or embedding.num_embeddings % (pad_to_multiple_of or 1):
        raise ValueError("packed weights cannot be resized: resize the embeddings of the 16-bit model, and quantise it")
    return embedding


class _SaveAdapters:
    """`save_pretrained`, for a model whose adapters are all that it would write. It does not keep the model alive."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not getattr(model := self._model(), "_hf_peft_config_loaded", False):
            raise ValueError("from_pretrained could not read this model back: use save_gguf(model, path)")
        return cast(Any, type(model)).save_pretrained(model, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SaveAdapters, (self._model(),)
