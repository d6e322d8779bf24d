"""Units, the smallest pieces that are kept or dropped, and the layout that collects them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import regex

Range = tuple[int, int]
Kind = Literal["prose", "title", "code", "json", "record", "log"]
# Given a stretch of prose, the offsets in it at which a method wants to cut in place of sentence ends.
Grid = Callable[[str], Iterable[int]]

DOCUMENT_BREAK = "\n\n"

LONGEST_UNIT = 600
LONGEST_FIELD = 160
LONGEST_PLAIN_RECORD = 300  # lines that are not named fields are one record only up to this length
_SHORTEST_UNIT = 24
_MOST_HEADERS = 3
_LONGEST_WORD = 4000

_LINE = re.compile(r"[^\r\n]+")
_PARAGRAPH_BREAK = re.compile(r"(?:\r\n|\r(?!\n)|\n)[ \t]*(?:\r\n|\r(?!\n)|\n)")

# Scripts without spaces break before any letter, and emoji between sequences.
_UNSPACED = r"[[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]&&\p{Lo}]|\p{Extended_Pictographic}"
WORD_BREAK = regex.compile(rf"(?<=\s)(?=[^\s\p{{M}}])|(?<![\u200d\u17d2\u1039])(?={_UNSPACED})", regex.V1)
# From the best place for a cut to the worst. None is inside a word, a number or a character.
_BREAKS = (
    regex.compile(r"(?<=[.!?][\"')\u201d]?\s|\n)"),
    regex.compile(r"(?<=[,;:]\s|[\u3001\uff1b]|\uff0c(?!\d))"),
    WORD_BREAK,
    regex.compile(r"(?<=[;}\]]|,(?!\d{3}\b))"),
)
_CHARACTER_START = regex.compile(r"(?<!\u200d)(?=[\p{L}\p{N}\p{P}\p{Sm}])")
_ANY_BREAK = regex.compile("|".join(pattern.pattern for pattern in _BREAKS), regex.V1)


@dataclass(slots=True)
class Unit:
    """Characters `start` to `end` of a document. Units are in order and do not overlap.

    `needs` lists the units that are kept whenever this one is: a title, a signature, a table's header.
    `fields` lists the rest of a record that this unit opens. They are kept with it, unless nothing would then fit.
    `passage` numbers the paragraph, function or record that it belongs to.
    In JSON, `parent` is the unit that opens the enclosing value, and `close` is where an opener's value closes.
    """

    document: int
    start: int
    end: int
    kind: Kind
    passage: int
    needs: list[int] = field(default_factory=list)
    parent: int | None = None
    close: int | None = None
    fields: list[int] = field(default_factory=list)


class TextLayout:
    """The units of some documents. `room` is about how many characters will be kept, which no unit should exceed."""

    def __init__(self, documents: Sequence[str], room: int, grid: Grid | None = None) -> None:
        self.documents = documents
        self.room = room
        self.grid = grid
        self.longest = max(_SHORTEST_UNIT, min(LONGEST_UNIT, room * 3 // 4))
        self.units: list[Unit] = []
        self.document = 0
        self._passage = self._first_of_passage = 0

    @property
    def text(self) -> str:
        """The document that units are being added to."""
        return self.documents[self.document]

    def text_of(self, unit: Unit) -> str:
        return self.documents[unit.document][unit.start : unit.end]

    def joined(self) -> tuple[str, np.ndarray]:
        """The documents with blank lines between them, and where each unit starts in that text."""
        bases = np.cumsum([0, *(len(text) + len(DOCUMENT_BREAK) for text in self.documents)])
        return DOCUMENT_BREAK.join(self.documents), np.array([bases[unit.document] + unit.start for unit in self.units])

    def begin_passage(self) -> None:
        self._passage += 1
        self._first_of_passage = len(self.units)

    def passage_start(self, default: int) -> int:
        """Where the passage that units are being added to starts, or `default` if it has none yet."""
        return self.units[self._first_of_passage].start if self._first_of_passage < len(self.units) else default

    def add(self, start: int, end: int, kind: Kind, needs: Iterable[int] = (), parent: int | None = None) -> int:
        self.units.append(Unit(self.document, start, end, kind, self._passage, list(needs), parent))
        return len(self.units) - 1

    def add_whole(self, start: int, end: int, kind: Kind, needs: Sequence[int] = ()) -> int:
        """Add a line or record as one unit. Only one that could never fit is divided; its first part is returned."""
        if end - start <= max(LONGEST_UNIT, self.room * 3 // 4):
            return self.add(start, end, kind, needs)
        first, *rest = divide(self.text, start, end, self.longest)
        head = self.add(*first, kind, needs)
        for part in rest:
            self.add(*part, kind, [head])
        return head

    def bind_record(self, head: int, fields: Iterable[int] = (), longest: int = LONGEST_UNIT) -> None:
        """Make one record of `head` and all the units after it, or if those are too long, of it and its `fields`."""
        opener = self.units[head]
        if self.units[-1].end - opener.start <= longest:
            opener.fields = list(range(head + 1, len(self.units)))
            for index in opener.fields:
                self.units[index].passage = opener.passage
            return
        short = [index for index in fields if self.units[index].end - self.units[index].start <= LONGEST_FIELD]
        if sum(self.units[index].end - self.units[index].start for index in short) <= LONGEST_UNIT:
            opener.fields = short

    def headers_of(self, index: int) -> list[int]:
        """The nearest units that this one stands under, outermost first."""
        chain: list[int] = []
        while len(chain) < _MOST_HEADERS and (above := [need for need in self.units[index].needs[:1] if need < index]):
            index = above[0]
            chain.insert(0, index)
        return chain


def strip(text: str, start: int, end: int) -> Range:
    """The range without white space at its ends; empty if that is all it holds."""
    part = text[start:end]
    end = start + len(part.rstrip())
    return min(end, start + len(part) - len(part.lstrip())), end


def lines(text: str, start: int, end: int) -> list[Range]:
    """The lines that are not blank, with their indentation and without their endings."""
    return [match.span() for match in _LINE.finditer(text, start, end) if not match.group().isspace()]


def paragraphs(text: str, start: int, end: int) -> Iterator[Range]:
    """The stretches between blank lines, with the indentation of their first line."""
    for stop, resume in [*(match.span() for match in _PARAGRAPH_BREAK.finditer(text, start, end)), (end, end)]:
        if found := lines(text, start, stop):
            yield found[0][0], strip(text, *found[-1])[1]
        start = resume


def divide(text: str, start: int, end: int, longest: int, longest_word: int = _LONGEST_WORD) -> list[Range]:
    """Stripped parts of at most `longest` characters. A longer run with no break stays whole, up to `longest_word`."""
    parts = []
    while end - start > longest:
        cut = _last_break(text, start + longest // 3, start + longest)
        if cut is None:
            reach = min(end, start + max(longest, longest_word))
            found = _ANY_BREAK.search(text, start + 1, reach)
            found = found or (_CHARACTER_START.search(text, start + longest, reach + 1) if reach < end else None)
            cut = found.start() if found else reach
        parts.append(strip(text, start, cut))
        start = cut
    parts.append(strip(text, start, end))
    return [(first, last) for first, last in parts if first < last]


def _last_break(text: str, low: int, high: int) -> int | None:
    for pattern in _BREAKS:
        # The search runs a little past `high`, so that a pattern can see what follows a break there.
        if found := [match.start() for match in pattern.finditer(text, low, high + 5) if match.start() <= high]:
            return found[-1]
    return None
