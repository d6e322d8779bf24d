"""The time of one drafting step in real decoding, where every pass has just emptied the processor's caches.

    python benchmarks/drafting_time.py MODEL LONG_TEXT...

A step is what `seconds["draft"]` counts: keeping the accepted path, learning from it, and growing the next tree.
For the long context, the drafters get 100,000 tokens of the texts before each prompt; the model does not read them.
"""

import statistics
import sys
import time
from collections.abc import Sequence
from itertools import pairwise

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specprefill as sp
from hf_specprefill.decoding.scheduler import Group, Scheduler
from hf_specprefill.drafters import Target
from hf_specprefill.evaluation.workloads import BUILT_IN, encode
from hf_specprefill.textfiles import open_text


class WithHistory(sp.HybridDrafter):
    history: Sequence[int] = ()

    def start(self, prompt: Sequence[int], target: Target) -> list[sp.Source]:
        return super().start([*self.history, *prompt], target)


def main(name: str, *paths: str) -> None:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    history: list[int] = []
    for path in paths:
        with open_text(path) as file:
            history += tokenizer.encode(file.read(), verbose=False)
    totals, step = [], Scheduler.step

    def noted(self: Scheduler, group: Group, requests: Sequence) -> None:
        totals.append(requests[0].stats.seconds.get("draft", 0.0))
        step(self, group, requests)

    Scheduler.step = noted
    for context in (0, 100_000):
        drafter = WithHistory(*sp.load_drafter(model).drafters)
        drafter.history = history[:context]
        start = time.perf_counter()
        sp.SuffixDrafter().start(drafter.history, Target(model.config))
        print(f"{len(drafter.history):,} more tokens of context, indexed in {time.perf_counter() - start:.2f} s")
        for tree_size in (None, 16):
            totals.clear()
            drafter.reset()
            for prompt in BUILT_IN:
                inputs = encode([prompt.messages], tokenizer, model)
                model.generate(**inputs, max_new_tokens=48, assistant_model=drafter, tree_size=tree_size)
            steps = [after - before for before, after in pairwise(totals) if after > before > 0]
            print(f"  tree_size={tree_size}: median {1e3 * statistics.median(steps):.2f} ms over {len(steps)} steps")


if __name__ == "__main__":
    main(*sys.argv[1:])
