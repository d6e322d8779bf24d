"""Line-oriented text of any format: listings, YAML, lists, reports. Each line needs the lines that it stands under.

A line stands under the nearest one that is less indented, and under a line of a recurring kind that opens a group.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from itertools import pairwise

from .layout import LONGEST_PLAIN_RECORD, LONGEST_UNIT, Range, TextLayout
from .prose import BULLET, add_sentences, count_title_lines, is_words
from .records import FIELD, LOG_ENTRY, add_table, are_fields, find_table
from .titles import Titles

_DEEPEST = 24

# The branches that `tree` and its like draw count as indentation.
_INDENT = re.compile(r"(?:[\s\u2500-\u257f]|[|`+\\]-- (?=\w)|\|(?=(?: +\|){0,24} +[|`+\\]-- \w))*")
# Org mode and wikis nest by repeating a bullet.
_REPEATED_BULLET = re.compile(r"\*{2,6}(?= [^*]*$)")
_FIRST_WORD = re.compile(r"\W*\w*")
_SEPARATOR = re.compile(r"[,;:|=\t]|(?<=\S)  (?=.*\S)|^\W")
_DIGIT = re.compile(r"\d")


def add_lines(layout: TextLayout, rows: list[Range], titles: Titles) -> None:
    """Add one paragraph of lines."""
    text = layout.text
    heads = _group_heads(text, rows)
    if heads[:1] != [0] and _is_caption(text, rows):
        layout.begin_passage()
        titles.add(layout, *rows[0])
        rows, heads = rows[1:], [head - 1 for head in heads]
    needs = titles.needs(_depth(text, rows[0]))
    if not heads:
        _add_body(layout, rows, needs, titles, may_have_head=True)
        return
    if heads[0]:
        layout.begin_passage()
        needs = [layout.add_whole(*rows[0], "record", needs)]
    for first, after in pairwise([*heads, len(rows)]):
        _add_group(layout, rows[first:after], needs, titles)


def _add_group(layout: TextLayout, rows: list[Range], needs: list[int], titles: Titles, is_inner: bool = False) -> None:
    """Add lines that all stand under the first. The others may form groups of their own."""
    titles.needs(depth := _depth(layout.text, rows[0]))
    layout.begin_passage()
    head = _add_line(layout, rows[0], needs)
    titles.indented.append((depth, head))
    body = rows[1:]
    heads = _group_heads(layout.text, body) if body and not is_inner and not find_table(layout.text, body) else []
    if heads[:1] == [0]:
        for first, after in pairwise([*heads, len(body)]):
            _add_group(layout, body[first:after], [head], titles, is_inner=True)
        _bind(layout, head, [])
    elif body:
        _bind(layout, head, _add_body(layout, body, [head], titles))


def _add_body(
    layout: TextLayout, rows: list[Range], needs: list[int], titles: Titles, may_have_head: bool = False
) -> list[int]:
    """Add a table, a log or indented lines. Returns the outermost lines that have nothing under them."""
    text = layout.text
    depths = [_depth(text, row) for row in rows]
    table = find_table(text, rows)
    if table and (table.kind == "log" or not (_is_nested(text, rows, depths) or are_fields(text, rows))):
        add_table(layout, table, needs)
        return []
    if may_have_head and _has_head(text, rows, depths):
        _add_group(layout, rows, needs, titles)
        return []
    return _add_indented(layout, rows, depths, needs, titles)


def _add_indented(
    layout: TextLayout, rows: list[Range], depths: list[int], needs: list[int], titles: Titles
) -> list[int]:
    outermost: list[int] = []
    blocks: list[tuple[int, int, list[int]]] = []  # (depth, unit, its childless children) around this line

    def close_blocks(depth: int) -> int | None:
        unit = None
        while blocks and (blocks[-1][0] >= depth or len(blocks) > _DEEPEST):
            _, unit, leaves = blocks.pop()
            if unit == len(layout.units) - 1:
                (blocks[-1][2] if blocks else outermost).append(unit)
            else:
                _bind(layout, unit, leaves)
        return unit

    for row, depth in zip(rows, depths, strict=True):
        closed = close_blocks(depth)
        layout.begin_passage()
        unit = _add_line(layout, row, [blocks[-1][1]] if blocks else needs)
        if closed is not None and layout.text_of(layout.units[unit]).lstrip().startswith(("}", "]", ")", "</")):
            layout.units[closed].needs.append(unit)
            layout.units[unit].needs.append(closed)
        blocks.append((depth, unit, []))
    # An indented paragraph may continue these blocks.
    titles.indented += [(depth, unit) for depth, unit, _ in blocks]
    close_blocks(0)
    return outermost


def _add_line(layout: TextLayout, row: Range, needs: list[int]) -> int:
    first = len(layout.units)
    if row[1] - row[0] > LONGEST_UNIT and is_words(layout.text[row[0] : row[1]]):
        add_sentences(layout, *row, needs, is_item=True)
    else:
        layout.add_whole(*row, "record", needs)
    return first


def _bind(layout: TextLayout, head: int, leaves: list[int]) -> None:
    """Lines with different names are the fields of one record. Other lines are one only if they are very short."""
    rows = [(layout.units[index].start, layout.units[index].end) for index in leaves]
    if are_fields(layout.text, rows):
        layout.bind_record(head, leaves)
    else:
        layout.bind_record(head, longest=LONGEST_PLAIN_RECORD)


def _depth(text: str, row: Range) -> int:
    """Twice the indentation, and one more for a bullet, since a list belongs to the line above it."""
    indent = _INDENT.match(text, *row)
    assert indent is not None
    if stars := _REPEATED_BULLET.match(text, *row):
        return len(stars.group())
    return 2 * len(indent.group().expandtabs(4)) + bool(BULLET.match(text, indent.end(), row[1]))


def _is_nested(text: str, rows: list[Range], depths: list[int]) -> bool:
    """Whether lines are indented under others. Numbers that are aligned to the right are not."""
    return len({depth for row, depth in zip(rows[1:], depths[1:], strict=True) if not _is_numbered(text, row)}) > 1


def _is_numbered(text: str, row: Range) -> bool:
    return text[row[0] : row[1]].lstrip()[:1].isdigit() and not BULLET.match(text, *row)


def _separators(line: str) -> frozenset[str]:
    return frozenset(_SEPARATOR.findall(line[:LONGEST_UNIT].strip()))


def _has_digit(line: str) -> bool:
    return bool(_DIGIT.search(line))


def _first_word(line: str) -> str:
    return _FIRST_WORD.findall(line[:LONGEST_UNIT])[0]


def _is_caption(text: str, rows: list[Range]) -> bool:
    """Whether the first line is a title, which also holds for the paragraphs after this one."""
    first, second = (text[start:end] for start, end in rows[:2])
    is_plain = not _separators(first.rstrip().removesuffix(":")) and not first[0].isspace()
    is_parent = first.rstrip().endswith(":") and _depth(text, rows[1]) > 0
    if first.strip().isdigit():  # it numbers its own paragraph, as in subtitles
        return False
    return is_plain and not is_parent and _differ(first, second) and count_title_lines(text, rows) > 0


def _differ(first: str, second: str) -> bool:
    return _separators(first) != _separators(second) or _has_digit(first) != _has_digit(second)


def _has_head(text: str, rows: list[Range], depths: list[int]) -> bool:
    """Whether the first line, though it is indented like some later ones, says what they all are about."""
    peers = [row for row, depth in zip(rows, depths, strict=True) if depth <= depths[0]]
    if len(peers) < 2 or BULLET.match(text, *rows[0]) or (depths[1] > depths[0] and len(peers) > 2):
        return False
    first, second = (text[start:end] for start, end in peers[:2])
    is_long_row = len(second.split()) > 2 * len(first.split())
    return _differ(first, second) or is_long_row or are_fields(text, peers)


def _group_heads(text: str, rows: list[Range]) -> list[int]:
    """The lines that are of the first or second line's kind, if that kind recurs and always has others after it."""
    depths = [_depth(text, row) for row in rows]
    least = min(depths)
    outer = [index for index, depth in enumerate(depths) if depth == least]
    texts = [text[rows[index][0] : rows[index][1]] for index in outer]
    kinds_of: tuple[Callable[[str], Hashable], ...] = (_first_word, _separators, _has_digit)
    for model in range(min(2, len(outer))):
        if outer[model] != model or LOG_ENTRY.match(texts[model]):
            break
        for kind_of in kinds_of:
            # A row of a table may start with the same word as a later row, and have no other kind for all that.
            is_row = kind_of is _first_word and _separators(texts[model]) & set(",;|\t")
            if is_row and not FIELD.match(texts[model]):
                continue
            kind = kind_of(texts[model])
            alike = [place for place in range(model, len(outer)) if kind_of(texts[place]) == kind]
            if len(alike) > 1 and all(after - place > 1 for place, after in pairwise([*alike, len(outer)])):
                return [outer[place] for place in alike]
    return []
