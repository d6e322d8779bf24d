"""LongBench's and RULER's metrics. Each takes a reply and the gold answers, and gives a score from 0 to 1."""

from __future__ import annotations

import functools
import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import regex

from ...checks import is_number, require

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
    wanted, held = (" ".join(words(_ARTICLES.sub(" ", part.lower()))) for part in (answer, text))
    return f" {wanted} " in f" {held} " if wanted else answer.strip() in text.split()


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


def check_metric(name: str, trust_remote_code: bool) -> None:
    """Refuse a metric that is unknown, that gives no number, or whose code would be downloaded without consent."""
    if name not in METRICS and not trust_remote_code and not _local_script(_source_and_key(name)[0]):
        raise ValueError(
            f"{name!r} is not one of {', '.join(METRICS)}, nor a local metric of the evaluate library; "
            "that library downloads and runs a metric's code, which needs --trust-remote-code"
        )
    if name not in METRICS:
        metric_named(name)("an answer", ["an answer"])


@functools.cache
def metric_named(name: str) -> Metric:
    """One of ours, or `SOURCE[:KEY]` of the evaluate library. Without a key, the first number of its result counts."""
    if name in METRICS:
        return METRICS[name]
    source, key = _source_and_key(name)
    module = require("evaluate", "evaluate").load(_local_script(source) or source)

    def score(reply: str, reference: Any) -> float:
        result = module.compute(predictions=[reply], references=[reference])
        numbers = {label: value for label, value in result.items() if is_number(value, Real)}
        if not numbers or (key and key not in numbers):
            raise ValueError(f"the metric {source} gives no number {key!r}; it gives {', '.join(numbers) or 'none'}")
        return float(numbers[key or next(iter(numbers))])

    formats = module.features if isinstance(module.features, list) else [module.features]
    texts = [one for one in formats if getattr(one.get("predictions"), "dtype", None) == "string"]
    if not texts:
        raise ValueError(f"the metric {source} does not compare texts")
    if any(hasattr(one["references"], "feature") for one in texts):  # it takes several references at once
        return lambda reply, answers: score(reply, list(answers))
    return lambda reply, answers: max(score(reply, answer) for answer in answers)


def _source_and_key(name: str) -> tuple[str, str]:
    source, _, key = name.rpartition(":")
    return (source, key) if source and key and Path(key).name == key and "\\" not in key else (name, "")


def _local_script(source: str) -> str | None:
    """The file that the evaluate library would run for this source. Where there is none, it goes to the Hub."""
    path = Path(source).absolute()
    script = path if path.suffix == ".py" else path / f"{path.name}.py"
    return str(script) if script.is_file() else None
