"""`hf-specprefill bench`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from ..textfiles import read_text
from .models import Device, Dtype, choose_device, load_model

Results = Iterator[tuple[dict[str, Any], str]]  # the report so far, as JSON and as text


def command(
    model: Annotated[str | None, typer.Argument(help="A causal language model: a Hub name or a folder.")] = None,
    prompts: Annotated[
        list[Path] | None, typer.Option(help="JSON Lines, or text with a prompt on each line; may be repeated.")
    ] = None,
    per_group: Annotated[int, typer.Option(min=1, help="Prompts to take from each group, evenly spread.")] = 3,
    max_new_tokens: Annotated[int, typer.Option(min=2)] = 128,
    setups: Annotated[
        str,
        typer.Option(
            help="Any of stock, stock-fp32, lookup, kernels, ours and wrong, and sums such as default+dlite of "
            "default, suffix, recycling, ngram, dlite, owl, owl-spec, owl-nospec and howl."
        ),
    ] = "stock,stock-fp32,lookup,kernels,ours",
    batch_size: Annotated[int, typer.Option(min=1)] = 1,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    tree_size: Annotated[int | None, typer.Option(min=1, max=1024, help="Fix the number of nodes.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Reset the drafters before every prompt.")] = False,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Write every run here; - is standard output.")
    ] = None,
    drafter: Annotated[
        list[str] | None, typer.Option(help="A saved drafter: a folder or Hub name; may be repeated.")
    ] = None,
    lengths: Annotated[
        str | None, typer.Option(help="The long-context workload at these lengths, such as 256,2048,7000.")
    ] = None,
    document: Annotated[Path | None, typer.Option(help="For --lengths: a long text to ask about.")] = None,
    share_prefill: Annotated[
        bool, typer.Option("--share-prefill", help="Read each prompt once for all set-ups, to time decoding alone.")
    ] = False,
    dtype: Dtype = "auto",
    device: Device = None,
    pass_cost: Annotated[
        bool, typer.Option("--pass-cost", help="Instead, time passes of random weights shaped like Llama-3.1-8B.")
    ] = False,
    contexts: Annotated[str, typer.Option(help="For --pass-cost: cached tokens.")] = "4096,32768,131072",
    nodes: Annotated[str, typer.Option(help="For --pass-cost: tree sizes.")] = "1,4,8,16,32,64",
    layers: Annotated[int, typer.Option(min=1, max=32, help="For --pass-cost: fewer need less memory.")] = 32,
    baselines: Annotated[str, typer.Option(help="For --pass-cost: stock attention to time.")] = "sdpa,flex_attention",
) -> None:
    """Time stock generation against ours, interleaved prompt by prompt, and compare the tokens.

    Example: hf-specprefill bench HuggingFaceTB/SmolLM2-135M-Instruct --max-new-tokens 64 --json results.json
    """
    if pass_cost == (model is not None):
        raise ValueError("give either a model or --pass-cost")
    if model is None:
        sizes = _numbers("--contexts", contexts, 200_000), _numbers("--nodes", nodes, 1024)
        results = _pass_costs(device, layers, [name for name in baselines.split(",") if name], *sizes)
    else:
        from ..compat.loading import load_tokenizer
        from ..evaluation import long_context, speed, workloads
        from ..evaluation.setups import parse_setups

        names = parse_setups(setups)
        given = [prompt for path in prompts for prompt in workloads.read_prompts(path)] if prompts else None
        if lengths is not None:
            text = None if document is None else read_text(document)
            wanted = _numbers("--lengths", lengths, 200_000)
            chosen = long_context.by_length(given, wanted, per_group, load_tokenizer(model), text)
        elif document is not None:
            raise ValueError("--document needs --lengths")
        else:
            chosen = workloads.spread(given or workloads.BUILT_IN, per_group)
        batches = workloads.batched(chosen, batch_size)
        settings = speed.Settings(max_new_tokens, temperature, tree_size, fresh, share_prefill)
        results = _speeds(speed.Benchmark(*load_model(model, dtype, device), names, settings, drafter), batches)

    from .. import hub

    for report, text in results:
        output = json.dumps(report, indent=1) if json_file == Path("-") else text
        if json_file and json_file != Path("-"):  # after every step, so that an interruption loses one at most
            hub.write_text(json_file, json.dumps(report, indent=1) + "\n")
    print(output)


def _numbers(option: str, text: str, most: int) -> list[int]:
    numbers = [int(part) if part.strip().isdecimal() else 0 for part in text.split(",")]
    if not all(1 <= number <= most for number in numbers):
        raise ValueError(f"{option} takes numbers from 1 to {most}, separated by commas, not {text!r}")
    return sorted(set(numbers))


def _speeds(benchmark: Any, batches: list[Any]) -> Results:
    from tqdm import tqdm

    from ..evaluation import speed_report

    runs = []
    for batch in tqdm(batches, unit="prompt" if len(batches[0]) == 1 else "batch"):
        runs += benchmark.measure(batch)
        report = speed_report.build(benchmark.model, benchmark.settings, runs)
        yield report, speed_report.render(report)


def _pass_costs(
    device: str | None, layers: int, baselines: list[str], contexts: list[int], nodes: list[int]
) -> Results:
    from tqdm import tqdm

    from ..evaluation import pass_cost

    meter = pass_cost.PassCost(choose_device(device), layers, baselines)
    report = meter.header(max(contexts))
    rows = (row for context in contexts for row in meter.measure(context, nodes))
    for row in tqdm(rows, total=len(contexts) * len(nodes), unit="size"):
        report["rows"].append(row)
        yield report, pass_cost.render(report)
