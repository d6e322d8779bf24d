"""The function behind `model.generate(custom_generate=..., trust_remote_code=True)`."""

from __future__ import annotations

from typing import Any

from transformers import PreTrainedModel

from ..compat.wrappers import unwrap
from . import call
from .api import load_drafter
from .install import install


def generate(model: PreTrainedModel, *args: Any, drafter: str | None = None, **kwargs: Any) -> Any:
    """Draft in this call. `drafter` names a saved one to merge with the default. The model's defaults do not change."""
    attachment = install(model := unwrap(model))
    kwargs = {name: value for name, value in kwargs.items() if value is not None or name not in call.STOCK_ARGUMENTS}
    kwargs = call.HANDED_OVER.get({}).pop(attachment, {}) | kwargs
    if "assistant_model" in kwargs and drafter is not None:
        raise ValueError("give drafter or assistant_model, not both")
    if "assistant_model" not in kwargs and (drafter is not None or attachment.defaults is None):
        if drafter not in attachment.hub_drafters:
            attachment.hub_drafters[drafter] = load_drafter(model, drafter, tokenizer=kwargs.get("tokenizer"))
        kwargs["assistant_model"] = attachment.hub_drafters[drafter]
    # The model's own `generate` may be a wrapper around this function, so the call must not go back to it.
    return call.generate(model, attachment, None, *args, **kwargs)
