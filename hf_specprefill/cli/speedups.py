"""The options with which `generate`, `chat` and `serve` choose what speeds a model up."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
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
KvFormat = Annotated[
    Literal["q8_0"] | None,
    typer.Option(help="Keep keys and values in 8 bits, in about half the memory. This is lossy."),
]
PrefixDir = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Also keep prefixes in this folder, where they outlive the run.")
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
    is_private: bool = False
    """Whether the drafter is to keep nothing of a call."""
    kv_format: Literal["q8_0"] | None = None
    prefix_dir: Path | None = None

    def enable(self, model: PreTrainedModel, tokenizer: Any, compressor: Any = None) -> Any:
        """Returns the drafter. A command never edits its model, so the weights' checksum is taken only once."""
        from ..errors import Unsupported
        from ..integration.api import enable
        from ..integration.install import install

        drafter = self.load_drafter(model, tokenizer)
        enable(
            model,
            drafter,
            compressor,
            prefix_cache=self.prefix_cache,
            kv_format=self.kv_format,
            prefix_dir=self.prefix_dir,
        )
        with suppress(Unsupported):
            install(model).engine.get(model).weights.is_frozen = True
        return drafter

    def load_drafter(self, model: PreTrainedModel, tokenizer: Any) -> Any:
        from ..integration.api import load_drafter

        self_draft: Any = "auto" if self.self_draft is None and not self.is_brief else bool(self.self_draft)
        drafter = load_drafter(model, self.drafter, tokenizer=tokenizer, self_draft=self_draft)
        if self.self_draft is False:  # a saved drafter may ask for the copy itself
            drafter.drafters = tuple(part for part in drafter.drafters if not part.needs.rounded_copy)
        if self.is_private:
            drafter.reset()
            _keep_nothing(drafter)
        return drafter


def _keep_nothing(drafter: Any) -> None:
    """This also serves a saved drafter, for which `load_drafter` takes no `memory`."""
    drafter.memory = 0
    for part in getattr(drafter, "drafters", ()):
        _keep_nothing(part)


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
