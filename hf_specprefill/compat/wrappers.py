"""Finding the transformers model inside a pipeline, or a compiled or PEFT wrapper."""

from __future__ import annotations

from typing import Any

from transformers import GenerationMixin


def innermost(model: Any) -> Any:
    """What is left of `model` without its wrappers. Anything else comes back as it is."""
    while not isinstance(model, GenerationMixin):
        if any(cls.__module__ == "transformers.pipelines.base" for cls in type(model).__mro__):
            model = model.model
        elif hasattr(model, "_orig_mod"):
            model = model._orig_mod
        elif hasattr(type(model), "get_base_model"):
            model = model.get_base_model()
        elif hasattr(type(model), "peft_config") or "peft_config" in getattr(model, "__dict__", ()):
            model = model.model
        else:
            break
    return model


def unwrap(model: Any) -> Any:
    """The model in which `generate` ends up."""
    if not isinstance(inner := innermost(model), GenerationMixin):
        raise ValueError(f"expected a transformers model that can generate, not {type(inner).__name__}")
    return inner
