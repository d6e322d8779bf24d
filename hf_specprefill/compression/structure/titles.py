"""Titles: recognising them, and knowing which ones a point of a document stands under."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from .layout import Range, TextLayout

LONGEST_TITLE = 100

# A title ends those of its own level and of higher numbers. Markdown's headings have the levels 1 to 6.
_DOCUMENT_LEVEL, _FILE_LEVEL, _NUMBERED_LEVEL, _PLAIN_LEVEL, SECTION_LEVEL = -1, 0, 7, 8, 10

HEADING = re.compile(r"\ufeff?(#{1,6}|={2,6})[ \t]")
UNDERLINE = re.compile(r"(?:={3,}|-{3,}|~{3,})[ \t]*$")
_NUMBERED = re.compile(r"\W{0,3}(?:chapter|part|book|section|article|appendix|document|page) [\dIVXLC]+\b", re.I)
_DATA, _VISIBLE = re.compile(r"[:=]\s*\S"), re.compile(r"\S")
_PATH = r"[\w./\\-]{1,200}\.[A-Za-z]\w{0,5}"
_BANNER = re.compile(
    r"^\ufeff?(?:(?P<document>==> .{1,1000} <==)"
    rf"|(?P<file>(?:(?:#{{1,6}}|//|--) ?)?(?i:file(?: ?name)?): ?{_PATH}"
    rf"|(?:#|//) {_PATH}"
    rf"|(?P<rule>[-=*#_])(?P=rule){{2,80}} ?(?:\w{{1,12}}:? ){{0,3}}{_PATH} ?(?P=rule){{3,80}}"
    rf"|{_PATH}:?(?=\r?\n(?:\S{{1,200}}[ \t]|[ \t]+\S|\d+[:-])))"
    r"|(?P<section>\[\[?[A-Za-z][\w .:/\"-]{0,80}\]\]?"
    r"|[\w./~][\w./-]{0,200}:(?=\r?\n[^\s-]|\r?\n-\S)"
    r"|(?P<line>[-*#_])(?P=line){2,80} ?\w.{0,100}[ \w](?P=line){3,80}))[ \t]*(?=\r?$)",
    re.MULTILINE,
)
# Logs such as Subversion's start each record with a long rule and a header line.
_RULED_HEADER = re.compile(r"^([-=_*])\1{39,}\r?\n\w.{0,200}?(?=\r?\n\r?\n)", re.MULTILINE)


class Titles:
    """The titles in force at a point of a document, and under them the lines that an indented line would belong to."""

    def __init__(self, needs: list[int] | None = None) -> None:
        self._enclosing = needs or []
        self._open: list[tuple[int, int]] = []  # (level, unit)
        self.indented: list[tuple[int, int]] = []  # (depth, unit)
        self.in_settings = False  # under a [section], where a line that starts with # is a comment

    @property
    def innermost(self) -> tuple[int, int] | None:
        """The level and the unit of the last title."""
        return self._open[-1] if self._open else None

    def needs(self, depth: int = 0) -> list[int]:
        """What a line of this depth stands under."""
        while self.indented and self.indented[-1][0] >= depth:
            self.indented.pop()
        return [unit for _, unit in (self.indented or self._open)[-1:]] or list(self._enclosing)

    def add(self, layout: TextLayout, start: int, end: int, level: int | None = None) -> int:
        if level is None:
            level = _level_of(layout.text[start:end])
            if level == _PLAIN_LEVEL and self._ends_a_section(layout.text, start, end):
                return layout.add(start, end, "record", self.needs())
            for above in (_PLAIN_LEVEL, SECTION_LEVEL):
                if level == _PLAIN_LEVEL and self.innermost == (above, len(layout.units) - 1):  # a subtitle
                    level = above + 1
        self._close(level)
        self.in_settings = level == SECTION_LEVEL and layout.text.startswith("[", start)
        self._open.append((level, layout.add(start, end, "title", self.needs())))
        return self._open[-1][1]

    def _ends_a_section(self, text: str, start: int, end: int) -> bool:
        """Whether this is a line of data that closes one section, and not a title over those that follow."""
        is_in_section = any(level == SECTION_LEVEL for level, _ in self._open)
        if not is_in_section or not _DATA.search(text, start, end):
            return False
        following = _VISIBLE.search(text, end)
        return following is None or bool(_BANNER.match(text, following.start()))

    @contextmanager
    def adding_head(self, layout: TextLayout) -> Iterator[None]:
        """The first unit that is added in this context serves as a title for the paragraphs after it."""
        self._close(_NUMBERED_LEVEL)
        first = len(layout.units)
        yield
        self._close(_NUMBERED_LEVEL)
        self._open.append((_NUMBERED_LEVEL, first))

    def _close(self, level: int) -> None:
        while self._open and self._open[-1][0] >= level:
            self._open.pop()


def banners(text: str, start: int, end: int) -> Iterator[tuple[Range, int]]:
    """Lines that open a file or a section whatever follows them, such as `==> a.log <==` or `[server]`, with levels."""
    for match in _BANNER.finditer(text, start, end):
        yield match.span(), _DOCUMENT_LEVEL if match["document"] else _FILE_LEVEL if match["file"] else SECTION_LEVEL
    if len(headers := [match for match in _RULED_HEADER.finditer(text, start, end) if not _underlines(match)]) > 2:
        yield from ((match.span(), SECTION_LEVEL) for match in headers)


def _underlines(rule: re.Match[str]) -> bool:
    """Whether the line above a rule may be a title: it starts a paragraph, and does not end as a sentence does."""
    above = ["", "", *rule.string[max(0, rule.start() - 2 * LONGEST_TITLE) : rule.start()].splitlines()]
    return not above[-2].strip() and above[-1].rstrip()[-1:] not in ("", ".", "!")


def _level_of(title: str) -> int:
    if heading := HEADING.match(title):
        return len(heading[1])
    if UNDERLINE.match(last_line := title.splitlines()[-1]):
        return "=-~".index(last_line[0]) + 1
    return _NUMBERED_LEVEL if _NUMBERED.match(title) else _PLAIN_LEVEL
