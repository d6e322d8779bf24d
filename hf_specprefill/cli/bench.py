"""`hf-specprefill bench`: a verdict in about a minute, and the way to its subcommands."""

from __future__ import annotations

import inspect
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from . import bench_modes as modes
from .models import Device, Dtype, Quantize, Temperature, load_model

_OF_THE_VERDICT = {"model", "seconds", "prompts", "drafter", "temperature", "dtype", "device", "quantize"}


class WithModes(TyperCommand):
    """A command that takes a model or a subcommand. Its help leaves out the flags that belong to the subcommands."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._modes = typer.main.get_group(modes.app).commands
        for parameter in self.params:
            vars(parameter)["hidden"] = parameter.name not in _OF_THE_VERDICT

    def make_context(self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any) -> Any:
        if args and args[0] in self._modes and not Path(args[0], "config.json").exists():  # else it is a model's folder
            return self._modes[args[0]].make_context(f"{info_name} {args[0]}", args[1:], parent, **extra)
        return super().make_context(info_name, args, parent, **extra)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Subcommands, each with a --help of its own"):
            formatter.write_dl([(name, mode.get_short_help_str(120)) for name, mode in self._modes.items()])


def command(
    context: typer.Context,
    model: Annotated[
        str | None, typer.Argument(help="A causal language model: a Hub name, a folder or a .gguf file.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=1, help="About how long to take, once the model is loaded.")] = 50,
    prompts: modes.Prompts = None,
    drafter: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A saved drafter to use: a folder or Hub name.")
    ] = None,
    temperature: Temperature = 0.0,
    dtype: Dtype = "auto",
    device: Device = None,
    quantize: Quantize = None,
    # Each of these flags runs the subcommand that has it.
    per_group: modes.PerGroup = 3,
    max_new_tokens: modes.NewTokens = 128,
    min_new_tokens: modes.FewestTokens = 0,
    setups: modes.Setups = None,
    assistant: modes.Assistant = None,
    keep: modes.Keep = None,
    batch_size: modes.BatchSize = 1,
    top_p: modes.TopP = None,
    tree_size: modes.TreeSize = None,
    fresh: modes.Fresh = False,
    json_file: modes.JsonFile = None,
    lengths: modes.Lengths = None,
    document: modes.Document = None,
    share_prefill: modes.SharePrefill = False,
    sweep: str | None = None,
    repeats: modes.Repeats = 3,
    memory: Annotated[bool, typer.Option("--memory")] = False,
    pass_cost: Annotated[bool, typer.Option("--pass-cost")] = False,
    contexts: modes.Contexts = "4096,32768,131072",
    nodes: str | None = None,
    layers: modes.Layers = 32,
    baselines: modes.Baselines = "sdpa,flex_attention",
    replay: Path | None = None,
    conversations: modes.Conversations = None,
) -> None:
    """Say how much faster a model gets, in about a minute.

    It times stock generate against ours on a few prompts, and tries the settings that might be faster still. Ctrl-C
    prints the results so far.

    \b
    Example: hf-specprefill bench HuggingFaceTB/SmolLM2-360M-Instruct
    """
    values = dict(locals())
    given = {name for name in context.params if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"}
    if pass_cost == (model is not None):
        raise ValueError("give either a model, or a subcommand such as pass-cost")
    if model is not None and given <= _OF_THE_VERDICT:
        chosen = modes.choose_prompts(model, prompts, per_group)
        loaded, tokenizer = load_model(model, dtype, device, quantize=quantize)
        return modes.show(_verdicts(loaded, tokenizer, chosen, seconds, temperature, drafter), None)
    if "seconds" in given:
        raise ValueError(f"--seconds does not go with --{min(given - _OF_THE_VERDICT).replace('_', '-')}")
    if pass_cost + (sweep is not None) + memory + (replay is not None) > 1:
        raise ValueError("--pass-cost, --sweep, --memory and --replay exclude each other")
    if replay is None and conversations is not None:
        raise ValueError("--conversations needs --replay")
    if replay is not None and (prompts or lengths or temperature or keep or tree_size or fresh or batch_size > 1):
        raise ValueError("--replay decodes its own prompts greedily, one at a time, with the defaults of enable")
    if pass_cost and quantize:
        raise ValueError("--pass-cost takes no --quantize")
    mode: Any = modes.pass_cost if pass_cost else modes.compare
    if replay is not None:
        mode, values["chats"] = modes.replay, replay
    elif sweep is not None:
        mode, values["lengths"] = modes.sweep, sweep
    mode(**{name: values[name] for name in inspect.signature(mode).parameters if values[name] is not None})


def _verdicts(
    model: Any, tokenizer: Any, prompts: list[Any], seconds: float, temperature: float, drafters: list[str] | None
) -> modes.Results:
    from tqdm import tqdm

    from ..evaluation import quick, speed_report

    start, runs = time.monotonic(), []
    benchmark = quick.QuickBenchmark(model, tokenizer, temperature, drafters)
    measured = benchmark.within(seconds - (time.monotonic() - start), prompts)
    for new in tqdm(measured, total=len(prompts), unit="prompt", leave=False, disable=None):
        runs += new
        report = speed_report.build(model, benchmark.settings, runs)
        yield report, speed_report.render(report, brief=True)
