"""Finding the structure of a text and cutting it into units. One text may mix prose, code, tables and JSON."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from .code import add_code, is_code
from .json_values import add_json, find_json
from .layout import DOCUMENT_BREAK, Grid, Layout, Range, Unit, lines, paragraphs, strip
from .prose import Titles, add_grid, add_prose
from .records import add_table, find_table

__all__ = ["DOCUMENT_BREAK", "Grid", "Layout", "Range", "Unit", "code_ranges", "split"]

_FENCE = re.compile(r"^ {0,3}(`{3,}|~{3,})([^`\r\n]*)\r?$", re.MULTILINE)
_DATA_FENCES = ("text", "txt", "markdown", "md", "json", "jsonl", "csv", "tsv", "log")
# A source file is part comments and docstrings; a paragraph in the middle of prose must be mostly statements.
_CODE_SHARE_OF_FILE = 0.25
_CODE_SHARE_OF_PARAGRAPH = 0.5
_SHORT_JSON = 200
_MARGIN = 40


def split(documents: Sequence[str], room: int, grid: Grid | None = None) -> Layout:
    """Cut documents into units, of which about `room` characters will be kept."""
    layout = Layout(documents, room, grid)
    for layout.document, text in enumerate(documents):
        titles = Titles()
        position = 0
        for opening, closing in _fences(text):
            _add_section(layout, position, opening.start(), titles)
            _add_fenced(layout, opening, closing, titles)
            position = closing.end()
        _add_section(layout, position, len(text), titles)
    return layout


def code_ranges(text: str) -> list[Range]:
    """The source code in a text, with the fences around it."""
    units = split([text], len(text)).units
    ranges = []
    for is_listing, group in groupby(range(len(units)), key=lambda index: units[index].kind == "code"):
        if is_listing:
            indices = list(group)
            near = units[max(0, indices[0] - 1) : indices[-1] + 2]
            members = [unit for unit in near if unit.kind == "code" or text.startswith(("```", "~~~"), unit.start)]
            ranges.append((members[0].start, members[-1].end))
    return ranges


def _fences(text: str) -> Iterator[tuple[re.Match[str], re.Match[str]]]:
    opening = None
    for match in _FENCE.finditer(text):
        if opening is None:
            opening = match
        elif match[1].startswith(opening[1]) and not match[2].strip():
            yield opening, match
            opening = None


def _add_fenced(layout: Layout, opening: re.Match[str], closing: re.Match[str], titles: Titles) -> None:
    """Add a Markdown code block. What is kept of it stays between its fences."""
    text, start, end = layout.text, opening.end(), closing.start()
    language = opening[2].strip().lower()
    layout.begin_passage()
    fence = layout.add(*strip(text, *opening.span()), "title", titles.needs())
    if language and language not in _DATA_FENCES:
        add_code(layout, start, end, [])
    else:
        _add_section(layout, start, end, Titles())
    for unit in layout.units[fence + 1 :]:
        unit.needs.append(fence)
    layout.units[fence].needs.append(layout.add(*strip(text, *closing.span()), "title", [fence]))


def _is_json(text: str, start: int, end: int) -> bool:
    start, end = strip(text, start + text.startswith("\ufeff", start), end)
    return text.startswith(("{", "["), start) and next(find_json(text, start, end), None) == (start, end)


def _add_section(layout: Layout, start: int, end: int, titles: Titles) -> None:
    text = layout.text
    if not _is_json(text, start, end) and is_code(text, start, end, _CODE_SHARE_OF_FILE):
        add_code(layout, start, end, titles.needs())
        return
    for first, last in list(find_json(text, start, end)):
        before, after = text[max(start, first - _MARGIN) : first], text[last : min(end, last + _MARGIN)]
        stands_alone = before.rstrip(" \t\ufeff")[-1:] in "\r\n" and after.lstrip(" \t")[:1] in "\r\n"
        # A short value inside a sentence or a log entry is part of it.
        if stands_alone or last - first > max(layout.longest, _SHORT_JSON) or len(lines(text, first, last)) > 1:
            _add_paragraphs(layout, start, first, titles)
            add_json(layout, first, last, titles.needs())
            start = last
    _add_paragraphs(layout, start, end, titles)


def _add_paragraphs(layout: Layout, start: int, end: int, titles: Titles) -> None:
    text = layout.text
    found = [
        (span, is_code(text, *span, _CODE_SHARE_OF_PARAGRAPH), find_table(text, *span))
        for span in paragraphs(text, start, end)
        if text[span[0] : span[1]] != "\ufeff"
    ]
    for is_prose, group in groupby(found, key=lambda entry: not (entry[1] or entry[2])):
        run = list(group)
        if is_prose and layout.grid:
            add_grid(layout, run[0][0][0], run[-1][0][1])
            continue
        for span, code, table in run:
            if code:
                add_code(layout, *span, titles.needs())
            elif table:
                add_table(layout, table, titles.needs())
            else:
                add_prose(layout, *span, titles)
