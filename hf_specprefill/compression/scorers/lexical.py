"""Scores from words alone: BM25 over units and over the passages around them. It costs milliseconds."""

from __future__ import annotations

import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import bm25s
import numpy as np
import regex
from bm25s.stopwords import STOPWORDS_EN_PLUS

from ..structure import Layout

# bm25s sets its own logger to DEBUG, which would put two lines in the application's log for every prompt.
logging.getLogger("bm25s").setLevel(logging.NOTSET)

_STOPWORDS = frozenset(STOPWORDS_EN_PLUS)
_STEM_LETTERS = 4
_OWN_WEIGHT = 0.3
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"([{_UNSPACED}]+)|([\w--[{_UNSPACED}]]+|\p{{Extended_Pictographic}})", regex.V1)
_PART_OF_NAME = regex.compile(r"\p{Lu}?[\p{Ll}\p{Lo}\p{M}]+|\p{Lu}+(?!\p{Ll})|\d+")
_ESCAPE = regex.compile(r"\\u([0-9a-fA-F]{4})|\\[nrt]")


@dataclass(frozen=True)
class Match:
    """A score for each unit, mostly its passage's, and the largest share of the question's terms in one passage."""

    scores: np.ndarray
    confidence: float


def terms(text: str) -> list[str]:
    """Words, parts of identifiers, and word beginnings as stems for any language; character pairs without spaces."""
    text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else " ", text) if "\\" in text else text
    found = []
    for unspaced, word in _WORD.findall(unicodedata.normalize("NFKC", text)):
        if unspaced:
            found += [*unspaced, *map("".join, pairwise(unspaced))]
        elif word.lower() not in _STOPWORDS:
            parts = [word] if word.isalpha() and word[1:].islower() else _PART_OF_NAME.findall(word)
            found.append(word.lower())
            found += [part[:_STEM_LETTERS].lower() + "*" for part in parts if part.isalpha()]
    return found


def bm25(texts: Sequence[list[str]], query: list[str]) -> np.ndarray:
    if not query or not any(texts):
        return np.zeros(len(texts))
    index = bm25s.BM25()
    index.index(texts, show_progress=False)
    return np.asarray(index.get_scores(query), dtype=float)


def passages_of(layout: Layout) -> np.ndarray:
    """For each unit, the number of its passage, from zero and without gaps."""
    return np.unique([unit.passage for unit in layout.units], return_inverse=True)[1]


def match(layout: Layout, question: str) -> Match:
    own = [terms(layout.text_of(unit)) for unit in layout.units]
    numbers = passages_of(layout)
    members: list[set[int]] = [set() for _ in range(numbers.max() + 1)]
    for index, unit in enumerate(layout.units):
        members[numbers[index]].update([index], (need for need in unit.needs if layout.units[need].kind == "title"))
    passages = [[term for index in sorted(indices) for term in own[index]] for indices in members]
    query = set(terms(question))
    by_unit, by_passage = (peak_at_one(bm25(texts, sorted(query))) for texts in (own, passages))
    found = max(len(query.intersection(passage)) for passage in passages)
    return Match(by_passage[numbers] + _OWN_WEIGHT * by_unit, found / max(1, len(query)))


def peak_at_one(scores: np.ndarray) -> np.ndarray:
    return scores / scores.max() if scores.max() > 0 else np.zeros(len(scores))
