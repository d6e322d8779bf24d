"""`hf-specprefill generate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from .colours import coloured
from .inputs import Scorer, list_files, read_documents
from .models import Device, Dtype, MaxNewTokens, Model, Quantize, Seed, Temperature, load_model
from .speedups import DrafterSource, KvFormat, PrefixDir, SelfDraft, Speedups, room_for_prompt

_SELF_DRAFT_TOKENS = 1000  # a shorter answer hardly makes up for the time in which the copy is made


def command(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The user's message.", show_default=False)],
    files: Annotated[
        list[Path] | None,
        typer.Option(
            "--file", metavar="PATH", help="A document or a folder to ask about; - is standard input. May be repeated."
        ),
    ] = None,
    keep: Annotated[
        float | None, typer.Option(help="The share of the files to keep; 1 never compresses. [default: all that fits]")
    ] = None,
    budget: Annotated[int | None, typer.Option(help="The number of the files' tokens to keep.")] = None,
    scorer: Scorer = None,
    max_new_tokens: MaxNewTokens = 256,
    temperature: Temperature = 0.0,
    seed: Seed = None,
    json_schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON schema that the answer must follow.")
    ] = None,
    drafter: DrafterSource = None,
    colour: Annotated[
        bool, typer.Option("--colour", "--color", help="Print at the end, each token coloured by its drafter.")
    ] = False,
    dtype: Dtype = "auto",
    device: Device = None,
    quantize: Quantize = None,
    self_draft: SelfDraft = None,
    prefix_dir: PrefixDir = None,
    kv_format: KvFormat = None,
) -> None:
    """Answer one prompt.

    The answer is streamed to standard output, and its speed then goes to standard error.

    \b
    Example: hf-specprefill generate HuggingFaceTB/SmolLM2-360M-Instruct "Who signed the lease?" --file report.txt
    """
    import torch
    from transformers import TextStreamer

    from ..chats import token_ids
    from ..checks import check_unicode
    from ..compression.options import Options
    from ..evaluation.workloads import encode, sampling_options
    from ..integration.api import last_stats, load_compressor
    from ..models.families import max_positions
    from ..textfiles import read_json

    if not prompt.strip():
        raise ValueError("the prompt is empty")
    check_unicode("the prompt", prompt)
    if not files and (keep is not None or budget is not None):
        raise ValueError("--keep and --budget need a --file")
    Options(keep=keep, budget=budget)
    structure = {} if json_schema is None else {"json_schema": read_json(json_schema)}
    if not isinstance(structure.get("json_schema", {}), dict):
        raise ValueError(f"{json_schema} holds no JSON schema, which is an object")
    documents = read_documents(list_files(files or []), allow_empty=False)
    loaded, tokenizer = load_model(model, dtype, device, quantize=quantize)
    is_brief = max_new_tokens < _SELF_DRAFT_TOKENS
    speedups = Speedups(drafter, self_draft, is_brief=is_brief, kv_format=kv_format, prefix_dir=prefix_dir)
    speedups.enable(loaded, tokenizer)
    chat = _chat(documents, prompt)
    prompt_ids = token_ids(chat, tokenizer) if documents and keep != 1 else []
    if prompt_ids and (limit := _limit(len(prompt_ids), max_positions(loaded), max_new_tokens, keep, budget)):
        compressor = load_compressor(loaded, scorer=scorer, tokenizer=tokenizer, **limit)
        chat = _shortened(documents, prompt, compressor, tokenizer, limit.get("max_prompt_tokens"))
    inputs = encode([chat], tokenizer, loaded)
    if (window := max_positions(loaded)) and (room := window - inputs["input_ids"].shape[1]) < max_new_tokens:
        typer.echo(f"The model's window leaves room for an answer of {room:,} tokens.", err=True)
        max_new_tokens = room
    if seed is not None:
        torch.manual_seed(seed)
    streamer = None if colour else TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    output = loaded.generate(
        **inputs, **sampling_options(temperature), **structure, max_new_tokens=max_new_tokens, streamer=streamer
    )
    stats = last_stats(loaded)
    assert stats is not None
    if colour:
        tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
        text, legend = coloured(tokens, stats.proposers[0] if stats.proposers else [None] * len(tokens), tokenizer)
        typer.echo(text, color=True)
        typer.echo(f"Drafted by: {legend or 'nothing'}", err=True, color=True)
    if stats.prompt_tokens < len(prompt_ids):
        typer.echo(f"The model read {stats.prompt_tokens:,} of {len(prompt_ids):,} prompt tokens.", err=True)
    typer.echo(speed_line(stats), err=True)


def _chat(documents: list[str], prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": "\n\n".join([*documents, prompt])}]


def _shortened(
    documents: list[str], prompt: str, compressor: Any, tokenizer: Any, room: int | None
) -> list[dict[str, str]]:
    """The files are compressed before they are joined, so that the markup in one says nothing about the others."""
    from ..chats import token_ids

    if room is None:
        return _chat([compressor.compress(documents, prompt).text], prompt)
    budget = room - len(token_ids(_chat([""], prompt), tokenizer))
    while budget > 0:
        chat = _chat([compressor.with_options(budget=budget).compress(documents, prompt).text], prompt)
        if (excess := len(token_ids(chat, tokenizer)) - room) <= 0:
            return chat
        budget -= excess
    raise ValueError("the prompt alone fills the model's window, and leaves no room for the files")


def _limit(
    tokens: int, context_window: int | None, new_tokens: int, keep: float | None, budget: int | None
) -> dict[str, Any]:
    """The compressor's limit, or nothing if the prompt is to stay whole. The user is told before anything is cut."""
    if keep is not None or budget is not None:
        typer.echo(
            f"Compressing the prompt of {tokens:,} tokens, as asked. The model will not see all of it.", err=True
        )
        return {"keep": keep, "budget": budget}
    if context_window is None or tokens <= (room := room_for_prompt(context_window, new_tokens)):
        return {}
    typer.echo(
        f"The prompt has {tokens:,} tokens, and only {room:,} fit in the model's window beside the answer. "
        "Compressing it: the model will not see all of it.",
        err=True,
    )
    return {"max_prompt_tokens": room}


def speed_line(stats: Any) -> str:
    detail = f"stock generate: {stats.fallback}" if stats.fallback else f"{stats.tokens_per_pass:.2f} tokens per pass"
    reused = f", {stats.reused_tokens:,} prompt tokens reused" if stats.reused_tokens else ""
    line = f"{stats.new_tokens} tokens, {stats.tokens_per_second:.1f} tokens/s, {detail} ({stats.backend}){reused}"
    return f"{line}, keys and values in {stats.kv_format}" if stats.kv_format else line
