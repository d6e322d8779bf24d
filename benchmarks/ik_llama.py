"""A prefill of 512 tokens and passes of one token, against ik_llama.cpp's `llama-bench`, in rounds that alternate.

    python benchmarks/ik_llama.py LLAMA_BENCH GGUF_FILE [--model MODEL] [--rounds 3]

We run the same file, or MODEL if it is given. The peer runs with and without repacking, and its better median counts.
"""

import argparse
import json
import statistics
import subprocess
from collections import defaultdict

import torch

from hf_specprefill.cli.models import load_model
from hf_specprefill.evaluation.machine import hardware
from hf_specprefill.evaluation.sweep import sweep

PROMPT, SHORT_CONTEXT = 512, 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("bench")
parser.add_argument("gguf")
parser.add_argument("--model")
parser.add_argument("--rounds", type=int, default=3)
given = parser.parse_args()
model, rates = load_model(given.model or given.gguf, "auto", "cpu")[0], defaultdict(list)
command = [given.bench, "-m", given.gguf, *f"-t {torch.get_num_threads()} -p {PROMPT} -n 16 -r 1 -o json".split()]
for _ in range(given.rounds):
    *_, report = sweep(model, [], [SHORT_CONTEXT, PROMPT], [1], 1)
    prefill, step = report["prefills"][1], report["passes"][0]
    rates["prefill", "ours"].append(prefill["tokens_per_second"]["ours"])
    rates["prefill", "limit"].append(prefill["flops"]["ours"] / prefill["flops"]["peak"])
    rates["one token", "ours"].append(1 / step["seconds"]["ours"])
    rates["one token", "limit"].append(step["least_seconds"] / step["seconds"]["ours"])
    for repacks in "01":
        for row in json.loads(subprocess.run([*command, "-rtr", repacks], capture_output=True, check=True).stdout):
            rates["prefill" if row["n_prompt"] else "one token", repacks].append(row["avg_ts"])

print(hardware(model.device))
for what in ("prefill", "one token"):
    ours, limit, *peer = (statistics.median(rates[what, side]) for side in ("ours", "limit", "0", "1"))
    print(
        f"{what}: {ours:.1f} tokens a second against {max(peer):.1f}, {ours / max(peer):.2f}x; {limit:.0%} of the limit"
    )
    print("  rounds:", {side: [round(rate, 1) for rate in rates[what, side]] for side in ("ours", "0", "1")})
