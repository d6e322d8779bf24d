"""Draw the README's picture, with a panel for each run of `hf-specprefill bench compare`. It needs matplotlib.

python benchmarks/plot_speed.py large.json docs/speed.svg
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

from hf_specprefill import saving
from hf_specprefill.evaluation.peer import LOOKUPS, Q4_LOOKUPS
from hf_specprefill.textfiles import read_json

BARS = {
    "stock": (("stock", "stock-fp32"), "#b8c0c9"),
    "llama.cpp f16, plain or with lookup": (tuple(LOOKUPS), "#e0a458"),
    "ours in bf16": (("ours", "default"), "#7fb2e5"),
    "ours in bf16 with self_draft": (("default+self",), "#1660a8"),
    "llama.cpp Q4_0 (lossy)": (tuple(Q4_LOOKUPS), "#f3d9b5"),
    "ours in Q4_0 (lossy)": (("ours-q4_0",), "#9fd3b4"),
}
LABELS = {"mt_bench": "MT-Bench", "qa": "QA", "rag": "RAG", "math_reasoning": "Maths", "summarization": "Summaries"}
LABELS |= {"canitedit": "Code edits", "taubench": "tau-bench"}


def draw(axes, report):
    summary = report["summary"]
    places = np.arange(len(summary))
    for offset, (label, (setups, colour)) in enumerate(BARS.items()):
        rates = [
            [own["tokens_per_second"] for name, own in group.items() if name in setups] for group in summary.values()
        ]
        if all(rates):
            bars = axes.bar(places + 0.15 * (offset - 2.5), [*map(max, rates)], 0.14, label=label, color=colour)
            axes.bar_label(bars, fmt="%.0f", fontsize=6)
    axes.set_xticks(places, [LABELS.get(group, group.capitalize()) for group in summary])
    axes.set(ylabel="tokens a second", title=f"{report['model'].rpartition('/')[2]} on {report['hardware']}")
    axes.spines[["top", "right"]].set_visible(False)


def main(sources, destination):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure, panels = plt.subplots(len(sources), figsize=(8, 3.2 * len(sources)), layout="constrained", squeeze=False)
    for axes, source in zip(panels[:, 0], sources, strict=True):
        draw(axes, read_json(source))
    panels[0, 0].legend(frameon=False, loc="upper left", ncols=2, fontsize=8)
    with saving.replacing(destination) as temporary:
        figure.savefig(temporary, format=destination.rpartition(".")[2], metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1:-1], sys.argv[-1])
