"""Measures what `kv_format="q8_0"` costs in accuracy on a long text, and how long the text takes to read.

python benchmarks/kv_format_quality.py MODEL TEXT [--length 32000]

Numbers are planted in the text, and each is asked for. A number is found if greedy decoding would give every digit, and
completed if it would give the rest after the first three. A small model seldom finds one among so many.
The divergence from the exact reading is taken over the last tokens of the text, and over the right answers.
"""

import argparse
import random
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_specprefill.engine.cache.state import SequenceState
from hf_specprefill.engine.engine import Engine
from hf_specprefill.engine.passes import Pass
from hf_specprefill.evaluation.divergence import divergence
from hf_specprefill.evaluation.machine import hardware
from hf_specprefill.kernels.buffers import KvFormat

COMPARED = 256  # the last tokens of the text
NAMES = """
anchor badger candle dolphin engine falcon garden hammer island jacket kettle lantern mirror needle orchard pepper
quarry rabbit saddle tunnel umbrella violin walnut yogurt zebra barrel cactus desert emerald feather glacier harbor
igloo jungle kitten lemon magnet napkin oyster pillow
""".split()  # noqa: SIM905


class Haystack(NamedTuple):
    tokens: list[int]
    questions: list[tuple[list[int], list[int]]]
    """The tokens that follow the text up to each answer, and those of the answer."""


class Reading(NamedTuple):
    seconds: float
    megabytes: float
    is_right: list[list[bool]]
    """For each token of each answer, whether it is the likeliest after the right ones before it."""
    text_logits: Tensor
    answer_logits: Tensor


def haystack(tokenizer: Any, text: str, length: int) -> Haystack:
    def encode(piece: str) -> list[int]:
        return tokenizer.encode(piece, add_special_tokens=False, verbose=False)

    chat = tokenizer.apply_chat_template([{"role": "user", "content": "@"}], add_generation_prompt=True, tokenize=False)
    (opening, closing), generator = chat.split("@"), random.Random(0)
    tokens, questions, paragraphs = encode(opening), [], iter(text.split("\n\n"))
    for index, name in enumerate(NAMES):
        while len(tokens) < (index + 0.5) / len(NAMES) * (length - 2 * COMPARED):
            tokens += encode(" ".join(next(paragraphs).split()) + "\n\n")
        statement, number = f"The special magic number for {name} is:", f" {generator.randrange(10**6, 10**7)}"
        tokens += encode(f"{statement}{number}.\n\n")
        questions.append(
            (encode(f"\n\nWhat is the special magic number for {name}?{closing}{statement}"), encode(number))
        )
    while len(tokens) < length:
        tokens += encode(" ".join(next(paragraphs).split()) + "\n\n")
    return Haystack(tokens[:length], questions)


def read(model: Any, text: Haystack, kv_format: KvFormat | None) -> Reading:
    engine, state, length = Engine(model, kv_format=kv_format), SequenceState(), len(text.tokens)

    def logits_of(tokens: list[int], n_wanted: int) -> Tensor:
        batch = Pass(is_prefill=True)
        batch.add_chain(state, tokens, n_wanted=n_wanted)
        return engine.run(batch).logits

    start = time.perf_counter()
    text_logits = logits_of(text.tokens, COMPARED)
    seconds = time.perf_counter() - start
    state.commit(range(length))
    answers = [logits_of(question + answer[:-1], len(answer)) for question, answer in text.questions]
    is_right = [
        one.argmax(-1).eq(torch.tensor(answer)).tolist()
        for one, (_, answer) in zip(answers, text.questions, strict=True)
    ]
    return Reading(seconds, state.token_bytes * length / 1e6, is_right, text_logits, torch.cat(answers))


def table_row(name: str, reading: Reading, exact: Reading, n_given: int) -> str:
    cells = [
        name,
        f"{reading.seconds:.0f} s, {exact.seconds / reading.seconds:.2f}x",
        f"{reading.megabytes:.0f} MB",
        f"{sum(map(all, reading.is_right))} of {len(NAMES)}",
        f"{sum(all(one[n_given:]) for one in reading.is_right)} of {len(NAMES)}",
        f"{divergence(exact.text_logits, reading.text_logits).mean_kl:.4f}",
        f"{divergence(exact.answer_logits, reading.answer_logits).mean_kl:.4f}",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--length", type=int, default=32_000)
    arguments = parser.parse_args()
    loaded = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    own_tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    n_first = len(own_tokenizer.encode(" 123", add_special_tokens=False))
    planted = haystack(own_tokenizer, arguments.text.read_text(), arguments.length)
    print(hardware(torch.device("cpu")), end="\n\n")
    print(f"| Setting | Prefill | State | Found | Completed | KL, text | KL, answers |\n{'|---' * 7}|")
    print(table_row("exact", reference := read(loaded, planted, None), reference, n_first), flush=True)
    print(table_row("q8_0", read(loaded, planted, "q8_0"), reference, n_first))
