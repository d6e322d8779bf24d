"""The model argument and options that several commands share."""

from __future__ import annotations

import sys
from typing import Annotated, Any

import typer

from ..checks import require

Model = Annotated[
    str,
    typer.Argument(
        help="A causal language model: a Hub name, a folder, a .gguf file or org/repo:Q4_K_M.", show_default=False
    ),
]
Dtype = Annotated[str, typer.Option(help="The model's dtype: auto (as stored), bfloat16, float16 or float32.")]
Device = Annotated[str | None, typer.Option(help="A torch device. [default: the accelerator if there is one]")]
Quantize = Annotated[str | None, typer.Option(help="Round the weights to q4_0 or q8_0, on the CPU. This is lossy.")]
MaxNewTokens = Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")]
Temperature = Annotated[
    float, typer.Option(min=0, help="The sampling temperature; 0 always takes the likeliest token.")
]
Seed = Annotated[int | None, typer.Option(help="A seed that makes sampled answers repeatable.")]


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
    name: str,
    dtype: str,
    device: str | None,
    adapter: str | None = None,
    in_4bit: bool = False,
    *,
    quantize: str | None = None,
    with_media: bool = False,
) -> tuple[Any, Any]:
    """The model and its tokenizer. `with_media` also loads the encoders of a model that can run without them."""
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        AutoConfig,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
        BitsAndBytesConfig,
    )
    from transformers.utils.logging import disable_progress_bar

    from ..compat.gguf_files import is_gguf
    from ..compat.loading import from_pretrained, load_tokenizer
    from ..kernels.cpu.threads import limit_torch_threads
    from ..quantisation import quantize as quantisation
    from ..quantisation.gguf_loader import load_gguf

    if dtype not in ("auto", "bfloat16", "float16", "float32"):
        raise ValueError(f"--dtype must be auto, bfloat16, float16 or float32, not {dtype!r}")
    if quantize is not None:
        quantisation.check_format(quantize)
    is_packed = quantize is not None or is_gguf(name)
    if is_packed and (in_4bit or device not in (None, "cpu")):
        raise ValueError("--quantize and .gguf files run on the CPU, and without bitsandbytes")
    place = choose_device("cpu" if is_packed else device)
    limit_torch_threads()
    if not sys.stderr.isatty():
        disable_progress_bar()
    options: dict[str, Any] = {}
    if in_4bit:
        require("bitsandbytes", "bitsandbytes")
        options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": place}
    peft = require("peft", "peft") if adapter else None
    if is_gguf(name):
        model, tokenizer = load_gguf(name, dtype=dtype)
    else:
        config = from_pretrained(AutoConfig, name)
        takes_images = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        is_multimodal = takes_images and (with_media or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING)
        kind = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
        model, tokenizer = from_pretrained(kind, name, dtype=dtype, **options), load_tokenizer(name)
    if quantize is not None:
        quantisation.quantize(model, quantize)
    if peft is not None:
        model = peft.PeftModel.from_pretrained(model, adapter)
    return model if in_4bit else model.to(place), tokenizer
