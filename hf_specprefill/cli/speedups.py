"""The options with which `generate`, `chat` and `serve` choose what speeds a model up."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

DrafterSource = Annotated[str | None, typer.Option("--drafter", help="A saved drafter to use: a folder or Hub name.")]
SelfDraft = Annotated[
    bool | None,
    typer.Option(help="Let a 4-bit copy of the model draft. [default: where it pays and the memory is free]"),
]
PrefixCache = Annotated[
    str,
    typer.Option(
        metavar="SIZE",
        help="The memory for kept prefixes, such as 2GB. 0 keeps none, and auto takes a quarter of what is free.",
    ),
]
Keep = Annotated[
    float | None,
    typer.Option(help="Compress documents and old turns to this share of their tokens, such as 0.25. This is lossy."),
]
Budget = Annotated[
    int | None, typer.Option(help="Compress documents and old turns to this number of tokens. This is lossy.")
]


@dataclass(frozen=True)
class Speedups:
    """The options of the command line, for `enable`."""

    drafter: str | None = None
    self_draft: bool | None = None
    prefix_cache: int | Literal["auto"] = "auto"
    is_brief: bool = False
    """Whether so little will be generated that a 4-bit copy is made only on request."""

    def enable(self, model: PreTrainedModel, tokenizer: Any, compressor: Any = None) -> Any:
        from ..integration.api import enable, load_drafter

        drafter = load_drafter(model, self.drafter, tokenizer=tokenizer)
        if self.self_draft is False:  # a saved drafter may ask for the copy itself
            drafter.drafters = tuple(part for part in drafter.drafters if not part.needs.rounded_copy)
        self_draft: Any = "auto" if self.self_draft is None and not self.is_brief else bool(self.self_draft)
        return enable(model, drafter, compressor, prefix_cache=self.prefix_cache, self_draft=self_draft)


def room_for_prompt(context_window: int, new_tokens: int) -> int:
    """A longer prompt has to be compressed. The answer may claim up to half of the window."""
    return max(context_window - new_tokens, context_window // 2)


def cache_size(text: str) -> int | Literal["auto"]:
    from accelerate.utils import convert_file_size_to_int

    if text == "auto":
        return "auto"
    try:
        return int(text) if text.isdecimal() else convert_file_size_to_int(text)
    except (ValueError, OverflowError):
        raise ValueError(f"--prefix-cache takes auto, 0 or a size such as 500MB or 2GB, not {text!r}") from None
