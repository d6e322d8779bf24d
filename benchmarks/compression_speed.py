"""The timings in docs/compression-results.md. Run one command at a time on an otherwise idle machine."""

import copy
import gzip
import json
import multiprocessing
import random
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specprefill as sp
from hf_specprefill.evaluation.accuracy import generated

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def chat(tokenizer, text):
    turn = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True, return_tensors="pt")


def timed(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


@app.command()
def questions(squad: Path, model: str = SMALL, tokens: int = 2500, keep: float = 0.1):
    """Ten questions on one SQuAD article (gzipped JSON Lines of title, text, qas), against stock prefix caching."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    with gzip.open(squad, "rt") as lines:
        paragraphs = []
        while len(tokenizer.tokenize(document := "\n\n".join(row["text"] for row in paragraphs))) < tokens:
            paragraphs.append(json.loads(next(lines)))
    asked = random.Random(0).sample([pair["question"] for row in paragraphs for pair in row["qas"]], 10)
    prompts = [chat(tokenizer, f"{document}\n\nQuestion: {question}") for question in asked]
    columns = zip(*(prompt.input_ids[0].tolist() for prompt in prompts), strict=False)
    shared = next(place for place, column in enumerate(columns) if len(set(column)) > 1)
    ours, stock = (AutoModelForCausalLM.from_pretrained(model, dtype=dtype) for dtype in ("auto", "float32"))
    compressor = sp.load_compressor(ours, keep=keep)
    start = time.perf_counter()
    with torch.no_grad():
        output = stock(prompts[0].input_ids[:, :shared], use_cache=True, logits_to_keep=1)
    prefill = time.perf_counter() - start
    name, cache = next((name, value) for name, value in output.items() if name != "logits")
    fast, slow = [], []
    for inputs in prompts:
        fast.append(timed(ours.generate, **inputs, max_new_tokens=1, prompt_compressor=compressor))
        slow.append(timed(stock.generate, **inputs, max_new_tokens=1, **{name: copy.deepcopy(cache)}))
    slow[0] += prefill
    for label, times in (("compressed", fast), ("stock fp32, prefix cached", slow)):
        later = statistics.median(times[1:])
        print(f"{label}: first {times[0]:.1f} s, later {later:.2f} s each, all ten {sum(times):.1f} s")
    print(f"the document has {shared} tokens, and the scorer read {compressor.scorer.tokens_read} in all")


@app.command()
def needle(book: Path, model: str = SMALL, tokens: int = 32768, keep: float | None = None, depths: int = 3):
    """Hide a code in a gzipped book, at even depths, and ask for it through generate()."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    target = AutoModelForCausalLM.from_pretrained(model)
    compressor = sp.load_compressor(target, keep=keep)
    paragraphs = tokenizer.decode(tokenizer.encode(gzip.decompress(book.read_bytes()).decode())[:tokens]).split("\n\n")
    for depth in range(depths):
        code, place = random.Random(depth).randrange(10**5, 10**6), len(paragraphs) * (2 * depth + 1) // (2 * depths)
        text = "\n\n".join([*paragraphs[:place], f"The passcode of the cellar is {code}.", *paragraphs[place:]])
        inputs = chat(tokenizer, f"{text}\n\nWhat is the passcode of the cellar?")
        output = target.generate(**inputs, prompt_compressor=compressor, do_sample=False, max_new_tokens=24)
        reply, stats = tokenizer.decode(output[0, inputs.input_ids.shape[1] :]), sp.last_stats(target)
        print(f"{stats.prefilled_tokens} of {stats.prompt_tokens} tokens, found: {str(code) in reply}, {reply!r}")


def _compress_once(tokens, keep):
    compressor = sp.load_compressor(keep=keep)
    count = compressor.scorer.vocabulary.count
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
