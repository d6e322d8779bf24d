"""`hf-specprefill train`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from .models import Device, Dtype, Model, Quantize, load_model


def command(
    head: Annotated[str, typer.Argument(help="The kind of head: owl or dlite.", show_default=False)],
    model: Model,
    data: Annotated[Path, typer.Option(help="Prompts or chats: JSON Lines, JSON, or text.", show_default=False)],
    out: Annotated[Path | None, typer.Option(help="The head's folder. [default: HEAD-MODEL]")] = None,
    work: Annotated[Path | None, typer.Option(help="For answers, states and checkpoints. [default: OUT-work]")] = None,
    minutes: Annotated[float | None, typer.Option(min=0, help="A budget for answering and training together.")] = None,
    recipe: Annotated[Path | None, typer.Option(help="Settings as JSON, such as those in trainers/recipes.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A field of the config or recipe.")
    ] = None,
    adapter: Annotated[str | None, typer.Option(help="A LoRA adapter that the target is used with.")] = None,
    load_in_4bit: Annotated[bool, typer.Option("--load-in-4bit", help="Quantise the target.")] = False,
    data_name: Annotated[str | None, typer.Option(help="What the model card calls the data.")] = None,
    license: Annotated[str | None, typer.Option(help="The model card's licence, such as apache-2.0.")] = None,
    dtype: Dtype = "auto",
    device: Device = None,
    quantize: Quantize = None,
) -> None:
    """Train a draft head for a model.

    Run the same command again to resume.

    \b
    Example: hf-specprefill train dlite HuggingFaceTB/SmolLM2-360M-Instruct --data prompts.jsonl --minutes 60
    """
    from accelerate import PartialState

    from ..compat.gguf_files import is_gguf
    from ..drafters.heads.card import describe_gain
    from ..drafters.stored import check_destination
    from ..training import train
    from ..training.prompts import read_chats
    from ..training.settings import read_settings

    budget = [] if minutes is None else [f"minutes={minutes}"]
    config, settings = read_settings(head, recipe, [*(overrides or []), *budget])
    out = out or Path(f"{head}-{Path(model).name.lower()}")
    check_destination(out)
    chats = read_chats(data)  # before the model loads, so that a bad file is refused at once
    processes = PartialState(cpu=device == "cpu" or quantize is not None or is_gguf(model))
    loaded, tokenizer = load_model(
        model, dtype, device or str(processes.device), adapter, load_in_4bit, quantize=quantize
    )
    options = {"tokenizer": tokenizer, "work": work, "data_name": data_name or data.name, "license": license}
    record = train(loaded, config, chats, out, recipe=settings, **options).head.config.training
    if processes.is_main_process:
        print(f"Trained on {record['tokens']:,} tokens and saved to {out}. On held-out prompts:")
        for name, result in record["acceptance"].items():
            depths = ", ".join(f"{share:.1%}" for share in result["by_depth"])
            print(f"  {name}: {result['tokens_per_pass']:.2f} tokens per pass; first guess right by depth: {depths}")
        print(f"  {describe_gain(record['beside_default'])}")
