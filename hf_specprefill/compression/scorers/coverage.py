"""Scores for when there is nothing to look for: the most typical unit of each stretch of the text."""

from __future__ import annotations

import math
import re
from collections import Counter

import numpy as np

from ..structure import Layout
from .lexical import peak_at_one, terms

# Titles and delimiters take some of the room that a stretch's unit leaves.
_ROOM_FOR_EACH_UNIT = 1.4
_GOLDEN_RATIO = (5**0.5 - 1) / 2

_ASKS_FOR_SUMMARY = re.compile(
    r"\bsummari[sz]e\b|\bsum (?:\w+ )?up\b|\btl;?dr\b|^\W*summary\b|\b(?:main|key) (?:points|ideas|themes|takeaways)\b"
    r"|\b(?:write|give|provide|make|produce|create|need|want)\b[^.?!]{0,40}\b(?:summary|overview|synopsis|abstract|recap)\b"
    r"|\bwhat is (?:this|the)(?: \w+)? about\b|\brésume[rz]?\b|\bresum(?:e (?:el|la|este|esta)|ir|a o)\b|\briassum"
    r"|\bzusammenfass|\bfassen? .{0,60}zusammen\b|总结|總結|概括|摘要|要約|요약",
    re.IGNORECASE,
)
_NAMES_A_TOPIC = re.compile(r"\b(?:about|regarding|concerning) (?!\d|the (?:text|document|article|story)\b)\w", re.I)


def wants_summary(question: str) -> bool:
    """Whether the question asks for a summary of the whole text, rather than of what it says on one topic."""
    return bool(_ASKS_FOR_SUMMARY.search(question)) and not _NAMES_A_TOPIC.search(question)


def spread_order(count: int) -> np.ndarray:
    """`count` numbers in [0, 1) of which any top few lie at evenly spread indices."""
    return (-np.arange(1, count + 1) * _GOLDEN_RATIO) % 1


def coverage_scores(layout: Layout) -> np.ndarray:
    """Scores that put the best unit of every stretch above the second best of any."""
    sizes = np.array([unit.end - unit.start for unit in layout.units])
    typical_size = (sizes**2).sum() / sizes.sum()
    count = max(1, int(layout.room / (typical_size * _ROOM_FOR_EACH_UNIT)))
    stretches = (np.cumsum(sizes) - sizes) * count // sizes.sum()
    salience = _salience(layout)
    order = np.lexsort((-salience, stretches))
    ranks = np.empty(len(sizes))
    ranks[order] = np.arange(len(sizes)) - np.searchsorted(stretches, stretches[order])
    return 1 / (1 + ranks + spread_order(count)[stretches])


def _salience(layout: Layout) -> np.ndarray:
    """The tf-idf similarity of each unit to the whole text."""
    bags = [set(terms(layout.text_of(unit))) for unit in layout.units]
    holders = Counter(term for bag in bags for term in bag)
    weight = {term: math.log(count) * math.log(len(bags) / count) for term, count in holders.items()}
    similarity = np.array([math.fsum(weight[term] for term in bag) / math.sqrt(len(bag) + 1) for bag in bags])
    return peak_at_one(similarity) - np.array([unit.kind == "title" for unit in layout.units])
