"""The time that a warm `generate` call spends outside its passes, and the part of it that the weights' checksum takes.

python benchmarks/call_setup.py TEXT_FILE [MODEL]
"""

import statistics
import sys
import time
import timeit
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specprefill as sp
from hf_specprefill.engine.cache.state import SequenceState
from hf_specprefill.engine.engine import Engine
from hf_specprefill.evaluation.machine import hardware
from hf_specprefill.integration.install import attachment_of

CALLS, ADDED = 31, 4  # for each length of prompt, and the tokens by which each call's prompt is longer


class FirstToken:
    """A streamer that notes when the last thing arrived, which in a call for one token is that token."""

    def put(self, tokens):
        self.time = time.perf_counter()

    def end(self):
        pass


def timed_run(engine, batch, run=Engine.run):
    start = time.perf_counter()
    result = run(engine, batch)
    pass_seconds.append(time.perf_counter() - start)
    return result


def median_seconds(function):
    return statistics.median(timeit.repeat(function, number=1, repeat=CALLS))


name = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-360M-Instruct"
model, tokenizer = sp.enable(AutoModelForCausalLM.from_pretrained(name)), AutoTokenizer.from_pretrained(name)
text = tokenizer(Path(sys.argv[1]).read_text(encoding="utf-8"), return_tensors="pt", verbose=False)["input_ids"]
engine = attachment_of(model).engine.get(model)
gigabytes = sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()]) / 1e9
checksum, one_token = map(median_seconds, (engine.weights.version, lambda: engine.extend(SequenceState(), [0])))
print(f"The checksum of {gigabytes:.2f} GB takes {1e3 * checksum:.1f} ms, which is {gigabytes / checksum:.0f} GB/s.")
print(f"A pass of one token takes {1e3 * one_token:.1f} ms.")

Engine.run, pass_seconds = timed_run, []
print(f"{name} on {hardware(model.device)}: median ms outside the pass")
for length in (256, 1400, 4000):
    before, whole = [], []
    for call in range(1 + CALLS):
        ids, streamer = text[:, : length + ADDED * call], FirstToken()
        mask, start = torch.ones_like(ids), time.perf_counter()
        model.generate(ids, attention_mask=mask, max_new_tokens=1, do_sample=False, streamer=streamer)
        whole.append(time.perf_counter() - start - pass_seconds[-1])
        before.append(streamer.time - start - pass_seconds[-1])
        assert not call or sp.last_stats(model).prefilled_tokens <= ADDED + 1
    setup, total = (1e3 * statistics.median(seconds[1:]) for seconds in (before, whole))
    print(f"{length:5} tokens: {setup:.1f} before the first token, {total:.1f} in the whole call")
