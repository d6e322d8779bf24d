"""Logs and tables: whole records, each of which needs the header. Also the test for a record of named fields."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from .layout import Kind, Range, TextLayout

_FEWEST_RECORDS = 3
_AGREEMENT = 0.8
_LONGEST_HEADER_LINES = 3
_LONGEST_QUOTED_LINES = 50
_LONGEST_LONE_ENTRY = 600

LOG_ENTRY = re.compile(
    r"\ufeff?[\[(<]?\s?(?:\d{4}[-/]\d\d[-/]\d\d|\d\d:\d\d:\d\d|[A-Z][a-z]{2} [ \d]\d \d\d:\d\d|\d{1,3}(?:\.\d{1,3}){3} "
    r"|\d{9,13}\b|\s*\d+\.\d{3,}\]|[IWEF]\d{4} |(?:TRACE|DEBUG|INFO|NOTICE|WARN(?:ING)?|ERROR|FATAL|CRITICAL)\b)"
)
FIELD = re.compile(r"\W{0,40}([^\W\d][\w ./()'-]{0,40}?)[\"*]{0,2}[ \t.]*(?::(?:\W|$)|=)")
_QUOTED = re.compile(r'"[^"]*"')
_SEPARATORS = [
    re.compile(pattern)
    for pattern in (r"\t", r"\|", r",(?! )", r";(?! |$)", r"(?<=[^\s.!?:])  +(?=\S)", r", (?=.{0,200}, )")
]
RULE = re.compile(r"[\s|:+=-]+$")


@dataclass
class Table:
    """Records in order, of which the first `header` are kept with any of the others."""

    records: list[Range]
    header: int
    kind: Kind = "record"


def find_table(text: str, rows: list[Range]) -> Table | None:
    if len(rows) < _FEWEST_RECORDS and not LOG_ENTRY.match(text, *rows[0]):
        return None
    return _as_log(text, rows) or _as_columns(text, _join_quoted(text, rows))


def add_table(layout: TextLayout, table: Table, needs: Sequence[int]) -> None:
    if table.header:
        layout.begin_passage()
        needs = [layout.add_whole(table.records[0][0], table.records[table.header - 1][1], "record", needs)]
    for record in table.records[table.header :]:
        layout.begin_passage()
        layout.add_whole(*record, table.kind, needs)


def are_fields(text: str, rows: Sequence[Range]) -> bool:
    """Whether most of these lines give a value to a name of their own."""
    names = {match[1] for row in rows if (match := FIELD.match(text, *row))}
    return 3 * len(names) >= 2 * len(rows) > 0


def _as_log(text: str, rows: list[Range]) -> Table | None:
    """Entries start with a time or a level; the lines between, such as a stack trace, belong to the entry above."""
    starts = [index for index, row in enumerate(rows) if LOG_ENTRY.match(text, *row)]
    is_lone_entry = starts[:1] == [0] and rows[-1][1] - rows[0][0] <= _LONGEST_LONE_ENTRY
    if len(starts) < max(_FEWEST_RECORDS, len(rows) // 5) and not is_lone_entry:
        return None
    ends = [*starts[1:], len(rows)]
    entries = [(rows[first][0], rows[after - 1][1]) for first, after in zip(starts, ends, strict=True)]
    return Table(rows[: starts[0]] + entries, starts[0] if starts[0] <= _LONGEST_HEADER_LINES else 1, "log")


def _as_columns(text: str, rows: list[Range]) -> Table | None:
    """Rows that agree on a number of separators. The first is the header, with a caption above and a rule below."""
    bare = [_QUOTED.sub("x", text[first:last]) for first, last in rows]
    for separator in _SEPARATORS:
        counts = [len(separator.findall(line)) for line in bare]
        usual, agreeing = Counter(counts).most_common(1)[0]
        if usual and agreeing >= max(_FEWEST_RECORDS, _AGREEMENT * (len(rows) - 1)):
            header = next(index for index, count in enumerate(counts) if count) + 1
            if header < len(rows) and RULE.match(bare[header]):
                header += 1
            return Table(rows, header if header <= _LONGEST_HEADER_LINES + 1 else 0)
    return None


def _join_quoted(text: str, rows: list[Range]) -> list[Range]:
    """Join the lines of a quoted field. A quote that does not close soon is an ordinary character."""
    odd = [text.count('"', *row) % 2 == 1 for row in rows]
    joined = []
    index = 0
    while index < len(rows):
        last = index
        if odd[index] and re.search(r'(?:^|[,;\t])"', text[rows[index][0] : rows[index][1]]):
            ahead = range(index + 1, min(len(rows), index + _LONGEST_QUOTED_LINES))
            last = next((other for other in ahead if odd[other]), index)
        joined.append((rows[index][0], rows[last][1]))
        index = last + 1
    return joined
