"""Decoding while another process keeps one core busy, against decoding on one thread fewer with nothing else running.

python benchmarks/busy_core.py MODEL
"""

import multiprocessing
import sys
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specprefill as sp
from hf_specprefill.evaluation.machine import hardware
from hf_specprefill.evaluation.workloads import BUILT_IN, encode
from hf_specprefill.kernels.cpu import threads


def spin():
    while True:
        pass


@contextmanager
def busy_core():
    process = multiprocessing.get_context("fork").Process(target=spin)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


@contextmanager
def one_thread_fewer():
    torch.set_num_threads((before := torch.get_num_threads()) - 1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def busy_core_on_all_threads():
    with busy_core(), patch.object(threads._Load, "limit", lambda self, wanted: wanted):
        yield


def main(name):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    sp.enable(model, None, prefix_cache=0)
    model.generate(torch.tensor([[1]]), max_new_tokens=1, assistant_model=sp.load_drafter(model, self_draft=True))
    loads = {"idle": nullcontext, "one thread fewer": one_thread_fewer, "one core busy": busy_core}
    loads["one core busy, on all threads"] = busy_core_on_all_threads
    drafters = {"kernels": lambda: False, "default": lambda: sp.load_drafter(model)}
    drafters["self_draft"] = lambda: sp.load_drafter(model, self_draft=True)
    made = {(drafting, load): make() for drafting, make in drafters.items() for load in loads}
    for drafting in ("default", "self_draft"):  # one such row is enough, and they are slow
        del made[drafting, "one core busy, on all threads"]
    tokens, seconds = defaultdict(int), defaultdict(float)
    for prompt in BUILT_IN:
        inputs = encode([prompt.messages], tokenizer, model)
        for key, drafter in made.items():
            with loads[key[1]]():
                model.generate(**inputs, max_new_tokens=128, do_sample=False, assistant_model=drafter)
            stats = sp.last_stats(model)
            tokens[key] += stats.new_tokens - 1
            seconds[key] += sum(stats.seconds[phase] for phase in ("draft", "verify", "choose"))
    print(f"Tokens a second for {name} on {hardware(model.device)}")
    for key in made:
        print(f"{', '.join(key)}: {tokens[key] / seconds[key]:.1f}")


if __name__ == "__main__":
    main(sys.argv[1])
