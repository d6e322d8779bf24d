"""`hf-specprefill bench`."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from ..textfiles import read_text
from .models import Device, Dtype, Quantize, choose_device, load_model

Load = Callable[[], tuple[Any, Any]]
Results = Iterator[tuple[dict[str, Any], str]]  # the report so far, as JSON and as text


def command(
    model: Annotated[
        str | None, typer.Argument(help="A causal language model: a Hub name, a folder or a .gguf file.")
    ] = None,
    prompts: Annotated[
        list[Path] | None, typer.Option(help="JSON Lines, or text with a prompt on each line; may be repeated.")
    ] = None,
    per_group: Annotated[int, typer.Option(min=1, help="Prompts to take from each group, evenly spread.")] = 3,
    max_new_tokens: Annotated[int, typer.Option(min=2)] = 128,
    min_new_tokens: Annotated[int, typer.Option(min=0)] = 0,
    setups: Annotated[
        str | None,
        typer.Option(
            help="Any of stock, stock-fp32, lookup, assistant, llama.cpp, llama.cpp-lookup, llama.cpp-lookup2, "
            "kernels, ours, compressed and wrong; the lossy ours-q4_0, llama.cpp-q4_0, llama.cpp-q4_0-lookup and "
            "llama.cpp-q4_0-lookup2; and sums such as default+self of default, suffix, recycling, ngram, self, dlite, "
            "owl, owl-spec, owl-nospec and howl. By default, those up to compressed that can run."
        ),
    ] = None,
    assistant: Annotated[str | None, typer.Option(help="The small model of the set-up assistant.")] = None,
    keep: Annotated[float | None, typer.Option(help="The share that the set-up compressed keeps.")] = None,
    batch_size: Annotated[int, typer.Option(min=1)] = 1,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    top_p: Annotated[float | None, typer.Option(min=0, max=1)] = None,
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
    sweep: Annotated[
        str | None, typer.Option(help="Instead, time a prefill and single passes at these lengths, such as 256,4096.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="For --sweep: timings of each prefill.")] = 3,
    memory: Annotated[bool, typer.Option("--memory", help="Instead, measure each set-up's peak memory.")] = False,
    pass_cost: Annotated[
        bool, typer.Option("--pass-cost", help="Instead, time passes of random weights shaped like Llama-3.1-8B.")
    ] = False,
    contexts: Annotated[str, typer.Option(help="For --pass-cost: cached tokens.")] = "4096,32768,131072",
    nodes: Annotated[
        str | None,
        typer.Option(help="Tokens in a pass: by default 1,8 for --sweep and 1,4,8,16,32,64 for --pass-cost."),
    ] = None,
    layers: Annotated[int, typer.Option(min=1, max=32, help="For --pass-cost: fewer need less memory.")] = 32,
    baselines: Annotated[
        str,
        typer.Option(
            help="For --pass-cost: stock attention to time, and compiled for whole steps with a static cache."
        ),
    ] = "sdpa,flex_attention",
    replay: Annotated[
        Path | None,
        typer.Option(
            help="Instead, replay these chats (JSON Lines of messages) turn by turn through a pipeline. Its set-ups "
            "are ours, ours-no-reuse, stock, stock-fp32, llama.cpp, llama.cpp-lookup, llama.cpp-lookup2 and "
            "llama.cpp-flash. With --json, the same command resumes."
        ),
    ] = None,
    conversations: Annotated[int | None, typer.Option(min=1, help="For --replay: take only the first ones.")] = None,
    quantize: Quantize = None,
) -> None:
    """Time stock generation and llama.cpp against ours, interleaved prompt by prompt, and compare the tokens.

    Example: hf-specprefill bench HuggingFaceTB/SmolLM2-135M-Instruct --max-new-tokens 64 --json results.json
    """
    if pass_cost == (model is not None):
        raise ValueError("give either a model or --pass-cost")
    if pass_cost + (sweep is not None) + memory + (replay is not None) > 1:
        raise ValueError("--pass-cost, --sweep, --memory and --replay exclude each other")
    if replay is None and conversations is not None:
        raise ValueError("--conversations needs --replay")
    if replay is not None and (prompts or lengths or temperature or keep or tree_size or fresh or batch_size > 1):
        raise ValueError("--replay decodes its own prompts greedily, one at a time, with the defaults of enable")
    if min_new_tokens > max_new_tokens:
        raise ValueError("--min-new-tokens may not exceed --max-new-tokens")
    if top_p is not None and not temperature:
        raise ValueError("--top-p needs a --temperature")
    sizes = _numbers("--nodes", nodes or ("1,4,8,16,32,64" if pass_cost else "1,8"), 1024 if pass_cost else 512)
    if pass_cost and quantize:
        raise ValueError("--pass-cost takes no --quantize")
    load = partial(load_model, model or "", dtype, device, quantize=quantize)
    if model is None:
        cached = _numbers("--contexts", contexts, 200_000)
        results = _pass_costs(device, layers, [name for name in baselines.split(",") if name], cached, sizes)
    elif replay is not None:
        saved = None if json_file == Path("-") else json_file
        results = _replay(load, setups, drafter or [], replay, conversations, saved)
    elif sweep is not None:
        results = _sweep(load, setups, _numbers("--sweep", sweep, 200_000), sizes, repeats)
    else:
        from ..evaluation import speed, workloads
        from ..evaluation.setups import parse_setups

        names = None if setups is None else parse_setups(setups)
        batches = workloads.batched(_choose(model, prompts, per_group, lengths, document), batch_size)
        settings = speed.Settings(max_new_tokens, temperature, tree_size, fresh, share_prefill, top_p, min_new_tokens)
        make = partial(_benchmark, load, dtype, device, settings, drafter, assistant, keep)
        results = _peaks(make, names or ["stock", "ours"], batches) if memory else _speeds(make(names), batches)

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


def _choose(model: str, files: list[Path] | None, per_group: int, lengths: str | None, document: Path | None) -> Any:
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
        raise ValueError(f"the set-ups of --replay are {', '.join(NAMES)}, not {unknown[0]!r}")
    if len(drafters) > 1:
        raise ValueError("--replay takes one --drafter")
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
