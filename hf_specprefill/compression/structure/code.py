"""Source code in any language, read by its indentation: whole short functions, and the lines of long ones."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from .layout import LONGEST_PLAIN_RECORD, Range, TextLayout, lines
from .records import are_fields

_SAMPLE_LINES = 2000
_LONGEST_STATEMENT_LINES = 12
_MOST_FIELDS = 40

_IMPORT = re.compile(
    r"\ufeff?(?:import[ (]|from [\w.]+ import |#\s*include\b|use [\w:{]|using [\w.= ]+;|package [\w.]+;?$"
    r"|require[ (_]|(?:const|let|var) .{1,80}= require\()"
)
_FUNCTION = re.compile(
    r"\s*(?:(?:async|export|default|pub|public|private|protected|static)\s+)*(?:def|fn|func|function|sub)\b"
    r"|(?!\s*(?:if|for|while|switch|else|catch|do)\b)\s*[\w<][^=(\n]{0,120}\([^;{]{0,400}\)[^;={]{0,60}\{"
)
_LOOKS_LIKE_CODE = re.compile(
    r"\s*(?:(?:async )?def \w+\(|class \w+[(:]|@[\w.]+(?:\(|$)|(?:func|fn|function) [\w(]"
    r"|(?:if|elif|for|while|with|except) .*:$|(?:else|try|finally):$|[\w.\[\]]+(?:: [\w\[\], |.]+)? [-+*/|:]?= \S"
    r"|[\w.]+\(.*[(),]$|.*\)\s*[;{]$)"
    r"|\s+(?:return|raise|yield|assert|pass|break|continue)\b"
    r"|\s+(?:let|const|var|int) \w+|(?:extern|typedef|struct|static) \w"
)
_NEUTRAL = re.compile(r"\s*(?:[\])}{,;]+$|#|//|/?\*|\"\"\")")
_BLOCK_COMMENT = re.compile(r"^[ \t]*/\*(?:[^/]|(?<!\*)/(?!\*))*\*/", re.MULTILINE)
_STRING_OR_COMMENT = re.compile(r"\"(?:[^\"\\]|\\.)*\"|'(?:[^'\\]|\\.)*'|(?:#|//).*")
_NAME = re.compile(r"[A-Za-z_]\w*")


@dataclass
class _Statement:
    start: int
    end: int
    indent: int
    head: int  # where it starts, after any decorators


def is_code(text: str, start: int, end: int, share: float) -> bool:
    """Whether at least `share` of the lines, comments and lone brackets apart, read as statements."""
    text = _BLOCK_COMMENT.sub("", text[start:end])
    rows = lines(text, 0, len(text))
    sample = [text[first : min(last, first + 300)].rstrip() for first, last in rows[:: len(rows) // _SAMPLE_LINES + 1]]
    telling = [line for line in sample if _IMPORT.match(line) or not _NEUTRAL.match(line)]
    matching = [line for line in telling if _LOOKS_LIKE_CODE.match(line) or _IMPORT.match(line)]
    # Weighing by length keeps a few long paragraphs of prose from being outvoted by a short listing.
    return len(matching) >= 2 and sum(map(len, matching)) >= share * sum(map(len, telling))


def add_code(layout: TextLayout, start: int, end: int, needs: Sequence[int]) -> None:
    """Add a listing. A unit needs the headers of the blocks around it, their closing braces, and the imports."""
    text = layout.text
    statements = _statements(text, lines(text, start, end))
    first_unit = len(layout.units)
    imports: list[int] = []
    blocks: list[tuple[int, int]] = []  # (indent, unit) of the headers around this point
    layout.begin_passage()
    index = 0
    while index < len(statements):
        statement = statements[index]
        closed = None
        while blocks and blocks[-1][0] >= statement.indent:
            closed = blocks.pop()
        last = index
        if _FUNCTION.match(text, statement.head, statement.end):
            layout.begin_passage()
            last = _last_of_short_function(text, statements, index, layout.longest)
        unit = layout.add_whole(statement.start, statements[last].end, "code", [blocks[-1][1]] if blocks else needs)
        if closed and closed[0] == statement.indent and _closes_block(text, statement):
            layout.units[closed[1]].needs.append(unit)
            layout.units[unit].needs.append(closed[1])
            inner = range(closed[1] + 1, unit)
            # A block that only gives values to names, such as a struct or a CSS rule, is a record. So is a short one.
            if len(inner) <= _MOST_FIELDS and are_fields(text, [_range_of(layout, one) for one in inner]):
                layout.bind_record(closed[1])
            else:
                layout.bind_record(closed[1], longest=min(layout.longest, LONGEST_PLAIN_RECORD))
        if statement.indent == 0 and _IMPORT.match(text, statement.start, statement.end):
            imports.append(unit)
        blocks.append((statement.indent, unit))
        index = last + 1
    _require_imports(layout, first_unit, imports)


def _range_of(layout: TextLayout, index: int) -> Range:
    return layout.units[index].start, layout.units[index].end


def _statements(text: str, rows: list[Range]) -> list[_Statement]:
    """Lines joined while a bracket is open, with decorators and a brace on its own line joined to their header."""
    statements: list[_Statement] = []
    depth = joined = 0
    decorated = False
    for start, end in rows:
        line = text[start:end]
        bare = line.lstrip()
        if statements and (depth > 0 or decorated or bare.rstrip() == "{") and joined < _LONGEST_STATEMENT_LINES:
            statements[-1].end = end
            joined += 1
            if decorated and depth <= 0:
                statements[-1].head = start
        else:
            statements.append(_Statement(start, end, len(line) - len(bare), start))
            depth = joined = 0
        if depth <= 0:
            decorated = bare.startswith("@")
        plain = _STRING_OR_COMMENT.sub("", line[:1000]).rstrip()
        depth += plain.count("(") + plain.count("[") - plain.count(")") - plain.count("]")
        if plain.endswith("{"):  # a callback's body is a block, though the call's bracket is still open
            depth = 0
    return statements


def _last_of_short_function(text: str, statements: list[_Statement], header: int, longest: int) -> int:
    """The function's last statement if all of it makes one unit, and otherwise its header."""
    first = statements[header]
    for index in range(header + 1, len(statements)):
        statement = statements[index]
        if statement.indent <= first.indent:
            return index if statement.indent == first.indent and _closes_block(text, statement) else index - 1
        if statement.end - first.start > longest:
            return header
    return len(statements) - 1


def _closes_block(text: str, statement: _Statement) -> bool:
    line = text[statement.start : statement.end].strip()
    return line.startswith(("}", ")", "]")) or line == "end"


def _require_imports(layout: TextLayout, first_unit: int, imports: list[int]) -> None:
    """Every unit needs all imports. Where they would take over half of the room, it needs those that it mentions."""
    texts = {index: layout.text_of(layout.units[index]) for index in imports}
    others = [unit for index, unit in enumerate(layout.units[first_unit:], first_unit) if index not in texts]
    if sum(map(len, texts.values())) <= layout.room // 2:
        for index in imports[:1]:
            layout.units[index].needs += imports[1:]
        for unit in others:
            unit.needs += imports[:1]
        return
    importer = {name: index for index, line in texts.items() for name in _NAME.findall(line.split("import ")[-1])}
    importer.pop("as", None)
    for unit in others:
        unit.needs += sorted({importer[name] for name in _NAME.findall(layout.text_of(unit)) if name in importer})
