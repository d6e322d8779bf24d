"""Deciding which reader takes each part of a document: first what has clear ends, then paragraph by paragraph."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise

from .code import add_code, is_code
from .diffs import add_diff, find_diffs
from .json_values import add_json, find_json
from .layout import Grid, Range, TextLayout, lines, paragraphs, strip
from .markup import Element, add_element, find_elements
from .outline import add_lines
from .prose import add_grid, add_prose, is_prose
from .records import FIELD, LOG_ENTRY, add_table, are_fields, find_table
from .titles import HEADING, LONGEST_TITLE, SECTION_LEVEL, UNDERLINE, Titles, banners

_FENCE = re.compile(r"^ {0,3}(`{3,}|~{3,})([^`\r\n]*)\r?$", re.MULTILINE)
_DATA_FENCES = ("", "text", "txt", "markdown", "md", "json", "jsonl", "csv", "tsv", "log")
# These are code to someone who asks about them, but are not nested by indentation alone.
_STRUCTURED_FENCES = ("diff", "patch", "xml", "html", "svg", "yaml", "yml", "toml", "ini", "console")
# A source file is part comments and docstrings; a paragraph in the middle of prose must be mostly statements.
_CODE_SHARE_OF_FILE = 0.25
_CODE_SHARE_OF_PARAGRAPH = 0.5
_SHORT_JSON = 200
_MARGIN = 40


def split(documents: Sequence[str], room: int, grid: Grid | None = None) -> TextLayout:
    """Cut documents into units, of which about `room` characters will be kept."""
    layout = TextLayout(documents, room, grid)
    for layout.document, text in enumerate(documents):
        _add_text(layout, 0, len(text), [])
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


def _add_text(
    layout: TextLayout, start: int, end: int, needs: list[int], has_fences: bool = True, has_elements: bool = True
) -> None:
    """Add fenced blocks, elements, diffs and banners, whichever starts first, and the sections between them."""
    text, titles = layout.text, Titles(needs)
    if not text[start:end].strip():
        return
    fences = list(_fences(text, start, end)) if has_fences else []
    blocks: list[tuple[int, int, Callable[[], object]]] = [
        (opening.start(), closing.end(), partial(_add_fenced, layout, opening, closing, titles))
        for opening, closing in fences
    ]
    if has_elements:
        for element in find_elements(text, start, end, [block[:2] for block in blocks]):
            blocks.append((element.start, element.end, partial(_add_element, layout, element, titles, has_fences)))
    blocks += [(*span, partial(_add_diff, layout, *span, titles)) for span in find_diffs(text, start, end)]
    blocks += [(*span, partial(titles.add, layout, *span, level)) for span, level in banners(text, start, end)]
    for first, last, add in [*sorted(blocks, key=lambda block: block[0]), (end, end, lambda: None)]:
        if first >= start:
            head = len(layout.units) - 1
            _add_section(layout, start, first, titles)
            if titles.innermost == (SECTION_LEVEL, head):
                layout.bind_record(head)
            layout.begin_passage()
            add()
            start = last


def _fences(text: str, start: int, end: int) -> Iterator[tuple[re.Match[str], re.Match[str]]]:
    opening = None
    for match in _FENCE.finditer(text, start, end):
        if opening is None:
            opening = match
        elif match[1].startswith(opening[1]) and not match[2].strip():
            yield opening, match
            opening = None


def _add_fenced(layout: TextLayout, opening: re.Match[str], closing: re.Match[str], titles: Titles) -> None:
    """Add a Markdown code block. What is kept of it stays between its fences."""
    text, start, end = layout.text, opening.end(), closing.start()
    language = opening[2].strip().lower()
    fence = layout.add(*strip(text, *opening.span()), "title", titles.needs())
    if language in (*_DATA_FENCES, *_STRUCTURED_FENCES):
        _add_text(layout, start, end, [fence], has_fences=False)
    else:
        add_code(layout, start, end, [fence])
    for unit in layout.units[fence + 1 :] if language in _STRUCTURED_FENCES else ():
        unit.kind = "code"
    layout.units[fence].needs.append(layout.add(*strip(text, *closing.span()), "title", [fence]))


def _add_element(layout: TextLayout, element: Element, titles: Titles, has_fences: bool) -> None:
    add_element(layout, element, titles, partial(_add_text, layout, has_fences=has_fences, has_elements=False))


def _add_diff(layout: TextLayout, start: int, end: int, titles: Titles) -> None:
    # In a log of commits, the lines that are still open above a diff are the commit's header.
    add_diff(layout, start, end, titles.needs(1))


def _is_json(text: str, start: int, end: int) -> bool:
    start, end = strip(text, start + text.startswith("\ufeff", start), end)
    return text.startswith(("{", "["), start) and next(find_json(text, start, end), None) == (start, end)


def _add_section(layout: TextLayout, start: int, end: int, titles: Titles) -> None:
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
            shares_line = not stands_alone and layout.units and before.rstrip(" \t")[-1:] not in "\r\n"
            add_json(layout, first, last, [len(layout.units) - 1] if shares_line else titles.needs())
            start = last
    _add_paragraphs(layout, start, end, titles)


def _add_paragraphs(layout: TextLayout, start: int, end: int, titles: Titles) -> None:
    text = layout.text
    blocks = [
        (_kind_of(text, rows, is_heading), rows)
        for span in paragraphs(text, start, end)
        if text[span[0] : span[1]] != "\ufeff"
        for rows, is_heading in _between_headings(text, lines(text, *span), titles.in_settings)
    ]
    heads = _heads_of_texts(text, blocks)
    for is_running, group in groupby(blocks, key=lambda block: block[0] in ("prose", "heading")):
        run = list(group)
        if is_running and layout.grid:
            add_grid(layout, run[0][1][0][0], run[-1][1][-1][1], titles.needs())
            continue
        for kind, rows in run:
            first, last = rows[0][0], rows[-1][1]
            if kind == "heading":
                layout.begin_passage()
                titles.add(layout, first, last)
            elif kind == "code":
                add_code(layout, first, last, titles.needs())
            elif kind == "prose":
                add_prose(layout, first, last, titles)
            elif first in heads:
                with titles.adding_head(layout):
                    add_lines(layout, rows, titles)
            elif len(rows) == 1 and (entry := find_table(text, rows)):
                add_table(layout, entry, titles.needs())
            else:
                add_lines(layout, rows, titles)


def _heads_of_texts(text: str, blocks: list[tuple[str, list[Range]]]) -> set[int]:
    """Where the recurring blocks of fields start that have running text under them, as in mails, tickets or reviews."""
    starts: dict[str, list[int]] = defaultdict(list)
    have_text: Counter[str] = Counter()
    for (kind, rows), (following, _) in pairwise([*blocks, ("", [])]):
        if kind == "lines" and (field := FIELD.match(text, *rows[0])) and are_fields(text, rows):
            starts[field[1]].append(rows[0][0])
            have_text[field[1]] += following == "prose"
    return {start for name, places in starts.items() if have_text[name] > 1 for start in places}


def _kind_of(text: str, rows: list[Range], is_heading: bool) -> str:
    if is_heading:
        return "heading"
    if is_code(text, rows[0][0], rows[-1][1], _CODE_SHARE_OF_PARAGRAPH):
        return "code"
    if (len(rows) > 2 or LOG_ENTRY.match(text, *rows[0])) and find_table(text, rows):
        return "lines"
    return "prose" if is_prose(text, rows) else "lines"


def _between_headings(text: str, rows: list[Range], in_settings: bool) -> Iterator[tuple[list[Range], bool]]:
    """A paragraph's headings, and the runs of other lines between them."""
    headings = {
        index: index + 1
        for index, (first, last) in enumerate(rows)
        if not in_settings and last - first <= LONGEST_TITLE and HEADING.match(text, first, last)
    }
    # The rule under a table's header is no underline: that header has gaps between its columns.
    is_underlined = len(rows) > 1 and UNDERLINE.match(text, *rows[1]) and rows[0][1] - rows[0][0] <= LONGEST_TITLE
    if is_underlined and not headings.keys() & {0, 1} and not re.search(r"\S(?:  |\t| \|)", text[slice(*rows[0])]):
        headings[0] = 2
    for first, after in pairwise(sorted({0, len(rows), *headings, *headings.values()})):
        yield rows[first:after], first in headings
