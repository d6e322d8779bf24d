"""The model argument and options that several commands share."""

from __future__ import annotations

import sys
from typing import Annotated, Any

import typer

from ..checks import require

Model = Annotated[str, typer.Argument(help="A causal language model: a Hub name or a folder.", show_default=False)]
Dtype = Annotated[str, typer.Option(help="auto (as stored), bfloat16, float16 or float32.")]
Device = Annotated[str | None, typer.Option(help="A torch device. [default: the accelerator if there is one]")]
DrafterSource = Annotated[str | None, typer.Option("--drafter", help="A saved drafter to use: a folder or Hub name.")]


def choose_device(name: str | None) -> Any:
    import torch

    try:
        device = torch.device(
            name or (torch.accelerator.is_available() and torch.accelerator.current_accelerator()) or "cpu"
        )
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError):
        raise ValueError(f"the device {name!r} is not available") from None
    return device


def load_model(
    name: str, dtype: str, device: str | None, adapter: str | None = None, in_4bit: bool = False
) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig
    from transformers.utils.logging import disable_progress_bar

    from ..compat.loading import from_pretrained, load_tokenizer

    if dtype not in ("auto", "bfloat16", "float16", "float32"):
        raise ValueError(f"--dtype must be auto, bfloat16, float16 or float32, not {dtype!r}")
    place = choose_device(device)
    if not sys.stderr.isatty():
        disable_progress_bar()
    options: dict[str, Any] = {}
    if in_4bit:
        require("bitsandbytes", "bitsandbytes")
        options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": place}
    peft = require("peft", "peft") if adapter else None
    model = from_pretrained(AutoModelForCausalLM, name, dtype=dtype, **options)
    if peft is not None:
        model = peft.PeftModel.from_pretrained(model, adapter)
    return model if in_4bit else model.to(place), load_tokenizer(name)
