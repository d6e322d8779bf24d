"""Prose: sentences, each of which needs the titles above it."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

from sentencex import get_sentence_boundaries

from .layout import WORD_BREAK, Layout, Range, divide, lines, strip

_LONGEST_TITLE = 100
_WIDEST_WRAP = 130
_LONGEST_PASSAGE = 1200
_SPLITTER_WINDOW = 8000
_PLAIN_TITLE_LEVEL = 7

_HEADING = re.compile(r"\ufeff?(#{1,6}|={2,6})[ \t]")
_BULLET = re.compile(r"\s*(?:[-*+\u2022]|\d{1,3}[.)])\s")
_ENDS_A_CLAUSE = re.compile(r"[.,;!?\u3002\uff01\uff1f\u0964\u061f\u2014-][\"')\u201d\u2019_*]*$")
# The splitter wants a space or a letter of the same script after these.
_WIDE_STOP = re.compile(r"[\u3002\uff01\uff1f]+[\u201d\u300d\u300f\uff09]*")


class Titles:
    """The titles in force at a point of a document, outermost first."""

    def __init__(self) -> None:
        self._open: list[tuple[int, int]] = []

    def needs(self) -> list[int]:
        return [unit for _, unit in self._open[-1:]]

    def add(self, layout: Layout, start: int, end: int) -> None:
        heading = _HEADING.match(layout.text, start, end)
        level = len(heading[1]) if heading else _PLAIN_TITLE_LEVEL
        if not heading and self._open[-1:] == [(level, len(layout.units) - 1)]:  # a subtitle
            level += 1
        while self._open and self._open[-1][0] >= level:
            self._open.pop()
        self._open.append((level, layout.add(start, end, "title", self.needs())))


def add_prose(layout: Layout, start: int, end: int, titles: Titles) -> None:
    """Add one paragraph."""
    text = layout.text
    rows = lines(text, start, end)
    width = max(last - first for first, last in rows)
    layout.begin_passage()
    passage_start = start
    if count := _count_title_lines(text, rows, width):
        titles.add(layout, rows[0][0], rows[count - 1][1])
    for run in _unwrap(text, rows[count:], width):
        if _HEADING.match(text, *run) and run[1] - run[0] <= _LONGEST_TITLE:
            layout.begin_passage()
            titles.add(layout, *run)
            continue
        for first, last in sentences(text, *run, layout.longest):
            if first - passage_start > _LONGEST_PASSAGE:
                layout.begin_passage()
                passage_start = first
            layout.add(first, last, "prose", titles.needs())


def add_grid(layout: Layout, start: int, end: int) -> None:
    """Add prose cut where the method's grid says, with each cut moved forward to the start of a word."""
    assert layout.grid is not None
    part = layout.text[start:end]
    words = [*(match.start() for match in WORD_BREAK.finditer(part)), len(part)]
    cuts = sorted({0, len(part), *(words[bisect_left(words, cut)] for cut in layout.grid(part))})
    for first, last in pairwise(cuts):
        for piece in divide(layout.text, start + first, start + last, layout.longest):
            layout.add(*piece, "prose")


def sentences(text: str, start: int, end: int, longest: int) -> Iterator[Range]:
    """Stripped sentences in any script. One of over `longest` characters is divided between clauses or words."""
    for first, last in pairwise([start, *_sentence_starts(text, start, end), end]):
        yield from divide(text, first, last, longest)


def _sentence_starts(text: str, start: int, end: int) -> list[int]:
    cuts = {match.end() for match in _WIDE_STOP.finditer(text, start, end)}
    position = start
    while position < end:
        window = text[position : min(end, position + _SPLITTER_WINDOW)]
        found = [position + sentence["start_index"] for sentence in get_sentence_boundaries("en", window)][1:]
        # A stop with no space after it may be part of a name, a path or a number.
        cuts.update(cut for cut in found if text[cut - 1].isspace() or text[cut].isspace())
        stop = position + len(window)
        position = found[-1] if found and stop < end and found[-1] > position + len(window) // 2 else stop
    return sorted(cuts)


def _count_title_lines(text: str, rows: list[Range], width: int) -> int:
    """How many of a paragraph's first lines are its title: one, or a label such as "Passage 3:" and the next."""
    line = text[rows[0][0] : rows[0][1]].strip()
    if len(line) > _LONGEST_TITLE or _HEADING.match(line) or _BULLET.match(line) or _ENDS_A_CLAUSE.search(line):
        return 0
    if not any(character.isalnum() for character in line):
        return 0
    is_label = line.endswith(":") and len(line) <= _LONGEST_TITLE // 3
    if len(rows) > 1 and not is_label and _is_wrapped(text, rows[0], rows[1], width):
        return 0
    if is_label and len(rows) > 2 and rows[1][1] - rows[1][0] <= _LONGEST_TITLE and not _BULLET.match(text, *rows[1]):
        return 1 if _is_wrapped(text, rows[1], rows[2], width) else 2
    return 1


def _is_wrapped(text: str, row: Range, following: Range, width: int) -> bool:
    """Whether a line ends only because the next word did not fit."""
    if width > _WIDEST_WRAP or _BULLET.match(text, *following):
        return False
    if _HEADING.match(text, *row) or _HEADING.match(text, *following):
        return False
    next_word = text[following[0] : following[1]].split(maxsplit=1)[0]
    return width >= 40 and row[1] - row[0] + 1 + min(len(next_word), 20) >= 0.8 * width


def _unwrap(text: str, rows: list[Range], width: int) -> Iterator[Range]:
    """Runs of hard-wrapped lines. Any other line break ends a sentence."""
    first = 0
    for index, row in enumerate(rows):
        if index + 1 == len(rows) or not _is_wrapped(text, row, rows[index + 1], width):
            yield strip(text, rows[first][0], row[1])
            first = index + 1
