"""The timings of compression in docs/benchmarks.md. Run one command at a time on an otherwise idle machine."""

import gzip
import json
import multiprocessing
import random
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specprefill as sp
from hf_specprefill.evaluation.accuracy import generated

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
SMALL, LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# On the opening of Nowlan's "Armageddon 2419 A.D.". The last three avoid the story's own words.
QUESTIONS = (
    "For which corporation was Rogers working in 1927?",
    "What did the radioactive gas do to the narrator?",
    "What is inertron?",
    "Why did the storyteller lose consciousness underground?",
    "How does the young woman manage such enormous hops?",
    "Which foreign power governs the continent?",
)


def chat(tokenizer, text):
    turn = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True, return_tensors="pt")


def timed(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def opening_of(book: Path, tokenizer: Any, tokens: int) -> str:
    ids = tokenizer.encode(gzip.decompress(book.read_bytes()).decode(), verbose=False)
    return tokenizer.decode(ids[:tokens])


@app.command()
def first_token(book: Path, model: str = LARGE, tokens: int = 4000, keep: float = 0.1, stock_runs: int = 2) -> None:
    """The first token of answers about a gzipped book's opening, with all caches empty, against stock fp32."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompts = [chat(tokenizer, f"{opening_of(book, tokenizer, tokens)}\n\n{question}") for question in QUESTIONS]
    ours, stock = (AutoModelForCausalLM.from_pretrained(model, dtype=dtype) for dtype in ("auto", "float32"))
    compressor = sp.load_compressor(sp.enable(ours), keep=keep)
    for warmed in (ours, stock):
        warmed.generate(**chat(tokenizer, "Hello."), max_new_tokens=1)
    fast, slow = [], []
    for number, inputs in enumerate(prompts):
        compressor.reset()
        sp.clear_cache(ours)
        fast.append(timed(ours.generate, **inputs, max_new_tokens=1, prompt_compressor=compressor))
        stats = sp.last_stats(ours)
        assert stats.fallback is None and stats.reused_tokens == 0
        print(
            f"{fast[-1]:.1f} s, {stats.prefilled_tokens} of {stats.prompt_tokens} tokens ({stats.backend})", flush=True
        )
        # Stock's time does not depend on the question, so a few runs are spread among ours.
        if number in {len(prompts) * (2 * run + 1) // (2 * stock_runs) for run in range(stock_runs)}:
            slow.append(timed(stock.generate, **inputs, max_new_tokens=1))
            print(f"stock fp32: {slow[-1]:.1f} s", flush=True)
    before, now = statistics.mean(slow), statistics.mean(fast)
    print(f"mean {before:.1f} s, now {now:.1f} s: {before / now:.1f}x")


@app.command()
def questions(squad: Path, model: str = SMALL, tokens: int = 2500, keep: float = 0.1):
    """Ten questions on one SQuAD article (gzipped JSON Lines of title, text, qas), against prefix reuse."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    with gzip.open(squad, "rt") as lines:
        paragraphs = []
        while len(tokenizer.tokenize(document := "\n\n".join(row["text"] for row in paragraphs))) < tokens:
            paragraphs.append(json.loads(next(lines)))
    asked = random.Random(0).sample([pair["question"] for row in paragraphs for pair in row["qas"]], 10)
    prompts = [chat(tokenizer, f"{document}\n\nQuestion: {question}") for question in asked]
    whole, shortened = (sp.enable(AutoModelForCausalLM.from_pretrained(model)) for _ in range(2))
    compressor = sp.load_compressor(shortened, keep=keep)
    for warmed in (whole, shortened):
        warmed.generate(**chat(tokenizer, "Hello."), max_new_tokens=1)
    compressed, reused = [], []
    for inputs in prompts:
        compressed.append(timed(shortened.generate, **inputs, max_new_tokens=1, prompt_compressor=compressor))
        reused.append(timed(whole.generate, **inputs, max_new_tokens=1))
    for label, times in (("compressed", compressed), ("prefix reuse", reused)):
        later = statistics.median(times[1:])
        print(f"{label}: first {times[0]:.1f} s, later {later:.2f} s each, all ten {sum(times):.1f} s")
    print(f"the last question reused {sp.last_stats(whole).reused_tokens} tokens")


@app.command()
def needle(book: Path, model: str = SMALL, tokens: int = 32768, keep: float | None = None, depths: int = 3):
    """Hide a code in a gzipped book, at even depths, and ask for it through generate()."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    target = AutoModelForCausalLM.from_pretrained(model)
    compressor = sp.load_compressor(target, keep=keep)
    paragraphs = opening_of(book, tokenizer, tokens).split("\n\n")
    for depth in range(depths):
        code, place = random.Random(depth).randrange(10**5, 10**6), len(paragraphs) * (2 * depth + 1) // (2 * depths)
        text = "\n\n".join([*paragraphs[:place], f"The passcode of the cellar is {code}.", *paragraphs[place:]])
        inputs = chat(tokenizer, f"{text}\n\nWhat is the passcode of the cellar?")
        output = target.generate(**inputs, prompt_compressor=compressor, do_sample=False, max_new_tokens=24)
        reply, stats = tokenizer.decode(output[0, inputs.input_ids.shape[1] :]), sp.last_stats(target)
        print(f"{stats.prefilled_tokens} of {stats.prompt_tokens} tokens, found: {str(code) in reply}, {reply!r}")


def _compress_once(tokens, keep):
    compressor = sp.load_compressor(keep=keep)
    count = compressor.count_tokens
    (example,) = generated.generate("needle", 1, tokens, count)
    seconds = timed(compressor.compress, example.context, example.question)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    cached = compressor.scorer.cache.nbytes / 2**20
    read = compressor.scorer.tokens_read
    return f"{tokens} tokens: {seconds:.1f} s, read {read}, peak {peak:.0f} MiB, cache {cached:.0f} MiB"


@app.command()
def scaling(tokens: list[int], keep: float = 0.1):
    """The time and peak memory (Linux) of compress(), each length in a process of its own."""
    for length in tokens:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(_compress_once, length, keep).result())


if __name__ == "__main__":
    app()
