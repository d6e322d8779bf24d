"""Summarising benchmark runs, as JSON and as Markdown tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict
from operator import itemgetter
from statistics import fmean, geometric_mean
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from ..kernels.block_layers import Packed
from .machine import hardware, weight_bytes
from .peer import LOOKUPS, Q4_LOOKUPS
from .speed import Run, Settings
from .verdict import verdict

FORMAT, VERSION = "hf_specprefill.bench", 1

_RIVALS = {"speedup": ("stock", "stock-fp32"), "against_llama_cpp": LOOKUPS, "against_llama_cpp_q4_0": Q4_LOOKUPS}

_TABLES = {
    "first_token_seconds": ("Time to first token, s", "{:.2f}"),
    "request_seconds": ("Whole request, s", "{:.2f}"),
    "tokens_per_second": ("Decode, tokens/s", "{:.1f}"),
    "speedup": ("Against the faster stock", "{:.2f}x"),
    "against_llama_cpp": ("Against the fastest llama.cpp", "{:.2f}x"),
    "against_llama_cpp_q4_0": ("Against its fastest in Q4_0", "{:.2f}x"),
    "tokens_per_pass": ("Tokens per pass", "{:.2f}"),
    "draft_milliseconds": ("Drafting, ms per pass", "{:.2f}"),
}

Summary = dict[str, dict[str, dict[str, Any]]]  # group -> set-up -> figure


def header(name: str, version: int, model: PreTrainedModel) -> dict[str, Any]:
    """What every report on a model starts with."""
    return {
        "format": name,
        "format_version": version,
        "model": model.name_or_path,
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantisation": sorted({module.format_name for module in model.modules() if isinstance(module, Packed)}),
        "hardware": hardware(model.device),
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
    }


def title(report: dict[str, Any]) -> str:
    formats = ", ".join([*report.get("quantisation", ()), report["dtype"]])
    return f"{report['model']}, {formats}, on {report['hardware']}"


def build(
    model: PreTrainedModel, settings: Settings, runs: Sequence[Run], bandwidth: float | None = None
) -> dict[str, Any]:
    grouped: dict[str, dict[str, list[Run]]] = {}
    for run in runs:
        grouped.setdefault(run.group, {}).setdefault(run.setup, []).append(run)
    summary = {group: {name: _figures(own) for name, own in setups.items()} for group, setups in grouped.items()}
    for setups in summary.values():
        for ratio, rivals in _RIVALS.items():
            best = max((setups[name]["tokens_per_second"] or 0 for name in rivals if name in setups), default=0)
            for figures in setups.values():
                rate = figures["tokens_per_second"]
                figures[ratio] = rate / best if rate and best else None
    return {
        **header(FORMAT, VERSION, model),
        "settings": asdict(settings),
        "bandwidth": bandwidth,
        "weight_bytes": weight_bytes(model),
        "summary": summary,
        "runs": [asdict(run) for run in runs],
    }


def _figures(runs: Sequence[Run]) -> dict[str, Any]:
    rows = sum(len(run.tokens) for run in runs)
    tokens = sum(len(row) for run in runs for row in run.tokens)
    compared = runs[0].differences is not None
    return {
        "first_token_seconds": fmean(run.first_token_seconds for run in runs),
        "request_seconds": fmean(run.first_token_seconds + run.decode_seconds for run in runs),
        # Each row's first token comes from the prefill.
        "tokens_per_second": (tokens - rows) / sum(run.decode_seconds for run in runs) or None,
        "tokens_per_pass": tokens / sum(run.passes for run in runs),
        "draft_milliseconds": 1000 * sum(run.draft_seconds or 0 for run in runs) / sum(run.passes for run in runs),
        "rows": rows,
        "matching_rows": rows - sum(len(run.differences or ()) for run in runs) if compared else None,
    }


def render(report: dict[str, Any], *, brief: bool = False) -> str:
    """The verdict, and then a table for each figure. A brief report has only those of the two speeds."""
    summary, runs = report["summary"], report["runs"]
    backends = ", ".join(sorted({run["backend"] for run in runs}))
    figures = ("first_token_seconds", "tokens_per_second") if brief else _TABLES
    parts = [
        verdict(report),
        f"{title(report)} ({backends})",
        _limit(report),
        *(_table(summary, figure) for figure in figures),
        *_parity(runs),
        *sorted({f"{run['setup']} fell back: {run['fallback']}" for run in runs if run["fallback"]}),
    ]
    return "\n\n".join(part for part in parts if part)


def _limit(report: dict[str, Any]) -> str:
    if not (rate := report.get("bandwidth")):
        return ""
    size = report["weight_bytes"]
    return (
        f"Memory reads at {rate / 1e9:.1f} GB/s: at most {rate / size:.1f} passes a second over {size / 1e6:,.0f} MB."
    )


def _table(summary: Summary, figure: str) -> str:
    heading, form = _TABLES[figure]
    columns: dict[str, list[float | None]] = {}
    for setups in summary.values():
        for name, figures in setups.items():
            columns.setdefault(name, []).append(figures.get(figure))
    if not any(value for column in columns.values() for value in column):
        return ""

    def line(label: str, cell: Callable[[list[float | None]], float | None]) -> list[str]:
        return [label, *("" if (value := cell(column)) is None else form.format(value) for column in columns.values())]

    lines = [[heading, *columns]]
    lines += [line(group, itemgetter(index)) for index, group in enumerate(summary)]
    if len(summary) > 1:
        lines.append(
            line("geometric mean", lambda column: geometric_mean(filter(None, column)) if any(column) else None)
        )
    return markdown(lines)


def markdown(lines: list[list[str]]) -> str:
    """A table whose first line is its header."""
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in lines)


def _parity(runs: Sequence[dict[str, Any]]) -> list[str]:
    lines = []
    for name, reference in dict.fromkeys((run["setup"], run["compared_with"]) for run in runs if run["compared_with"]):
        own = [run for run in runs if run["setup"] == name]
        rows, differences = sum(len(run["tokens"]) for run in own), [d for run in own for d in run["differences"]]
        line = f"{name}: the same tokens as {reference} in {rows - len(differences)} of {rows} rows"
        if gaps := [difference["gap"] for difference in differences if difference["gap"] is not None]:
            line += f"; at a first difference, {reference}'s two logits were at most {max(gaps):.3g} apart"
        lines.append(line)
    return ["\n".join(lines)]
