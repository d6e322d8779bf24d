"""The needle pilot of EHPC (arXiv 2501.12959): finding the attention heads that look at the evidence for an answer.

Each prompt is a page of generated facts, and each question rewords one of them. Other facts on the page share its
subject or its relation, so a head that only matches words, or only looks nearby, scores low.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..hub import public_name
from ..kernels.reference import AttentionRule, attention_rows
from .heads import HeadSet, shape_of
from .passes import Reading
from .reader import Reader

PAGES = 8
_QUESTIONS_A_PAGE = 6
_SUBJECTS_A_PAGE = 4
_FACTS_A_SUBJECT = 5
_HEADS = 8
_LONGEST_ANSWER_START = 24

_SUBJECTS = ("Alder", "Brindle", "Corvane", "Dunmore", "Elwick", "Farrow", "Glenholt", "Harrow", "Ivery", "Kestrel")
_VALUES = {
    "year": [str(year) for year in range(1604, 1990, 17)],
    "number": [str(number) for number in range(120, 990, 37)],
    "person": ["a retired judge", "two brothers", "a ship's surgeon", "the bishop", "a wool merchant", "a blind poet"],
    "thing": ["copper", "salt", "timber", "barley", "marble", "honey", "linen", "coal"],
    "place": ["Norway", "Portugal", "Egypt", "Chile", "Japan", "Canada", "Poland"],
    "month": ["January", "March", "April", "June", "August", "October", "November"],
    "animal": ["heron", "wolf", "stag", "salmon", "falcon", "bear"],
}
_FACTS = (
    ("year", "After a long quarrel over the land, {s} was founded in {v}.", "When was {s} established?"),
    ("year", "Most of the wooden houses of {s} burned down in {v}.", "What year was the great fire in {s}?"),
    ("number", "At the last count, {s} was home to {v} people.", "What is the population of {s}?"),
    ("number", "The tower above {s} rises {v} feet from its base.", "How tall is the tower of {s}?"),
    ("person", "The plans for the bridge at {s} were drawn by {v}.", "Who designed the bridge in {s}?"),
    ("person", "For many years the school in {s} was paid for by {v}.", "who funded the {s} school"),
    ("thing", "Traders from {s} sell mainly {v} to buyers abroad.", "What is the chief export of {s}?"),
    ("thing", "Workers in {s} laid down their tools over a shortage of {v}.", "Why was there a strike in {s}?"),
    ("place", "The first families to settle in {s} had sailed from {v}.", "Where did the settlers of {s} come from?"),
    ("place", "The bells that ring over {s} were cast in {v}.", "where were the bells of {s} made"),
    ("month", "Dancers and musicians fill {s} for a week every {v}.", "When does {s} hold its festival?"),
    ("animal", "In the middle of the banner of {s} stands a white {v}.", "Which creature is on the flag of {s}?"),
)


@dataclass(frozen=True)
class _Needle:
    """A question, the start of its answer up to the missing value, and the characters of the fact that holds it."""

    question: str
    answer_start: str
    start: int
    end: int


def find_heads(reader: Reader, pages: int = PAGES) -> HeadSet:
    """Run the pilot on a model, with a progress bar."""
    shape = shape_of(reader.model)
    mass = np.zeros((2, *shape))
    for text, needles in tqdm(list(_pages(pages)), desc="Finding evaluator heads", unit="page", leave=False):
        mass += _needle_mass(reader, text, needles, shape)
    reader.cache.clear()
    by_last_row = mass[1]
    combined = sum(found / (abs(found).max() or 1) for found in mass)
    layer = int(by_last_row.sum(1).argmax())
    return HeadSet(
        model=public_name(str(reader.model.name_or_path)),
        layers=shape[0],
        heads=shape[1],
        ehpc=[(layer, int(head)) for head in np.argsort(-by_last_row[layer])[:_HEADS]],
        auto=[divmod(int(index), shape[1]) for index in np.argsort(-combined, axis=None)[:_HEADS]],
    )


def _needle_mass(reader: Reader, text: str, needles: list[_Needle], shape: tuple[int, int]) -> np.ndarray:
    """[2, layers, heads]: attention on the needles from the question's rows, and from the row that recalls the value.

    The first is less the attention that each needle gets from the page's other questions.
    """
    ids, places = (found[: reader.text_room(_LONGEST_ANSWER_START)] for found in reader.vocabulary.locate(text))
    is_needle = torch.tensor([[needle.start <= place < needle.end for needle in needles] for place in places]).float()
    on_needle = np.zeros((2, *shape, len(needles), len(needles)))  # [..., question, needle]
    with reader.read(ids, None) as reading:
        for index, needle in enumerate(needles):
            question = reader.question(needle.question)
            tokens = question.tokens + reader.vocabulary.encode_plain(needle.answer_start)[-_LONGEST_ANSWER_START:]
            for layer, weights in _attention_of(reading, tokens).items():
                rows = (weights[..., reader.span_of(ids)] @ is_needle).numpy()
                on_needle[:, layer, : len(rows), index] = rows[:, : question.words].mean(1), rows[:, -1]
    mass = on_needle.trace(axis1=-2, axis2=-1)
    mass[0] -= (on_needle[0].sum((-2, -1)) - mass[0]) / (len(needles) - 1)
    return mass


def _attention_of(reading: Reading, tokens: list[int]) -> dict[int, Tensor]:
    """For each layer, the weights [heads, tokens, keys] of some tokens, which are then forgotten."""
    seen = {}

    def see(layer: int, queries: Tensor, keys: Tensor, rule: AttentionRule) -> None:
        seen[layer] = attention_rows(queries[:, -len(tokens) :], keys, rule, range(len(queries))).cpu()

    reading.extend(tokens, see)
    reading.rewind()
    return seen


def _pages(count: int) -> Iterator[tuple[str, list[_Needle]]]:
    rng = random.Random(0)
    for _ in range(count):
        text, needles = "", []
        facts = [
            (subject, *fact)
            for subject in rng.sample(_SUBJECTS, _SUBJECTS_A_PAGE)
            for fact in rng.sample(_FACTS, _FACTS_A_SUBJECT)
        ]
        for subject, kind, fact, question in rng.sample(facts, len(facts)):
            start = len(text)
            text += fact.format(s=subject, v=rng.choice(_VALUES[kind])) + " "
            answer_start = fact.partition(" {v}")[0].format(s=subject)
            needles.append(_Needle(question.format(s=subject), answer_start, start, len(text) - 1))
        yield text.rstrip(), rng.sample(needles, _QUESTIONS_A_PAGE)
