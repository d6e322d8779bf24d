"""The model argument and options that several commands share."""

from __future__ import annotations

import sys
from typing import Annotated, Any

import typer

Model = Annotated[str, typer.Argument(help="A causal language model: a Hub name or a folder.", show_default=False)]
Dtype = Annotated[str, typer.Option(help="auto (as stored), bfloat16, float16 or float32.")]
Device = Annotated[str | None, typer.Option(help="A torch device. [default: the accelerator if there is one]")]
DrafterSource = Annotated[str | None, typer.Option("--drafter", help="A saved drafter to use: a folder or Hub name.")]


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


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


def load_model(name: str, dtype: str, device: str | None) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    if dtype not in ("auto", "bfloat16", "float16", "float32"):
        raise ValueError(f"--dtype must be auto, bfloat16, float16 or float32, not {dtype!r}")
    place = choose_device(device)
    if not sys.stderr.isatty():
        disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    return model.to(place), load_tokenizer(name)
