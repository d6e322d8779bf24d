"""Peak memory: each set-up loads the model and answers the prompts in a process of its own."""

from __future__ import annotations

import multiprocessing
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from .peer import PEERS
from .setups import STOCK
from .speed import Benchmark
from .speed_report import header, markdown, title
from .workloads import Prompt

FORMAT, VERSION = "hf_specprefill.memory", 1


def peaks(
    make: Callable[[list[str]], Benchmark], setups: Sequence[str], batches: Sequence[Sequence[Prompt]]
) -> Iterator[dict[str, Any]]:
    """The report, again after each set-up. `make` builds a benchmark of some set-ups in the new process."""
    if copying := [name for name in setups if name in (*PEERS, *STOCK, "ours-q4_0") and name != "stock"]:
        raise ValueError(f"--memory leaves out {copying[0]}, whose process would hold the model twice")
    measured = {}
    for name in setups:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                report, measured[name] = pool.submit(_answer, make, name, batches).result()
            except BrokenProcessPool:
                raise ValueError(f"the process of the set-up {name} was killed, perhaps for lack of memory") from None
        yield {**report, "peak_bytes": measured}


def _answer(
    make: Callable[[list[str]], Benchmark], name: str, batches: Sequence[Sequence[Prompt]]
) -> tuple[dict[str, Any], int]:
    benchmark = make([name])
    longest = max((run.prompt_tokens for batch in batches for run in benchmark.measure(batch)), default=0)
    report = {**header(FORMAT, VERSION, benchmark.model), "settings": asdict(benchmark.settings)}
    return {**report, "longest_prompt": longest}, _peak(benchmark.model.device)


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # On Linux, getrusage would include the peak of the process that started this one.
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
    if sys.platform != "darwin":
        raise ValueError("--memory needs Linux, macOS or a CUDA device")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def render(report: dict[str, Any]) -> str:
    peak = report["peak_bytes"]
    lines = [[f"Peak memory, up to {report['longest_prompt']:,} tokens of prompt", "MB", "against stock"]]
    for name, size in peak.items():
        lines.append([name, f"{size / 1e6:,.0f}", f"{size / peak['stock']:.2f}x" if "stock" in peak else ""])
    return f"{title(report)}\n\n{markdown(lines)}"
