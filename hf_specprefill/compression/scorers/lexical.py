"""Scores from words alone: BM25 over units and over the passages around them. It costs milliseconds."""

from __future__ import annotations

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import bm25s
import numpy as np
import regex
from bm25s.stopwords import STOPWORDS_EN_PLUS

from ..structure import TextLayout

# bm25s sets its own logger to DEBUG, which would put two lines in the application's log for every prompt.
logging.getLogger("bm25s").setLevel(logging.NOTSET)

STOPWORDS = frozenset(STOPWORDS_EN_PLUS)
_STEM_LETTERS = 4
_UNIT_WEIGHT = 0.3
_MOST_NAMED_ROWS = 8
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"([{_UNSPACED}]+)|([\w--[{_UNSPACED}]]+|\p{{Extended_Pictographic}})", regex.V1)
_PART_OF_NAME = regex.compile(r"\p{Lu}?[\p{Ll}\p{Lo}\p{M}]+|\p{Lu}+(?!\p{Ll})|\d+")
_PLAIN = regex.compile(r"\w+")
_JOINED = regex.compile(r"\w+(?:[.:@-]\w+)+")
_ESCAPE = regex.compile(r"\\u([0-9a-fA-F]{4})|\\[nrt]")


@dataclass(frozen=True)
class Match:
    """For each unit, its terms and its own and its passage's BM25, of which the best is 1.

    `confidence` is the largest share of the question's terms in one passage.
    """

    terms: list[list[str]]
    by_unit: np.ndarray
    by_passage: np.ndarray
    confidence: float

    @property
    def scores(self) -> np.ndarray:
        return self.by_passage + _UNIT_WEIGHT * self.by_unit


def terms(text: str) -> list[str]:
    """Words, parts of identifiers, and word beginnings as stems for any language; character pairs without spaces."""
    text = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else " ", text) if "\\" in text else text
    result = []
    for unspaced, word in _WORD.findall(unicodedata.normalize("NFKC", text)):
        if unspaced:
            result += [*unspaced, *map("".join, pairwise(unspaced))]
        elif word.lower() not in STOPWORDS:
            parts = [word] if word.isalpha() and word[1:].islower() else _PART_OF_NAME.findall(word)
            result.append(word.lower())
            result += [part[:_STEM_LETTERS].lower() + "*" for part in parts if part.isalpha()]
    return result


def bm25(texts: Sequence[list[str]], query: list[str]) -> np.ndarray:
    if not query or not any(texts):
        return np.zeros(len(texts))
    index = bm25s.BM25()
    index.index(texts, show_progress=False)
    return np.asarray(index.get_scores(query), dtype=float)


def passages_of(layout: TextLayout) -> np.ndarray:
    """For each unit, the number of its passage, from zero and without gaps."""
    return np.unique([unit.passage for unit in layout.units], return_inverse=True)[1]


def match(layout: TextLayout, question: str) -> Match:
    units = [terms(layout.text_of(unit)) for unit in layout.units]
    numbers = passages_of(layout)
    members: list[set[int]] = [set() for _ in range(numbers.max() + 1)]
    for index, unit in enumerate(layout.units):
        headers = layout.headers_of(index)
        members[numbers[index]].update([index], headers[-1:] if unit.kind in ("prose", "title") else headers)
    passages = [[term for index in sorted(indices) for term in units[index]] for indices in members]
    query = set(terms(question))
    by_unit, by_passage = (peak_at_one(bm25(texts, sorted(query))) for texts in (units, passages))
    most_matched = max(len(query.intersection(passage)) for passage in passages)
    return Match(units, by_unit, by_passage[numbers], most_matched / max(1, len(query)))


def named_rows(layout: TextLayout, question: str) -> np.ndarray:
    """For each row, line or value, a score of up to 1 if it holds one of the question's words and few others do."""
    asked = _whole_words(question) - STOPWORDS
    rows = [index for index, unit in enumerate(layout.units) if unit.kind != "prose"]
    holders: dict[str, list[int]] = defaultdict(list)
    for index in rows:
        for word in _whole_words(layout.text_of(layout.units[index])) & asked:
            holders[word].append(index)
    scores = np.zeros(len(layout.units))
    for word, indices in sorted(holders.items()):
        if len(indices) <= min(_MOST_NAMED_ROWS, len(rows) // 3):
            named = [
                index for index in indices if layout.units[index].kind != "title" or not _is_heading(layout, index)
            ]
            scores[named] += (1 if word.isalpha() else 2) / len(indices)
    return peak_at_one(scores)


def _is_heading(layout: TextLayout, index: int) -> bool:
    """A title over prose is left to the model, since "list" or "first" may be in any title."""
    following = layout.units[index + 1 : index + 2]
    return not following or following[0].kind in ("prose", "title")


def _whole_words(text: str) -> set[str]:
    """Words and numbers, and also the names that punctuation joins them into, such as `kelp-35` and `notes.txt`."""
    text = unicodedata.normalize("NFKC", text).lower()
    return {*_JOINED.findall(text), *_PLAIN.findall(text)}


def peak_at_one(scores: np.ndarray) -> np.ndarray:
    return scores / scores.max() if scores.max() > 0 else np.zeros(len(scores))
