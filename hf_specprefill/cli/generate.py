"""`hf-specprefill generate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from ..defaults import DEFAULT_SCORER
from .colours import coloured
from .inputs import read_document
from .models import Device, DrafterSource, Dtype, Model, load_model


def command(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The user's message.", show_default=False)],
    files: Annotated[
        list[Path] | None, typer.Option("--file", help="A document to ask about; - is standard input. May be repeated.")
    ] = None,
    keep: Annotated[
        float | None, typer.Option(help="The share of it to keep; 1 is lossless. [default: 0.25 from 1,024 tokens on]")
    ] = None,
    budget: Annotated[int | None, typer.Option(help="The number of its tokens to keep.")] = None,
    scorer: Annotated[str, typer.Option(help="The model that chooses them.")] = DEFAULT_SCORER,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    seed: int | None = None,
    drafter: DrafterSource = None,
    colour: Annotated[
        bool, typer.Option("--colour", "--color", help="Print at the end, each token coloured by its drafter.")
    ] = False,
    dtype: Dtype = "auto",
    device: Device = None,
) -> None:
    """Stream a model's answer, then print its speed to standard error.

    Example: hf-specprefill generate HuggingFaceTB/SmolLM2-360M-Instruct "Who signed the lease?" --file report.txt
    """
    import torch
    from transformers import TextStreamer

    from ..chats import token_ids
    from ..checks import check_unicode
    from ..compression.options import Options
    from ..evaluation.workloads import encode, sampling_options
    from ..integration.api import enable, last_stats, load_compressor, load_drafter

    if not prompt.strip():
        raise ValueError("the prompt is empty")
    check_unicode("the prompt", prompt)
    if not files and (keep is not None or budget is not None):
        raise ValueError("--keep and --budget need a --file")
    Options(keep=keep, budget=budget)
    documents = [read_document(path) for path in files or ()]
    for path, document in zip(files or (), documents, strict=True):
        if not document.strip():
            raise ValueError(f"{path} is empty")
    loaded, tokenizer = load_model(model, dtype, device)
    enable(loaded, load_drafter(loaded, drafter, tokenizer=tokenizer))
    chat = [{"role": "user", "content": "\n\n".join([*documents, prompt])}]
    if documents and keep != 1:
        compressor = load_compressor(loaded, scorer=scorer, tokenizer=tokenizer, keep=keep, budget=budget)
        ids = torch.tensor([token_ids(chat, tokenizer)], device=loaded.device)
        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        inputs.update(prompt_compressor=compressor, question=prompt)
    else:
        inputs = encode([chat], tokenizer, loaded)
    if seed is not None:
        torch.manual_seed(seed)
    streamer = None if colour else TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    output = loaded.generate(
        **inputs, **sampling_options(temperature), max_new_tokens=max_new_tokens, streamer=streamer
    )
    stats = last_stats(loaded)
    assert stats is not None
    if colour:
        tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
        text, legend = coloured(tokens, stats.proposers[0] if stats.proposers else [None] * len(tokens), tokenizer)
        typer.echo(text, color=True)
        typer.echo(f"Drafted by: {legend or 'nothing'}", err=True, color=True)
    typer.echo(_summary(stats), err=True)


def _summary(stats: Any) -> str:
    waited = stats.seconds.get("compress", 0.0) + stats.seconds.get("prefill", 0.0)
    detail = f"stock generate: {stats.fallback}" if stats.fallback else f"{stats.tokens_per_pass:.2f} tokens per pass"
    rate = stats.new_tokens / (stats.seconds["total"] - waited)
    line = f"{stats.new_tokens} tokens, {rate:.1f} tokens/s, {detail} ({stats.backend})"
    if stats.compression is None:
        return line
    return f"The model read {stats.prefilled_tokens:,} of {stats.prompt_tokens:,} prompt tokens.\n{line}"
