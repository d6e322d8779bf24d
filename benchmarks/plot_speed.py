"""Draw the README's picture from a run of `hf-specprefill bench --json`. It needs matplotlib.

python benchmarks/plot_speed.py results.json docs/speed.svg
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

from hf_specprefill import hub
from hf_specprefill.textfiles import read_json

BARS = {
    "stock generate, the faster of bf16 and fp32": (("stock", "stock-fp32"), "#9aa5b1"),
    "our kernels": (("kernels",), "#7fb2e5"),
    "our kernels and drafting": (("ours",), "#1660a8"),
}
LABELS = {"mt_bench": "MT-Bench", "qa": "QA", "rag": "RAG", "math_reasoning": "Maths"}


def main(source: str, destination: str) -> None:
    report = read_json(source)
    summary = report["summary"]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    places = np.arange(len(summary))
    for offset, (label, (setups, colour)) in enumerate(BARS.items(), -1):
        rates = [max(group[name]["tokens_per_second"] for name in setups) for group in summary.values()]
        axes.bar_label(axes.bar(places + 0.28 * offset, rates, 0.27, label=label, color=colour), fmt="%.0f")
    names = ["Code edits" if "edit" in group else LABELS.get(group, group.capitalize()) for group in summary]
    axes.set_xticks(places, names)
    axes.set(ylabel="tokens a second", title=f"{report['model'].rpartition('/')[2]} on {report['hardware']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    with hub.replacing(destination) as temporary:
        figure.savefig(temporary, format=destination.rpartition(".")[2], metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
