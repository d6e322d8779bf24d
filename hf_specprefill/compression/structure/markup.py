"""XML and HTML: whatever is kept stays between the tags of the elements around it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from html.parser import HTMLParser
from itertools import pairwise

from .layout import LONGEST_FIELD, LONGEST_UNIT, Range, TextLayout, strip
from .titles import SECTION_LEVEL, Titles

_DEEPEST = 24
_MOST_UNCLOSED = 200
_OPENS_A_LINE = re.compile(r"^\ufeff?<[A-Za-z?!]", re.MULTILINE)
_EDGE_BEFORE = re.compile(r"(?:^|[>\n\ufeff])[ \t]*\Z")
_EDGE_AFTER = re.compile(r"[ \t]*(?:[<\r\n]|\Z)")
_MARGIN = 200
# These name the elements after them, which they do not enclose. Their levels are those of `Titles`.
_HEADING_LEVELS = {f"h{level}": level for level in range(1, 7)} | {"caption": 7, "legend": 7, "thead": 8}

# Adds the text from a start to an end, which holds no elements, under the given units.
AddText = Callable[[int, int, list[int]], None]


@dataclass
class Element:
    """The opening tag is `start` to `inner_start`, and the closing one `inner_end` to `end`."""

    name: str
    start: int
    inner_start: int
    inner_end: int = 0
    end: int = 0
    children: list[Element] = field(default_factory=list)


class _Parser(HTMLParser):
    """Finds the elements that are closed. A tag that is never closed, such as `<br>` or `<vector>`, is only text."""

    def __init__(self, text: str, offset: int) -> None:
        super().__init__(convert_charrefs=False)
        self._text, self._offset = text, offset
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self._open = [Element("", 0, 0)]

    def elements(self) -> list[Element]:
        self.feed(self._text)
        return [child for element in self._open for child in element.children]

    def handle_starttag(self, tag: str, attrs: object) -> None:
        start = self._offset + self._position()
        self._open.append(Element(tag, start, start + len(self.get_starttag_text() or "")))

    def handle_startendtag(self, tag: str, attrs: object) -> None:
        self.handle_starttag(tag, attrs)
        element = self._open.pop()
        element.inner_end = element.end = element.inner_start
        self._open[-1].children.append(element)

    def handle_endtag(self, tag: str) -> None:
        names = [element.name for element in self._open[-_MOST_UNCLOSED:]][::-1]
        if tag not in names:
            return
        depth = len(self._open) - 1 - names.index(tag)
        element, *unclosed = self._open[depth:]
        del self._open[depth:]
        element.children += [child for other in unclosed for child in other.children]
        element.inner_end = self._offset + self._position()
        element.end = self._offset + self._text.index(">", self._position()) + 1
        self._open[-1].children.append(element)

    def _position(self) -> int:
        line, column = self.getpos()
        return self._line_starts[line - 1] + column


def find_elements(text: str, start: int, end: int, opaque: Sequence[Range]) -> Iterator[Element]:
    """The outermost elements that do not run on with the text around them. Tags in `opaque` ranges do not count."""
    start = strip(text, start, end)[0]
    if "</" not in text[start:end] or not _OPENS_A_LINE.search(text[start:end]):
        return
    parts, position = [], start
    for first, last in opaque:
        parts += [text[position : max(first, start)], " " * (last - max(first, start))]
        position = last
    try:
        elements = _Parser("".join(parts) + text[position:end], start).elements()
    except AssertionError:  # how the parser refuses an unknown declaration
        return
    previous_end = start
    for element in _blocks(text, elements):
        # An element that is indented under other text, as in a source file, is left to the reader of that text.
        if not text[previous_end : element.start].strip() or text[element.start - 1] in "\n\r>\ufeff":
            previous_end = element.end
            yield element


def add_element(layout: TextLayout, element: Element, titles: Titles, add_text: AddText, depth: int = 0) -> None:
    """Add an element under the `titles` of its siblings. A heading becomes one of them."""
    if level := _heading_level(layout.text, element):
        layout.begin_passage()
        titles.add(layout, _with_indent(layout.text, element.start), element.end, level)
        return
    needs = titles.needs()
    children = _blocks(layout.text, element.children) if depth < _DEEPEST else []
    size = element.end - element.start
    if element.inner_start == element.inner_end or (not children and size <= max(layout.longest, LONGEST_FIELD)):
        layout.add_whole(_with_indent(layout.text, element.start), element.end, "record", needs)
        return
    layout.begin_passage()
    opener = layout.add(_with_indent(layout.text, element.start), element.inner_start, "title", needs)
    leaves: dict[str, list[int]] = {}
    position, inner_titles, label = element.inner_start, Titles([opener]), _label_name(layout.text, children)
    for child, following in pairwise([*children, None]):
        assert child is not None
        add_text(position, child.start, inner_titles.needs())
        first = len(layout.units)
        if child.name in leaves:
            layout.begin_passage()
        if child.name == label:
            head = inner_titles.add(layout, _with_indent(layout.text, child.start), child.end, SECTION_LEVEL)
        else:
            add_element(layout, child, inner_titles, add_text, depth + 1)
        if label and (following is None or following.name == label):
            layout.bind_record(head)
        leaves.setdefault(child.name, []).extend([first] * (first == len(layout.units) - 1))
        position = child.end
    add_text(position, element.inner_end, inner_titles.needs())
    layout.units[opener].needs.append(
        layout.add(_with_indent(layout.text, element.inner_end), element.end, "title", [opener])
    )
    # A child whose name occurs once is a field; those that repeat are the items of a list.
    layout.bind_record(opener, [units[0] for units in leaves.values() if len(units) == 1])


def _heading_level(text: str, element: Element) -> int | None:
    """The level of a heading, of a table's row of column names, or of an element that only wraps one of those."""
    children = element.children
    if element.end - element.start > LONGEST_UNIT:
        return None
    if element.name in _HEADING_LEVELS:
        return _HEADING_LEVELS[element.name]
    if element.name == "tr" and children and all(child.name == "th" for child in children):
        return _HEADING_LEVELS["thead"]
    # Beside a wrapped heading there may be a link, such as a wiki's "edit".
    if children and element.name in ("div", "header") and all(child.name in ("a", "span") for child in children[1:]):
        around = text[element.inner_start : children[0].start] + text[children[-1].end : element.inner_end]
        return None if around.strip() else _heading_level(text, children[0])
    return None


def _label_name(text: str, children: list[Element]) -> str | None:
    """The name of short elements that take turns with the values that they label, as `<dt>` and `<key>` do."""
    places = [place for place, child in enumerate(children) if child.name == children[0].name]
    if len(places) < 2 or any(_heading_level(text, child) for child in children):
        return None
    is_short = all(children[place].end - children[place].start <= LONGEST_FIELD for place in places)
    has_values = all(after - place > 1 for place, after in pairwise([*places, len(children)]))
    return children[0].name if is_short and has_values else None


def _with_indent(text: str, start: int) -> int:
    """Where the line starts, if nothing else comes before this tag in it."""
    before = text[max(0, start - _MARGIN) : start]
    bare = before.rstrip(" \t")
    return start - (len(before) - len(bare)) * bare.endswith("\n")


def _blocks(text: str, elements: list[Element]) -> list[Element]:
    """The elements with a tag or the edge of a line on both sides, unlike an emphasis in a sentence."""
    return [
        element
        for element in elements
        if _EDGE_BEFORE.search(text[max(0, element.start - _MARGIN) : element.start])
        and _EDGE_AFTER.match(text, element.end)
    ]
