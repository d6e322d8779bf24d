"""RULER's needle, tracking and QA tasks (arXiv 2404.06654), and needles that share no word with their questions.

All lie in one haystack, so the full prompt is read once, and the other tasks' needles are each one's distractors. The
wording is our own.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...textfiles import read_records
from .examples import Example, Style
from .generated import ADJECTIVES, ASK, NOUNS, Count, fill, filler

# A person as a needle names them, and as its question does.
_PEOPLE = """physician doctor, attorney lawyer, sailor mariner, teacher instructor, cook chef, author writer,
thief burglar, soldier warrior, merchant trader, pilot aviator, priest clergyman, singer vocalist, waiter server,
king monarch, student pupil, beggar panhandler"""
_SYNONYMS = [pair.split() for pair in _PEOPLE.split(",")]
MAX_ROWS = len(_SYNONYMS)
_HOPS = 4


class Passage(NamedTuple):
    text: str
    question: str = ""
    answers: tuple[str, ...] = ()


def read_passages(path: Path) -> list[Passage]:
    """Records with a `text`, and a `question` with its `answers`, which may also be the first of SQuAD's `qas`."""
    passages = []
    for place, row in read_records(path):
        try:
            asked: Any = (row.get("qas") or [row])[0]
            answers = [asked["answers"]] if isinstance(asked["answers"], str) else asked["answers"]
            passages.append(Passage(row["text"].strip(), asked["question"].strip(), tuple(map(str.strip, answers))))
        except (AttributeError, LookupError, TypeError):
            raise ValueError(f"{place}: a passage needs a text, a question and answers") from None
    return passages


def generate(rows: int, tokens: int, count: Count, passages: list[Passage]) -> Iterator[Example]:
    """`rows` questions of each task. Without `passages`, the haystack is generated, and there is no QA."""
    rng, rows = random.Random(f"ruler {tokens}"), min(rows, MAX_ROWS)
    questions: list[tuple[str, str, tuple[str, ...]]] = []
    needles: list[list[str]] = []  # each in the order in which it must be hidden
    variables = iter(rng.sample([a + b + c for a in "BCDFGHJKLM" for b in "NPQRSTVWXZ" for c in "BCDFGHJKLM"], 100))
    numbers = map(str, rng.sample(range(10**6, 10**7), 3 * rows))
    for noun, (person, synonym) in zip(rng.sample(NOUNS, rows), rng.sample(_SYNONYMS, rows), strict=True):
        name, code, digits, value = f"{rng.choice(ADJECTIVES)} {noun}", next(numbers), next(numbers), next(numbers)
        chain = [next(variables) for _ in range(1 + _HOPS)]
        needles.append([f"The secret code of the {name} is {code}."])
        needles.append([f"The {person} opens her locker with {digits}."])
        needles.append([f"VAR {one} = {source}." for one, source in zip(chain, [value, *chain], strict=False)])
        questions.append(("needle", f"What is the secret code of the {name}?", (code,)))
        questions.append(("paraphrase", f"Which digits unlock a {synonym}'s cabinet?", (digits,)))
        questions.append(("tracking", f"List all the variables that hold the value {value}.", tuple(chain)))

    room = tokens - sum(count(f"\n\n{sentence}") for needle in needles for sentence in needle)
    shuffled = rng.sample(passages, len(passages))
    texts = (one.text for one in shuffled) if passages else iter(lambda: " ".join(filler(rng) for _ in range(6)), "")
    paragraphs = [[text] for text in fill(texts, room, count)]
    if passages and sum(count(f" {text}") for (text,) in paragraphs) < room:
        raise ValueError(f"the passages do not fill a haystack of {tokens:,} tokens")
    asked = shuffled[: len(paragraphs)]
    questions += [("qa", one.question, one.answers) for one in rng.sample(asked, min(rows, len(asked)))]
    for needle in needles:
        for place, sentence in zip(sorted(rng.choices(range(len(paragraphs)), k=len(needle))), needle, strict=True):
            paragraphs[place].append(sentence)
    context = "\n\n".join(map(" ".join, paragraphs))
    for task, question, answers in sorted(questions, key=lambda question: question[0]):
        style = Style(ASK, "recall", 48) if task == "tracking" else Style(ASK, "contains", 32)
        yield Example(f"ruler-{task}", context, question, answers, style)
