"""What a report of the speed benchmark means to a user, in a few sentences."""

from __future__ import annotations

import textwrap
from statistics import geometric_mean
from typing import Any

_NOTABLE = 1.1  # a smaller ratio may be noise
_SETTINGS = {
    "ours-self": "with sp.enable(model, self_draft=True), which gives the same answers and takes more memory",
    "ours-q4_0": 'after sp.quantize(model, "q4_0"), which saves memory but changes the answers',
}


def verdict(report: dict[str, Any]) -> str:
    """It is empty unless the report holds both stock generation and ours, with the trees that users get."""
    ours = [run for run in report["runs"] if run["setup"] == "ours"]
    if ours and all(run["fallback"] for run in ours):
        return textwrap.fill(f"No faster: this model runs stock generate, because {ours[0]['fallback']}.", 100)
    if (speedup := _speedup(report, "ours")) is None or report["settings"]["tree_size"]:
        return ""
    baseline = "stock generate"
    if any(run["setup"] == "stock-fp32" for run in report["runs"]) and report["dtype"] != "float32":
        baseline += f" (in {report['dtype']} or float32, whichever was faster)"
    n_prompts, longest = sum(len(run["tokens"]) for run in ours), report["settings"]["max_new_tokens"]
    sentences = [
        f"{speedup:.1f} times {'faster than' if speedup >= _NOTABLE else 'as fast as'} {baseline}. That is the speed "
        f"at which answers are written, on {n_prompts} prompt{'s' * (n_prompts != 1)} with answers of up to "
        f"{longest} tokens."
    ]
    tried = {name: ratio for name in _SETTINGS if (ratio := _speedup(report, name)) is not None}
    faster = {name: ratio for name, ratio in tried.items() if ratio >= _NOTABLE * speedup}
    sentences += [f"Faster still: {ratio:.1f} times {_SETTINGS[name]}." for name, ratio in faster.items()]
    if tried and not faster:
        sentences.append("None of the other settings that were tried was clearly faster.")
    if not faster.keys() - {"ours-q4_0"}:
        sentences.append(
            "If this model has no head yet, a trained head may add to it: see hf-specprefill train --help."
        )
    return "\n".join(textwrap.fill(sentence, 100, break_on_hyphens=False) for sentence in sentences)


def _speedup(report: dict[str, Any], setup: str) -> float | None:
    ratios = [ratio for group in report["summary"].values() if (ratio := group.get(setup, {}).get("speedup"))]
    return geometric_mean(ratios) if ratios else None
