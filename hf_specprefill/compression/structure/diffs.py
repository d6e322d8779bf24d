"""Unified and context diffs, and agents' patches: a changed line needs its hunk's header, which needs its file's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from .layout import Range, TextLayout, lines

_EXTENDED = r"(?:index|old|new|deleted|similarity|dissimilarity|rename|copy|Binary) "
_OLD_AND_NEW = r"(?:--- .*\n\+\+\+ .*|\*\*\* .*\n--- .*(?=\n\*{15}))"
_FILE_HEADER = rf"(?:diff -|Index: ).*(?:\n(?:{_EXTENDED}|=====).*)*(?:\n{_OLD_AND_NEW})?|{_OLD_AND_NEW}"
# Line counts are not trusted, since people and models quote diffs with lines left out.
_UNIFIED_HUNK = rf"@@+ -\d.*(?:\n(?:\r?\n)*(?!{_OLD_AND_NEW})[ +\\-].*)*"
_CONTEXT_HUNK = rf"\*{{15}}.*\n\*\*\* \d.*(?:\n(?:\r?\n)*(?!{_OLD_AND_NEW})[ +!\\-].*)*"
_HUNK = rf"(?:{_UNIFIED_HUNK}|{_CONTEXT_HUNK})"
_HUNK_STARTS = ("@@", "*" * 15)
_SIDE = re.compile(r"(?:\*{3}|-{3}) [\d,]+ (?:\*{4}|-{4})")  # of a context hunk: its old lines, or its new ones
# The patches that coding agents write name one file in a line, and their hunks have no line numbers.
_PATCH_HEADER = re.compile(r"\*\*\* (?:Update|Add|Delete) File: ")
_PATCH = rf"{_PATCH_HEADER.pattern}.*(?:\n\*\*\* Move to: .*)?(?:\n(?:\r?\n)*(?:@@|[ +-]).*)*"
_DIFF = re.compile(rf"^(?:{_PATCH}|(?:{_FILE_HEADER}|{_HUNK})(?:\n{_HUNK})*)", re.MULTILINE)


def find_diffs(text: str, start: int, end: int) -> Iterator[Range]:
    """The changes to each file, with its header."""
    for match in _DIFF.finditer(text, start, end):
        if "\n" in match.group():
            yield match.span()


def add_diff(layout: TextLayout, start: int, end: int, needs: Sequence[int]) -> None:
    text = layout.text
    rows = lines(text, start, end)
    hunks = [index for index, row in enumerate(rows) if text.startswith(_HUNK_STARTS, row[0])]
    if _PATCH_HEADER.match(text, start):  # its first hunk may start at once, without a line of its own
        first_change = next((index for index, row in enumerate(rows) if not text.startswith("*", row[0])), None)
        hunks = sorted({*hunks, first_change}) if first_change else hunks
    if header := rows[: hunks[0]] if hunks else rows:
        layout.begin_passage()
        needs = [layout.add_whole(header[0][0], header[-1][1], "code", needs)]
    for first, after in zip(hunks, [*hunks[1:], len(rows)], strict=False):
        layout.begin_passage()
        has_line = text.startswith(_HUNK_STARTS, rows[first][0])
        hunk = layout.add_whole(*rows[first], "code", needs) if has_line else needs[0]
        change: int | None = None
        side, sign = hunk, ""
        for row in rows[first + has_line : after]:
            if _SIDE.match(text, *row):
                side, change = layout.add_whole(*row, "code", [hunk]), None
                continue
            # The lines that one change removes and adds make sense only together.
            previous, sign = sign, text[row[0]]
            if sign not in "+-" or (previous, sign) == ("+", "-"):
                change = None
            unit = layout.add_whole(*row, "code", [side])
            if sign in "+-":
                change = unit if change is None else change
                layout.bind_record(change)
                layout.units[unit].fields += [change] * (unit in layout.units[change].fields)
        layout.bind_record(hunk)
