"""Calls from eight threads against the same calls in turn and as one batch, and calls beside a long prompt.

    python benchmarks/threads.py MODEL PROMPT_FILE LONG_TEXT_FILE [ROUNDS]

Each round takes eight new prompts, and runs them in every way. No way finds what another has left.
"""

import os
import signal
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specprefill as sp
from hf_specprefill.evaluation.machine import hardware
from hf_specprefill.evaluation.workloads import BUILT_IN, encode, read_prompts, spread
from hf_specprefill.textfiles import read_text

THREADS, NEW_TOKENS, LONGEST_PROMPT, LONG_PROMPT = 8, 128, 256, 6000


def compare_ways(model, tokenizer, chats, rounds):
    def answer(*chats):
        inputs = encode(chats, tokenizer, model)
        output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        rows, stats = output[:, inputs["input_ids"].shape[1] :].tolist(), sp.last_stats(model)
        passes.append((stats.shared_passes, stats.target_passes - 1))
        return [row[: len(proposers)] for row, proposers in zip(rows, stats.proposers, strict=True)]

    def in_threads(chats):
        with ThreadPoolExecutor(THREADS) as pool:
            return [row for (row,) in pool.map(answer, chats)]

    ways = {"in turn": lambda chats: [answer(chat)[0] for chat in chats], "threads": in_threads}
    ways["one batch"] = lambda chats: answer(*chats)
    drafters, totals = {name: sp.load_drafter(model) for name in ways}, dict.fromkeys(ways, 0.0)
    for index in range(rounds):
        answers, seconds, own = [], {}, chats[THREADS * index : THREADS * (index + 1)]
        for name in [*ways][index % 3 :] + [*ways][: index % 3]:
            sp.enable(model, drafters[name])
            passes, start = [], time.perf_counter()
            answers.append(ways[name](own))
            seconds[name] = time.perf_counter() - start
            totals[name] += seconds[name]
            if name == "threads":
                shared, n_passes = map(sum, zip(*passes, strict=True))
        assert answers[0] == answers[1] == answers[2], "the answers differ"
        n_tokens = sum(map(len, answers[0]))
        speeds = ", ".join(f"{name} {n_tokens / seconds[name]:.1f}" for name in ways)
        print(
            f"{n_tokens} tokens; a second: {speeds}; {shared} of the threads' {n_passes} passes were shared", flush=True
        )
    print(*(f"Threads are {totals[name] / totals['threads']:.2f}x {name}." for name in ("in turn", "one batch")))


def beside_a_long_prompt(model, tokenizer, text):
    long = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"][:, :LONG_PROMPT]

    def seconds_for(**inputs):
        start = time.perf_counter()
        model.generate(**inputs, do_sample=False)
        return time.perf_counter() - start

    sp.enable(model)
    alone = seconds_for(input_ids=long, max_new_tokens=1)
    sp.enable(model)
    with ThreadPoolExecutor(1) as pool:
        reading, waits = pool.submit(seconds_for, input_ids=long, max_new_tokens=1), []
        for prompt in BUILT_IN[:3]:
            time.sleep(alone / 6)
            waits.append(seconds_for(**encode([prompt.messages], tokenizer, model), max_new_tokens=32))
            assert not reading.done()
        print(f"{long.shape[1]:,} tokens are read in {alone:.1f} s alone, and in {reading.result():.1f} s beside three")
    print("calls for 32 tokens, which take", ", ".join(f"{seconds:.1f}" for seconds in waits), "s.", flush=True)

    sp.enable(model)
    delays = []
    for delay in (alone / n for n in (6, 7, 8, 9, 10)):  # each call goes on from what the last has kept
        sent = time.perf_counter() + delay
        (timer := threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))).start()
        try:
            seconds_for(input_ids=long, max_new_tokens=1)
        except KeyboardInterrupt:
            delays.append(time.perf_counter() - sent)
        timer.cancel()
    print(f"Ctrl-C stops the reading after a median of {statistics.median(delays):.2f} s, at most {max(delays):.2f} s.")


def main(name, prompt_file, text_file, rounds="3"):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    prompts = read_prompts(Path(prompt_file))
    short = [one for one in prompts if len(tokenizer.encode(one.messages[-1]["content"])) <= LONGEST_PROMPT]
    chats = [prompt.messages for prompt in spread(short, THREADS * int(rounds))]
    print(f"{name} on {hardware(model.device)}")
    sp.enable(model).generate(torch.tensor([[1] * 64]), max_new_tokens=8)
    compare_ways(model, tokenizer, chats, int(rounds))
    beside_a_long_prompt(model, tokenizer, read_text(Path(text_file)))


if __name__ == "__main__":
    main(*sys.argv[1:])
