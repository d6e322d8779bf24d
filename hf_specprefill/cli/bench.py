"""`hf-specprefill bench`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from .models import Device, DrafterSource, Dtype, Model, load_model


def command(
    model: Model,
    prompts: Annotated[
        list[Path] | None, typer.Option(help="JSON Lines, or text with a prompt on each line; may be repeated.")
    ] = None,
    per_group: Annotated[int, typer.Option(min=1, help="Prompts to take from each group, evenly spread.")] = 3,
    max_new_tokens: Annotated[int, typer.Option(min=2)] = 128,
    setups: Annotated[
        str,
        typer.Option(
            help="Any of stock, stock-fp32, lookup, kernels, ours, wrong, and sums of suffix, recycling and ngram."
        ),
    ] = "stock,stock-fp32,lookup,kernels,ours",
    batch_size: Annotated[int, typer.Option(min=1)] = 1,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    tree_size: Annotated[int | None, typer.Option(min=1, max=1024, help="Fix the number of nodes.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Reset the drafters before every prompt.")] = False,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Write every run here; - is standard output.")
    ] = None,
    drafter: DrafterSource = None,
    dtype: Dtype = "auto",
    device: Device = None,
) -> None:
    """Time stock generation against ours, interleaved prompt by prompt, and compare the tokens.

    Example: hf-specprefill bench HuggingFaceTB/SmolLM2-135M-Instruct --max-new-tokens 64 --json results.json
    """
    from tqdm import tqdm

    from .. import hub
    from ..evaluation import speed, speed_report, workloads

    names = speed.parse_setups(setups)
    given = [prompt for path in prompts for prompt in workloads.read_prompts(path)] if prompts else workloads.BUILT_IN
    batches = workloads.batched(workloads.spread(given, per_group), batch_size)
    loaded, tokenizer = load_model(model, dtype, device)
    settings = speed.Settings(max_new_tokens, temperature, tree_size, fresh)
    benchmark = speed.Benchmark(loaded, tokenizer, names, settings, drafter)
    to_stdout = json_file == Path("-")
    runs: list[speed.Run] = []
    for batch in tqdm(batches, unit="prompt" if batch_size == 1 else "batch"):
        runs += benchmark.measure(batch)
        report = speed_report.build(loaded, settings, runs)
        if json_file is not None and not to_stdout:  # after every prompt, so that an interruption loses one at most
            hub.write_text(json_file, json.dumps(report, indent=1) + "\n")
    print(json.dumps(report, indent=1) if to_stdout else speed_report.render(report))
