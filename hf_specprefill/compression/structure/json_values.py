"""JSON: small values whole, large ones as an opener and its members, so that any selection closes into valid JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from .layout import Layout, Range, divide, strip

_DEEPEST = 24
_MOST_FAILURES = 200
_LONGEST_LABEL = 80

_START = re.compile(r'(?<![^\s>:\ufeff])(?:\{\s*"|\[\s*(?:[\[{"]|(?:-?[\d.eE+-]+|true|false|null)\s*[,\]]))')
_BETWEEN = re.compile(r"[\s,:]*")
_LABEL = re.compile(r'"(?:\w*_)?(?:id|name|title|key|path|url|number)"\s*:\s*[^\s\[{]', re.IGNORECASE)
# Escapes are matched from the left, so that the second backslash of a pair never starts one.
_STRING_PART = re.compile(r"(?P<stop>(?:\\n)+|(?<!\\n\d)[.!?] |[\u3002\uff01\uff1f]|\\u3002)|\\u[0-9a-fA-F]{4}|\\.")
# Numbers stay text: only where a value ends matters, and Python refuses to convert very long integers.
_DECODER = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)


def find_json(text: str, start: int, end: int) -> Iterator[Range]:
    """The objects and arrays in a range."""
    part = text[start:end]
    position = failures = 0
    while failures < _MOST_FAILURES and (match := _START.search(part, position)):
        try:
            position = _DECODER.raw_decode(part, match.start())[1]
        except json.JSONDecodeError as error:
            position, failures = max(error.pos, match.end()), failures + 1
        except RecursionError:
            return
        else:
            yield start + match.start(), start + position


def add_json(layout: Layout, start: int, end: int, needs: Sequence[int]) -> None:
    layout.begin_passage()
    _add_value(layout, start, start, end, needs, None, 0)


def _add_value(
    layout: Layout, start: int, value: int, end: int, needs: Sequence[int], parent: int | None, depth: int
) -> int:
    """Add a value that begins at `value`, together with its key, which begins at `start`."""
    text = layout.text
    if end - start <= layout.longest or text[value] not in '{["' or depth >= _DEEPEST:
        return layout.add(start, end, "json", needs, parent)
    opener = layout.add(start, value + 1, "json", needs, parent)
    layout.units[opener].close = end - 1
    if text[value] == '"':
        for part in _string_parts(text, value + 1, end - 1, layout.longest):
            layout.add(*part, "json", [opener], opener)
        return opener
    label = None
    for first, inner, last in _members(text, value, end):
        if text[inner] in "{[":
            layout.begin_passage()
        member = _add_value(layout, first, inner, last, [opener], opener, depth + 1)
        if label is None and last - first <= _LONGEST_LABEL and _LABEL.match(text, first, last):
            label = member
    if label is not None:  # an object's name or id is its title
        layout.units[opener].needs.append(label)
    return opener


def _members(text: str, start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """For each member of a container: where its key starts, where its value starts, and where that ends."""
    position = _skip(text, start + 1)
    while position < end - 1:
        value = _skip(text, _DECODER.raw_decode(text, position)[1]) if text[start] == "{" else position
        last = _DECODER.raw_decode(text, value)[1]
        yield position, value, last
        position = _skip(text, last)


def _skip(text: str, position: int) -> int:
    match = _BETWEEN.match(text, position)
    return match.end() if match else position


def _string_parts(text: str, start: int, end: int, longest: int) -> Iterator[Range]:
    """The sentences and lines of a string, which is never cut inside an escape."""
    stops = [match.end() for match in _STRING_PART.finditer(text, start, end) if match["stop"]]
    for first, last in pairwise([start, *stops, end]):
        yield from divide(text, *strip(text, first, last), longest, longest_word=end - start)
