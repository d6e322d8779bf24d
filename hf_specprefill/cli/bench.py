"""`hf-specprefill bench`: a verdict in about a minute, and the way to its subcommands."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from . import bench_modes as modes
from .models import Device, Dtype, Model, Quantize, Temperature, load_model

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PER_GROUP = 3


class WithModes(TyperCommand):
    """A command that takes a model or a subcommand."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._modes = typer.main.get_group(modes.app).commands

    def make_context(self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any) -> Any:
        if args and args[0] in self._modes and not Path(args[0], "config.json").exists():  # else it is a model's folder
            return self._modes[args[0]].make_context(f"{info_name} {args[0]}", args[1:], parent, **extra)
        return super().make_context(info_name, args, parent, **extra)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Subcommands, each with a --help of its own"):
            formatter.write_dl([(name, mode.get_short_help_str(120)) for name, mode in self._modes.items()])


def command(
    model: Model,
    seconds: Annotated[float, typer.Option(min=1, help="About how long to take, once the model is loaded.")] = 50,
    prompts: modes.Prompts = None,
    drafter: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A saved drafter to use: a folder or Hub name.")
    ] = None,
    temperature: Temperature = 0.0,
    dtype: Dtype = "auto",
    device: Device = None,
    quantize: Quantize = None,
) -> None:
    """Say how much faster a model gets, in about a minute.

    It times stock generate against ours on a few prompts, and tries the settings that might be faster still. Ctrl-C
    prints the results so far.

    \b
    Example: hf-specprefill bench HuggingFaceTB/SmolLM2-360M-Instruct
    """
    chosen = modes.choose_prompts(model, prompts, _PER_GROUP)
    loaded, tokenizer = load_model(model, dtype, device, quantize=quantize)
    modes.show(_verdicts(loaded, tokenizer, chosen, seconds, temperature, drafter), None)


def _verdicts(
    model: PreTrainedModel,
    tokenizer: Any,
    prompts: list[Any],
    seconds: float,
    temperature: float,
    drafters: list[str] | None,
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
