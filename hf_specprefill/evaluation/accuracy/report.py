"""The table of a run: means for each task and method, with 95% intervals."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..speed_report import markdown
from .journal import Result
from .runner import FULL

_Z = 1.96
_RESAMPLES = 2000


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    centre = share + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    scale = 1 + _Z**2 / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def ratio_interval(ours: Sequence[float], full: Sequence[float]) -> tuple[float, float]:
    """For sum(ours) / sum(full), by a bootstrap that keeps each example's pair together."""
    picks = np.random.default_rng(0).integers(len(ours), size=(_RESAMPLES, len(ours)))
    top, bottom = (np.array(values)[picks].sum(1) for values in (ours, full))
    low, high = np.percentile(top[bottom > 0] / bottom[bottom > 0], [2.5, 97.5])
    return float(low), float(high)


def table(results: Sequence[Result]) -> str:
    """Markdown. Several tasks with one metric also get rows for all of them together."""
    groups: dict[tuple[str, str, float], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.task, result.method, result.keep].append(result)
    if len({result.task for result in results}) > 1 and len({result.metric for result in results}) == 1:
        for result in results:
            groups["(all)", result.method, result.keep].append(result)
    full = {result.example: result.correct for result in results if result.method == FULL}
    header = ["task", "method", "keep", "rows", "tokens", "answer kept %"]
    if any(result.reply is not None for result in results):
        header += ["correct %", "% of full", "metric"]
    return markdown([header, *([*key[:2], f"{key[2]:g}", *_cells(group, full)] for key, group in groups.items())])


def _cells(group: list[Result], full: dict[str, float | None]) -> list[str]:
    cells = [str(len(group)), f"{np.mean([r.kept_tokens for r in group]):.0f}", _share([r.kept for r in group])]
    if group[0].reply is None:
        return cells
    correct = [result.correct or 0.0 for result in group]
    reference = [full.get(result.example) or 0.0 for result in group]
    ratio = ""
    if sum(reference) and group[0].method != FULL:
        ratio = _with_interval(sum(correct) / sum(reference), ratio_interval(correct, reference))
    score = 100 * np.mean([result.score or 0.0 for result in group])
    return [*cells, _share(correct), ratio, f"{group[0].metric} {score:.1f}"]


def _share(values: list[float]) -> str:
    mean = sum(values) / len(values)
    return _with_interval(mean, wilson_interval(mean, len(values)))


def _with_interval(value: float, interval: tuple[float, float]) -> str:
    return f"{100 * value:.1f} ({100 * interval[0]:.0f}-{100 * interval[1]:.0f})"
