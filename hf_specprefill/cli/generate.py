"""`hf-specprefill generate`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from .models import Device, DrafterSource, Dtype, Model, load_model


def command(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The user's message.", show_default=False)],
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    seed: int | None = None,
    drafter: DrafterSource = None,
    dtype: Dtype = "auto",
    device: Device = None,
) -> None:
    """Stream a model's answer, then print its speed to standard error.

    Example: hf-specprefill generate HuggingFaceTB/SmolLM2-135M-Instruct "Write a bubble sort in Python."
    """
    import torch
    from transformers import TextStreamer

    from ..evaluation.workloads import encode, sampling_options
    from ..integration.api import enable, last_stats, load_drafter

    if not prompt.strip():
        raise ValueError("the prompt is empty")
    loaded, tokenizer = load_model(model, dtype, device)
    enable(loaded, load_drafter(loaded, drafter, tokenizer=tokenizer))
    if seed is not None:
        torch.manual_seed(seed)
    loaded.generate(
        **encode([[{"role": "user", "content": prompt}]], tokenizer, loaded),
        **sampling_options(temperature),
        max_new_tokens=max_new_tokens,
        streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
    )
    stats = last_stats(loaded)
    assert stats is not None
    decoding = stats.seconds["total"] - stats.seconds.get("prefill", 0.0)
    detail = f"stock generate: {stats.fallback}" if stats.fallback else f"{stats.tokens_per_pass:.2f} tokens per pass"
    print(
        f"{stats.new_tokens} tokens, {stats.new_tokens / decoding:.1f} tokens/s, {detail} ({stats.backend})",
        file=sys.stderr,
    )
