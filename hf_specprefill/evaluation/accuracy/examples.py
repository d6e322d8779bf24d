"""An example to answer, and reading examples in LongBench's format."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from ...compression.options import check_text
from ...textfiles import read_records
from .metrics import class_accuracy, metric_named


@dataclass(frozen=True)
class Style:
    """How a task is asked and scored. Without `chat`, the model continues the bare text."""

    prompt: str = "{context}\n\nAnswer briefly, from the text above.\nQuestion: {question}"
    metric: str = "f1"
    new_tokens: int = 48
    chat: bool = True
    first_line: bool = False


@dataclass(frozen=True)
class Example:
    task: str
    context: str
    question: str
    answers: tuple[str, ...]
    style: Style = Style()
    classes: tuple[str, ...] = ()
    steps: tuple[str, ...] = ()  # the answer to each step of a question that has several

    @property
    def id(self) -> str:
        """A digest of everything that decides the result."""
        fields = astuple(self) if self.steps else astuple(self)[:-1]  # as saved runs from before `steps` have it
        return hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:16]

    def prompt(self, context: str) -> str:
        return self.style.prompt.format(context=context, question=self.question)

    def scored_by(self, metric: str) -> Example:
        return replace(self, style=replace(self.style, metric=metric))

    def score(self, reply: str) -> float:
        if self.style.first_line:
            reply = reply.lstrip("\n").partition("\n")[0]
        if self.style.metric == "class_accuracy":
            return class_accuracy(reply, self.answers, self.classes)
        return metric_named(self.style.metric)(reply, self.answers)


_FEW_SHOT = "{context}\n{question}"
# Metrics and reply lengths are LongBench's; the wording of the prompts is ours.
_STYLES = {
    ("narrativeqa", "qasper"): Style(new_tokens=128),
    ("multifieldqa_en", "multifieldqa_zh"): Style(new_tokens=64),
    ("hotpotqa", "2wikimqa", "musique"): Style(new_tokens=32),
    ("dureader",): Style(metric="rouge_l", new_tokens=128),
    ("qmsum",): Style("{context}\n\n{question}", "rouge_l", 512),
    ("gov_report", "multi_news", "vcsum"): Style("{context}\n\nSummarize the text above in one page.", "rouge_l", 512),
    ("triviaqa",): Style(_FEW_SHOT, "f1", 32, chat=False, first_line=True),
    ("samsum",): Style(_FEW_SHOT, "rouge_l", 128, chat=False, first_line=True),
    ("trec", "lsht"): Style(_FEW_SHOT, "class_accuracy", 64, chat=False, first_line=True),
    ("passage_count",): Style(
        "{context}\n\nHow many different paragraphs are above? Give a number.", "number_accuracy", 32
    ),
    ("passage_retrieval_en", "passage_retrieval_zh"): Style(
        "{context}\n\nAbstract: {question}\n\nWhich paragraph is the abstract of? Give its number.",
        "number_accuracy",
        32,
    ),
    ("lcc", "repobench-p"): Style("{context}{question}", "edit_similarity", 64, chat=False),
}


def read_examples(path: Path) -> Iterator[Example]:
    """Rows with `context`, `input` and `answers`. A `dataset` that is not one of LongBench's is scored as QA."""
    for place, row in read_records(path):
        try:
            yield _example(row, path.name.partition(".")[0])
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None


def _example(row: Any, default_task: str) -> Example:
    if not isinstance(row, dict) or not {"context", "input", "answers"} <= row.keys():
        raise ValueError("a row must be an object with context, input and answers")
    question = "" if row["input"] is None else row["input"]
    check_text("context", row["context"])
    check_text("input", question)
    answers, classes = _strings("answers", row["answers"]), _strings("all_classes", row.get("all_classes") or [])
    if not answers:
        raise ValueError("answers is empty")
    task = str(row.get("dataset") or default_task)
    style = next((style for names, style in _STYLES.items() if task.removesuffix("_e") in names), Style())
    return Example(
        task, row["context"], question, answers, style, classes, _strings("step_answers", row.get("step_answers") or [])
    )


def _strings(name: str, value: Any) -> tuple[str, ...]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | int | float) for item in values):
        raise ValueError(f"{name} must be a list of strings")
    return tuple(map(str, values))
