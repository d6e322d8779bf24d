"""JSON, and Python's way of printing the same data: small values whole, large ones as an opener and its members.

Any selection of these units closes into a value that parses.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from .layout import LONGEST_UNIT, Range, TextLayout, divide, strip

_DEEPEST = 24
_MOST_FAILURES = 200
_LONGEST_LABEL = 80
_LONGEST_NESTED_UNIT = 200

_START = re.compile(
    r"""(?<![^\s>:\ufeff])(?:\{\s*["']|\[\s*(?:[\[{"']|(?:-?[\d.eE+-]+|true|false|null)\s*[,\]]))""",
)
_STRING = r""""[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*'"""
_STRING_OR_BRACKET = re.compile(rf"{_STRING}|[\[\]{{}}()]", re.DOTALL)
_SCALAR = re.compile(rf"{_STRING}|[^\s,:\]}}]+", re.DOTALL)
_BETWEEN = re.compile(r"[\s,:]*")
_LABEL = re.compile(r"""["'](?:\w*_)?(?:id|name|title|key|path|url|number)["']\s*:\s*[^\s\[{]""", re.IGNORECASE)
# Escapes are matched from the left, so that the second backslash of a pair never starts one.
_STRING_PART = re.compile(
    r"(?P<line>(?:\\n)+)|(?P<stop>(?<!\\n\d)[.!?] |[\u3002\uff01\uff1f]|\\u3002)|\\u[0-9a-fA-F]{4}|\\."
)
# Numbers stay text: only where a value ends matters, and Python refuses to convert very long integers.
_DECODER = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)
# What stands between the spaces of a value, with strings whole. The opener of a string ends in a lone quote.
WITHOUT_SPACES = re.compile(rf"(?:{_STRING}|\S)+", re.DOTALL)


def find_json(text: str, start: int, end: int) -> Iterator[Range]:
    """The objects and arrays in a range."""
    part = text[start:end]
    position = failures = 0
    while failures < _MOST_FAILURES and (match := _START.search(part, position)):
        try:
            position = _DECODER.raw_decode(part, match.start())[1]
        except json.JSONDecodeError as error:
            stop = _end_of_value(part, match.start()) if part[error.pos : error.pos + 1] == "'" else None
            if stop is None or not _is_python_literal(part[match.start() : stop]):
                position, failures = max(error.pos, match.end(), stop or 0), failures + 1
                continue
            position = stop
        except RecursionError:
            return
        yield start + match.start(), start + position


def add_json(layout: TextLayout, start: int, end: int, needs: Sequence[int]) -> None:
    layout.begin_passage()
    _add_value(layout, start, start, end, needs, None, 0)


def is_container(member: str) -> bool:
    """Whether the text of a unit, with or without a key, is a whole object or array."""
    return member.endswith(("}", "]"))


def _is_python_literal(source: str) -> bool:
    try:
        ast.literal_eval(source)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return False
    return True


def _add_value(
    layout: TextLayout, start: int, value: int, end: int, needs: Sequence[int], parent: int | None, depth: int
) -> int:
    """Add a value that begins at `value`, together with its key, which begins at `start`."""
    text = layout.text
    is_small = end - start <= min(layout.longest, _LONGEST_NESTED_UNIT)
    if is_small or text[value] not in "{[\"'" or depth >= _DEEPEST:
        return layout.add(start, end, "json", needs, parent)
    members = list(_members(text, value, end)) if text[value] in "{[" else []
    if end - start <= layout.longest and not any(text[inner] in "{[" for _, inner, _ in members):
        return layout.add(start, end, "json", needs, parent)
    parts = [] if text[value] in "{[" else list(_string_parts(text, value + 1, end - 1, layout.longest))
    if not members and len(parts) < 2:
        return layout.add(start, end, "json", needs, parent)
    opener = layout.add(start, value + 1, "json", needs, parent)
    layout.units[opener].close = end - 1
    for part in parts:
        layout.add(*part, "prose", [opener], opener)
    scalars = []
    for first, inner, last in members:
        if text[inner] in "{[" or text[value] == "[":
            layout.begin_passage()
        member = _add_value(layout, first, inner, last, [opener], opener, depth + 1)
        if text[value] == "{" and text[inner] not in "{[" and layout.units[member].close is None:
            scalars.append(member)
    if text[value] == "{":
        layout.bind_record(opener, scalars)
        # An object's name or id is its title.
        labels = (index for index in scalars if _is_label(layout.text_of(layout.units[index])))
        layout.units[opener].needs += [*labels][:1]
    return opener


def _is_label(member: str) -> bool:
    return len(member) <= _LONGEST_LABEL and bool(_LABEL.match(member))


def _members(text: str, start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """For each member of a container: where its key starts, where its value starts, and where that ends."""
    position = _skip(text, start + 1)
    while position < end - 1:
        value = _skip(text, _end_of_value(text, position)) if text[start] == "{" else position
        value = position if value >= end - 1 else value  # the last item of a Python set
        last = _end_of_value(text, value)
        yield position, value, last
        position = _skip(text, last)


def _end_of_value(text: str, start: int) -> int:
    if text[start] not in "{[(":
        scalar = _SCALAR.match(text, start)
        return scalar.end() if scalar else start + 1
    depth = 0
    for match in _STRING_OR_BRACKET.finditer(text, start):
        character = text[match.start()]
        depth += (character in "{[(") - (character in "}])")
        if not depth:
            return match.end()
    return len(text)


def _skip(text: str, position: int) -> int:
    match = _BETWEEN.match(text, position)
    return match.end() if match else position


def _string_parts(text: str, start: int, end: int, longest: int) -> Iterator[Range]:
    """The lines of a string, and the sentences of a long line. No cut falls inside an escape."""
    breaks = [match for match in _STRING_PART.finditer(text, start, end) if match.lastgroup]
    line_ends = [match.end() for match in breaks if match["line"]]
    stops = iter([*(match.end() for match in breaks), end])
    for line_start, line_end in pairwise([start, *line_ends, end]):
        cuts = [line_start]
        while cuts[-1] < line_end:
            cuts.append(next(stops))
        if line_ends and line_end - line_start <= min(longest, LONGEST_UNIT // 3):
            cuts = [line_start, line_end]
        for first, last in pairwise(cuts):
            yield from divide(text, *strip(text, first, last), longest, longest_word=end - start)
