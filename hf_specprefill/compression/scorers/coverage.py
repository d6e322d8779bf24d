"""Scores for when there is nothing to look for: the most typical unit of each stretch of the text."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from ..structure import TextLayout
from ..structure.json_values import is_container
from .lexical import match, peak_at_one, terms

# Titles and delimiters take some of the room that a stretch's unit leaves.
_ROOM_FOR_EACH_UNIT = 1.4
_FEWEST_LINES = 12
_RARE_SHARE = 0.05
_MOST_CODES = 6
_SUBJECT_WEIGHT = 2.0
_GOLDEN_RATIO = (5**0.5 - 1) / 2

_ASKS_FOR_SUMMARY = re.compile(
    r"\bsummari[sz]e\b|\bsum (?:\w+ )?up\b|\btl;?dr\b|^\W*summary\b|\b(?:main|key) (?:points|ideas|themes|takeaways)\b"
    r"|\b(?:write|give|provide|make|produce|create|need|want)\b[^.?!]{0,40}\b(?:summary|overview|synopsis|abstract|recap)\b"
    r"|\bwhat is (?:this|the)(?: \w+)? about\b|\brésume[rz]?\b|\bresum(?:e (?:el|la|este|esta)|ir|a o)\b|\briassum"
    r"|\bzusammenfass|\bfassen? .{0,60}zusammen\b|总结|總結|概括|摘要|要約|요약",
    re.IGNORECASE,
)
# The words of a request for a summary that say nothing of its subject.
_ONLY_ASKS = re.compile(
    r"\b(?:summar\w+|sum|tl|dr|tldr|overview|synopsis|abstract|recap|write|give|provide|make|produce|create|need|want"
    r"|please|main|key|points|ideas|themes|takeaways|brief\w*|short|concise\w*|text|document|article|story|report|log"
    r"|logs|file|output|following|words|sentences?|paragraphs?|bullets?|page|one|two|three|\d{1,3})\b",
    re.IGNORECASE,
)
_SEVERE = re.compile(
    r"\b(?:ERROR|FATAL|CRITICAL|PANIC|WARN(?:ING)?|FAIL(?:ED|URE)?|Traceback)\b|\w(?:Error|Exception)\b"
    r"|(?i:\b(?:level|severity)\W{1,4}(?:error|fatal|critical|panic|warn))"
)
_WHOLE_NUMBER = re.compile(r"(?<![\w./-])(?<!\d:)\d+(?![\w./-]|:\d)")
_LETTERS = re.compile(r"(?<![\w-])[^\W\d_]+(?![\w-])")
_NAMES_A_TOPIC = re.compile(r"\b(?:about|regarding|concerning) (?!\d|the (?:text|document|article|story)\b)\w", re.I)


def wants_summary(question: str) -> bool:
    """Whether the question asks for a summary of the whole text, rather than of what it says on one topic."""
    return bool(_ASKS_FOR_SUMMARY.search(question)) and not _NAMES_A_TOPIC.search(question)


def subject_of(request: str) -> str:
    """What a request for a summary singles out, such as "the errors"."""
    return _ONLY_ASKS.sub(" ", request)


def spread_order(count: int) -> np.ndarray:
    """`count` numbers in [0, 1) of which any top few lie at evenly spread indices."""
    return (-np.arange(1, count + 1) * _GOLDEN_RATIO) % 1


def coverage_scores(layout: TextLayout, subject: str = "") -> np.ndarray:
    """Scores that put the best unit of every stretch above the second best of any, after the subject and rare lines."""
    scores = _by_stretch(layout) + rare_lines(layout)
    if terms(subject):
        lexical = match(layout, subject)
        on_subject = peak_at_one(lexical.by_unit + lexical.by_passage / 2)
        # What every unit matches is no subject.
        scores += _SUBJECT_WEIGHT * (on_subject - np.median(on_subject)).clip(0)
    return scores


def rare_lines(layout: TextLayout) -> np.ndarray:
    """In a text whose lines mostly follow a few patterns, a score of up to 2 for the lines that do not.

    A line's pattern is its words without the numbers, ids and names that vary from line to line. The objects of a
    JSON list count as lines.
    """
    scores = np.zeros(len(layout.units))
    rows = [
        index
        for index, unit in enumerate(layout.units)
        if unit.kind in ("log", "record") or (unit.kind == "json" and _is_item(layout.text_of(unit)))
    ]
    if len(rows) < _FEWEST_LINES:
        return scores
    texts = [layout.text_of(layout.units[index]) for index in rows]
    words = [set(_LETTERS.findall(text)) for text in texts]
    holders, rare = Counter(word for held in words for word in held), max(2, _RARE_SHARE * len(rows))
    patterns = [
        (frozenset(word for word in held if holders[word] > rare), bool(_SEVERE.search(text)))
        for held, text in zip(words, texts, strict=True)
    ]
    # A line is also rare if most of its words are, whatever it shares with the others.
    patterns = [
        (frozenset(held), is_severe) if 2 * len(common) < len(held) else (common, is_severe)
        for held, (common, is_severe) in zip(words, patterns, strict=True)
    ]
    counts, seen = Counter(patterns), set()
    odd_codes = _odd_codes(texts, patterns)
    is_repetitive = 2 * sum(count for count in counts.values() if count > rare) > len(rows)
    severe = sum(is_severe for _, is_severe in patterns)
    for index, pattern, codes in zip(rows, patterns, odd_codes, strict=True):
        is_rare = is_repetitive and (counts[pattern] <= rare or bool(codes))
        is_alarming = pattern[1] and 2 * severe < len(rows)
        scores[index] = (is_rare + is_alarming) * (0.5 if (pattern, codes) in seen else 1)
        seen.add((pattern, codes))
    return scores


def _is_item(member: str) -> bool:
    return member.startswith(("{", "[")) and is_container(member)


def _odd_codes(texts: Sequence[str], patterns: Sequence[Hashable]) -> list[tuple[str, ...]]:
    """For each line, its rare numbers in places where lines of its pattern have only a few, such as a status."""
    numbers = [_WHOLE_NUMBER.findall(text) for text in texts]
    columns: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for pattern, held in zip(patterns, numbers, strict=True):
        for place, number in enumerate(held):
            columns[pattern, place][number] += 1
    codes = {key: column for key, column in columns.items() if len(column) <= _MOST_CODES}
    return [
        tuple(
            number
            for place, number in enumerate(held)
            if (column := codes.get((pattern, place))) and column[number] <= _RARE_SHARE * column.total()
        )
        for pattern, held in zip(patterns, numbers, strict=True)
    ]


def _by_stretch(layout: TextLayout) -> np.ndarray:
    sizes = np.array([unit.end - unit.start for unit in layout.units])
    typical_size = (sizes**2).sum() / sizes.sum()
    count = max(1, int(layout.room / (typical_size * _ROOM_FOR_EACH_UNIT)))
    stretches = (np.cumsum(sizes) - sizes) * count // sizes.sum()
    salience = _salience(layout)
    order = np.lexsort((-salience, stretches))
    ranks = np.empty(len(sizes))
    ranks[order] = np.arange(len(sizes)) - np.searchsorted(stretches, stretches[order])
    return 1 / (1 + ranks + spread_order(count)[stretches])


def _salience(layout: TextLayout) -> np.ndarray:
    """The tf-idf similarity of each unit to the whole text."""
    bags = [set(terms(layout.text_of(unit))) for unit in layout.units]
    holders = Counter(term for bag in bags for term in bag)
    weight = {term: math.log(count) * math.log(len(bags) / count) for term, count in holders.items()}
    similarity = np.array([math.fsum(weight[term] for term in bag) / math.sqrt(len(bag) + 1) for bag in bags])
    return peak_at_one(similarity) - np.array([unit.kind == "title" for unit in layout.units])
