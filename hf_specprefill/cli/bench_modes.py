"""The subcommands of `hf-specprefill bench`, for those who want more than a verdict."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from ..textfiles import read_text
from .models import Device, Dtype, Model, Quantize, Temperature, choose_device, load_model

Load = Callable[[], tuple[Any, Any]]
Results = Iterator[tuple[dict[str, Any], str]]  # the report so far, as JSON and as text

Prompts = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="PATH", help="Your own prompts: JSON Lines, or text with a prompt on each line. May be repeated."
    ),
]
PerGroup = Annotated[int, typer.Option(min=1, help="The number of prompts to take from each group, evenly spread.")]
NewTokens = Annotated[int, typer.Option(min=2, help="The most tokens in an answer.")]
FewestTokens = Annotated[int, typer.Option(min=0, help="The fewest tokens in an answer.")]
Setups = Annotated[
    str | None,
    typer.Option(
        help="The set-ups to time, separated by commas. The lossless ones are stock, stock-fp32, lookup, assistant, "
        "llama.cpp, llama.cpp-lookup, llama.cpp-lookup2, kernels, ours, ours-self and wrong. The lossy ones are "
        "compressed, ours-q4_0, llama.cpp-q4_0, llama.cpp-q4_0-lookup and llama.cpp-q4_0-lookup2. A sum such as "
        "default+self drafts with any of default, suffix, recycling, ngram, self, dlite, owl, owl-spec, owl-nospec "
        "and howl."
    ),
]
Assistant = Annotated[str | None, typer.Option(help="The small model of the set-up named assistant.")]
Keep = Annotated[float | None, typer.Option(help="The share of the prompt that the set-up named compressed keeps.")]
BatchSize = Annotated[int, typer.Option(min=1, help="The number of prompts in a call.")]
TopP = Annotated[float | None, typer.Option(min=0, max=1, help="The top-p of sampling.")]
TreeSize = Annotated[int | None, typer.Option(min=1, max=1024, help="A fixed number of nodes in each draft tree.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Reset the drafters before every prompt.")]
JsonFile = Annotated[Path | None, typer.Option("--json", help="Write every run to this file; - is standard output.")]
Drafters = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="A saved drafter: a folder or Hub name. May be repeated.")
]
Lengths = Annotated[
    str | None, typer.Option(help="Use prompts with long contexts of these lengths, such as 256,2048,7000.")
]
Document = Annotated[Path | None, typer.Option(help="A long text to ask about, for --lengths.")]
SharePrefill = Annotated[
    bool, typer.Option("--share-prefill", help="Read each prompt once for all set-ups, to time decoding alone.")
]
Repeats = Annotated[int, typer.Option(min=1, help="How often each prefill is timed.")]
Contexts = Annotated[str, typer.Option(help="The numbers of tokens in the cache, separated by commas.")]
Nodes = Annotated[str, typer.Option(help="The numbers of tokens in a pass, separated by commas.")]
Layers = Annotated[int, typer.Option(min=1, max=32, help="The number of layers. Fewer need less memory.")]
Baselines = Annotated[
    str,
    typer.Option(help="Stock's kinds of attention to time. Add compiled to time whole steps with a static cache too."),
]
Conversations = Annotated[int | None, typer.Option(min=1, help="Take only this many conversations, from the start.")]

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command()
def compare(
    model: Model,
    prompts: Prompts = None,
    per_group: PerGroup = 3,
    max_new_tokens: NewTokens = 128,
    min_new_tokens: FewestTokens = 0,
    setups: Setups = None,
    assistant: Assistant = None,
    keep: Keep = None,
    batch_size: BatchSize = 1,
    temperature: Temperature = 0.0,
    top_p: TopP = None,
    tree_size: TreeSize = None,
    fresh: Fresh = False,
    json_file: JsonFile = None,
    drafter: Drafters = None,
    lengths: Lengths = None,
    document: Document = None,
    share_prefill: SharePrefill = False,
    memory: Annotated[
        bool,
        typer.Option("--memory", help="Measure each set-up's peak memory, in a process of its own, not its speed."),
    ] = False,
    dtype: Dtype = "auto",
    device: Device = None,
    quantize: Quantize = None,
) -> None:
    """Time any set-ups on the same prompts, and compare their tokens.

    The set-ups take turns on each prompt. By default they are stock generate, its prompt lookup, llama.cpp if it is
    installed, our kernels alone, and ours with drafting.

    \b
    Example: hf-specprefill bench compare HuggingFaceTB/SmolLM2-135M-Instruct --max-new-tokens 64 --json results.json
    """
    from ..evaluation import speed, workloads
    from ..evaluation.setups import parse_setups

    if min_new_tokens > max_new_tokens:
        raise ValueError("--min-new-tokens may not exceed --max-new-tokens")
    if top_p is not None and not temperature:
        raise ValueError("--top-p needs a --temperature")
    names = None if setups is None else parse_setups(setups)
    batches = workloads.batched(choose_prompts(model, prompts, per_group, lengths, document), batch_size)
    settings = speed.Settings(max_new_tokens, temperature, tree_size, fresh, share_prefill, top_p, min_new_tokens)
    load = partial(load_model, model, dtype, device, quantize=quantize)
    make = partial(_benchmark, load, dtype, device, settings, drafter, assistant, keep)
    show(_peaks(make, names or ["stock", "ours"], batches) if memory else _speeds(make(names), batches), json_file)


@app.command()
def replay(
    model: Model,
    chats: Annotated[Path, typer.Argument(help="Recorded chats: JSON Lines of messages.", show_default=False)],
    setups: Annotated[
        str | None,
        typer.Option(
            help="Any of ours, ours-no-reuse, stock, stock-fp32, llama.cpp, llama.cpp-lookup, llama.cpp-lookup2 and "
            "llama.cpp-flash, separated by commas."
        ),
    ] = None,
    conversations: Conversations = None,
    drafter: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A saved drafter: a folder or Hub name.")
    ] = None,
    json_file: JsonFile = None,
    dtype: Dtype = "auto",
    device: Device = None,
    quantize: Quantize = None,
) -> None:
    """Time recorded chats, turn by turn.

    Each turn goes through a pipeline. With --json, the same command resumes where it was stopped.

    \b
    Example: hf-specprefill bench replay HuggingFaceTB/SmolLM2-360M-Instruct chats.jsonl --json replay.json
    """
    load = partial(load_model, model, dtype, device, quantize=quantize)
    show(_replay(load, setups, drafter or [], chats, conversations, _resumable(json_file)), json_file)


@app.command()
def sweep(
    model: Model,
    lengths: Annotated[str, typer.Argument(help="The lengths of the context, such as 256,4096.", show_default=False)],
    nodes: Nodes = "1,8",
    setups: Annotated[
        str | None,
        typer.Option(help="What to time beside ours: any of stock, stock-fp32, llama.cpp and llama.cpp-flash."),
    ] = None,
    repeats: Repeats = 3,
    json_file: JsonFile = None,
    dtype: Dtype = "auto",
    device: Device = None,
    quantize: Quantize = None,
) -> None:
    """Time prefills and single passes by the length of the context.

    \b
    Example: hf-specprefill bench sweep HuggingFaceTB/SmolLM2-360M-Instruct 256,4096 --nodes 1,8
    """
    load = partial(load_model, model, dtype, device, quantize=quantize)
    contexts, sizes = _numbers("the sweep", lengths, 200_000), _numbers("--nodes", nodes, 512)
    show(_sweep(load, setups, contexts, sizes, repeats), json_file)


@app.command()
def pass_cost(
    contexts: Contexts = "4096,32768,131072",
    nodes: Nodes = "1,4,8,16,32,64",
    layers: Layers = 32,
    baselines: Baselines = "sdpa,flex_attention",
    json_file: JsonFile = None,
    device: Device = None,
) -> None:
    """Time passes of a model shaped like Llama-3.1-8B.

    Its weights are random, so nothing is downloaded. This is the benchmark for a GPU.

    \b
    Example: hf-specprefill bench pass-cost --contexts 4096,32768 --baselines sdpa,compiled
    """
    cached, sizes = _numbers("--contexts", contexts, 200_000), _numbers("--nodes", nodes, 1024)
    show(_pass_costs(device, layers, [name for name in baselines.split(",") if name], cached, sizes), json_file)


def show(results: Results, json_file: Path | None) -> None:
    """Print the last report. It is saved after every step, and after Ctrl-C the finished steps are printed too."""
    from .. import hub, saving

    saved, data, text = _resumable(json_file), "", ""
    try:
        with saving.exclusively(saved):
            for report, text in results:  # noqa: B007
                data = json.dumps(report, indent=1) + "\n" if json_file else ""
                if saved:
                    hub.write_text(saved, data)
    except KeyboardInterrupt:
        typer.echo(f"\nStopped{' with these results' if text else ' before any result'}.", err=True)
        raise
    finally:
        if json_file == Path("-"):
            print(data, end="")
        elif text:
            print(text)
            if json_file and not saved:
                hub.write_text(json_file, data)


def _resumable(json_file: Path | None) -> Path | None:
    """The file to save after every step. A pipe gets only the last report."""
    from ..saving import is_stream

    return None if json_file is None or json_file == Path("-") or is_stream(json_file) else json_file


def _numbers(option: str, text: str, most: int) -> list[int]:
    numbers = [int(part) if part.strip().isdecimal() else 0 for part in text.split(",")]
    if not all(1 <= number <= most for number in numbers):
        raise ValueError(f"{option} takes numbers from 1 to {most}, separated by commas, not {text!r}")
    return sorted(set(numbers))


def choose_prompts(
    model: str, files: list[Path] | None, per_group: int, lengths: str | None = None, document: Path | None = None
) -> Any:
    from ..compat.loading import load_tokenizer
    from ..evaluation import long_context, workloads

    given = [prompt for path in files for prompt in workloads.read_prompts(path)] if files else None
    if lengths is not None:
        text = None if document is None else read_text(document)
        wanted = _numbers("--lengths", lengths, 200_000)
        return long_context.by_length(given, wanted, per_group, load_tokenizer(model), text)
    if document is not None:
        raise ValueError("--document needs --lengths")
    return workloads.spread(given or workloads.BUILT_IN, per_group)


def _benchmark(
    load: Load,
    dtype: str,
    device: str | None,
    settings: Any,
    drafters: list[str] | None,
    assistant: str | None,
    keep: float | None,
    setups: list[str] | None,
) -> Any:
    from ..evaluation import peer, speed
    from ..integration.api import load_compressor

    model, tokenizer = load()
    if setups is None:
        setups = ["stock", "stock-fp32", "lookup", *["assistant"] * (assistant is not None)]
        setups += [*peer.LOOKUPS] * peer.is_available(model)
        setups += ["kernels", "ours", *["compressed"] * (keep is not None)]
    extras = {}
    if assistant is not None and "assistant" in setups:
        extras["assistant"] = load_model(assistant, "float32" if model.device.type == "cpu" else dtype, device)[0]
    if keep is not None and "compressed" in setups:
        extras["compressor"] = load_compressor(model, tokenizer=tokenizer, keep=keep)
    return speed.Benchmark(model, tokenizer, setups, settings, drafters, **extras)


def _speeds(benchmark: Any, batches: list[Any]) -> Results:
    from tqdm import tqdm

    from ..evaluation import machine, speed_report

    benchmark.expect(batches)
    runs, bandwidth = [], machine.Bandwidth(benchmark.model.device).measure()
    for batch in tqdm(batches, unit="prompt" if len(batches[0]) == 1 else "batch"):
        runs += benchmark.measure(batch)
        report = speed_report.build(benchmark.model, benchmark.settings, runs, bandwidth)
        yield report, speed_report.render(report)


def _peaks(make: Callable[[list[str]], Any], setups: list[str], batches: list[Any]) -> Results:
    from ..evaluation import memory

    for report in memory.peaks(make, setups, batches):
        yield report, memory.render(report)


def _sweep(load: Load, setups: str | None, contexts: list[int], sizes: list[int], repeats: int) -> Results:
    from tqdm import tqdm

    from ..evaluation import peer, sweep

    model, _ = load()
    names = ["stock-fp32", *["llama.cpp", "llama.cpp-flash"] * peer.is_available(model)]
    names = names if setups is None else [name.strip() for name in setups.split(",")]
    for report in tqdm(sweep.sweep(model, names, contexts, sizes, repeats), total=len(contexts), unit="length"):
        yield report, sweep.render(report)


def _replay(
    load: Load,
    setups: str | None,
    drafters: list[str],
    chats: Path,
    conversations: int | None,
    saved: Path | None,
) -> Results:
    from tqdm import tqdm

    from ..evaluation import peer, replay
    from ..evaluation.replay_setups import NAMES, NO_REUSE, OURS

    names = [] if setups is None else [*dict.fromkeys(setup.strip() for setup in setups.split(","))]
    if unknown := [setup for setup in names if setup not in NAMES]:
        raise ValueError(f"the set-ups of a replay are {', '.join(NAMES)}, not {unknown[0]!r}")
    if len(drafters) > 1:
        raise ValueError("a replay takes one --drafter")
    model, tokenizer = load()
    if not names:
        names = [OURS, NO_REUSE, "stock", *["stock-fp32"] * (model.dtype.itemsize < 4)]
        names += ["llama.cpp", "llama.cpp-lookup"] * peer.is_available(model)
    turns = replay.read_turns(chats, conversations, tokenizer)
    benchmark = replay.Replay(model, tokenizer, turns, drafters[0] if drafters else None, saved)
    # The first report comes before any answer, so that a --json which cannot be written costs no time.
    for _ in chain([None], tqdm(benchmark.run(names), total=benchmark.missing(names), unit="answer")):
        report = benchmark.report()
        yield report, replay.render(report)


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
    for step in filter(None, map(meter.measure_step, contexts)):
        report["steps"].append(step)
        yield report, pass_cost.render(report)
