"""LongBench's and RULER's metrics. Each takes a reply and the gold answers, and gives a score from 0 to 1."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import regex

from ...checks import require

Metric = Callable[[str, Sequence[str]], float]

_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\w--[\p{Han}\p{Hiragana}\p{Katakana}]]+", regex.V1)
_HAN = regex.compile(r"\p{Han}")
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def words(text: str) -> list[str]:
    """Lower-case words; Chinese and Japanese count by character."""
    return _WORD.findall(text.lower())


def _squad_tokens(text: str) -> list[str]:
    return words(text) if _HAN.search(text) else _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _holds(text: str, answer: str) -> bool:
    wanted, found = (" ".join(words(_ARTICLES.sub(" ", part.lower()))) for part in (answer, text))
    return f" {wanted} " in f" {found} " if wanted else answer.strip() in text.split()


def contains(reply: str, answers: Sequence[str]) -> float:
    """Whether the reply holds an answer as whole words, ignoring case, punctuation and articles."""
    return float(any(_holds(reply, answer) for answer in answers))


def recall(reply: str, answers: Sequence[str]) -> float:
    """The share of the answers that the reply holds."""
    return sum(_holds(reply, answer) for answer in answers) / len(answers)


def exact_match(reply: str, answers: Sequence[str]) -> float:
    return float(any(_squad_tokens(reply) == _squad_tokens(answer) for answer in answers))


def f1(reply: str, answers: Sequence[str]) -> float:
    said = Counter(_squad_tokens(reply))
    golds = [Counter(_squad_tokens(answer)) for answer in answers]
    return max(2 * (said & gold).total() / max(1, said.total() + gold.total()) for gold in golds)


def rouge_l(reply: str, answers: Sequence[str]) -> float:
    # The library's own tokenizer drops everything but ASCII.
    scorer = require("rouge_score.rouge_scorer", "eval").RougeScorer(
        ["rougeL"], tokenizer=SimpleNamespace(tokenize=words)
    )
    return max(scorer.score(answer, reply)["rougeL"].fmeasure for answer in answers)


def edit_similarity(reply: str, answers: Sequence[str]) -> float:
    """Of the reply's first line that is not a comment or a fence."""
    code = (line for line in reply.lstrip("\n").split("\n") if not any(mark in line for mark in ("`", "#", "//")))
    line = next(code, "")
    return max(require("rapidfuzz.fuzz", "eval").ratio(line, answer) for answer in answers) / 100


def number_accuracy(reply: str, answers: Sequence[str]) -> float:
    """The share of the reply's numbers that are right."""
    said = re.findall(r"\d+", reply)
    golds = {number for answer in answers for number in re.findall(r"\d+", answer)[:1]}
    return sum(number in golds for number in said) / max(1, len(said))


def class_accuracy(reply: str, answers: Sequence[str], classes: Sequence[str] = ()) -> float:
    """One over the number of classes that the reply names, if the right one is among them."""
    named = [name for name in classes or answers if name in reply]
    shares = (1 / sum(name == answer or name not in answer for name in named) for answer in answers if answer in named)
    return max(shares, default=0.0)


METRICS: dict[str, Metric] = {
    metric.__name__: metric
    for metric in (contains, recall, exact_match, f1, rouge_l, edit_similarity, number_accuracy, class_accuracy)
}
