"""Joining kept units into text: verbatim spans, a mark for every cut, and the brackets that keep JSON valid."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from .identifiers import Known
from .results import Span
from .structure import DOCUMENT_BREAK, Range, TextLayout, Unit
from .structure.json_values import WITHOUT_SPACES

# A span of the input, or the text that stands between two spans.
Piece = Span | str

LONGEST_KEPT_SPACE = 64
_LONGEST_MARKER = 64
_SPACE = " \t\r\n\ufeff"


@dataclass(frozen=True)
class Document:
    """A text to shorten, with the ranges of it that must stay.

    A chat's turn never comes back empty, and its pins are widened to whole units. `is_required` keeps a part of a
    document while there is room, as for a turn. A tool result's JSON loses the spaces between its values.
    `known` is None unless identifiers are to be kept, and then holds what the chat has already shown.
    """

    text: str
    pins: list[Range] = field(default_factory=list)
    is_turn: bool = False
    is_required: bool = False
    is_tool_result: bool = False
    known: Known | None = None


def text_of(pieces: Sequence[Piece], source: str) -> str:
    return "".join(piece if isinstance(piece, str) else source[piece.start : piece.end] for piece in pieces)


def spans_of(pieces: Sequence[Piece]) -> list[Span]:
    return [piece for piece in pieces if isinstance(piece, Span)]


def join_documents(documents: Sequence[Document], pieces: Sequence[Sequence[Piece]], delimiter: str) -> str:
    """The documents with blank lines between them, and a mark for dropped ones unless one stands next to them."""
    parts: list[str] = []
    mark, is_marked, has_dropped = delimiter.strip(), False, False
    for document, kept in zip(documents, pieces, strict=True):
        if not kept:
            has_dropped = has_dropped or bool(document.text.strip())
            continue
        if has_dropped and not is_marked and isinstance(kept[0], Span):
            parts.append(mark)
        parts.append(text_of(kept, document.text))
        is_marked, has_dropped = isinstance(kept[-1], str), False
    if parts and has_dropped and not is_marked:
        parts.append(mark)
    return DOCUMENT_BREAK.join(filter(None, parts))


def assemble(
    layout: TextLayout,
    documents: Sequence[Document],
    scores: Sequence[float],
    kept: Sequence[int],
    pins: Sequence[Sequence[Range]],
    delimiter: str,
    markers: re.Pattern[str],
) -> list[list[Piece]]:
    """The pieces of each document, given the indices of kept units and each document's pinned ranges."""
    top = max((scores[index] for index in kept), default=1.0)
    entries: list[list[tuple[Span, int | None]]] = [
        [(Span(document, start, end, top), None) for start, end in ranges] for document, ranges in enumerate(pins)
    ]
    for index in kept:
        unit = layout.units[index]
        entries[unit.document].append((Span(unit.document, unit.start, unit.end, scores[index]), index))
    outermost: list[list[Unit]] = [[] for _ in documents]
    for unit in layout.units:
        if unit.parent is None:
            outermost[unit.document].append(unit)
    result = []
    for document, spans, roots in zip(documents, entries, outermost, strict=True):
        writer = _Writer(layout, document, roots, delimiter, markers)
        for span, unit_index in sorted(spans, key=lambda entry: entry[0].start):
            writer.write(span, unit_index)
        result.append(writer.finish())
    return result


@dataclass
class _OpenValue:
    """A JSON object, array or string whose opener has been written."""

    opener: int
    close: int
    has_member: bool = False
    has_cut: bool = False


class _Writer:
    def __init__(
        self, layout: TextLayout, document: Document, roots: list[Unit], delimiter: str, markers: re.Pattern[str]
    ) -> None:
        self._pieces: list[Piece] = []
        self._units, self._source = layout.units, document.text
        self._markers = markers
        self._is_json = bool(roots) and all(unit.kind == "json" for unit in roots)
        self._marks_nothing = document.is_turn or (self._is_json and len(layout.documents) == 1)
        self._is_compact = document.is_tool_result and not document.pins and bool(delimiter)
        self._mark = json.dumps(delimiter.strip(), ensure_ascii=False) if delimiter.strip() else ""
        self._string_delimiter = json.dumps(delimiter, ensure_ascii=False)[1:-1].replace("'", "\\u0027")
        # Between the lines of JSON Lines, the mark is a line of JSON too.
        self._delimiter = f"\n{self._mark}\n" if self._is_json and self._mark else delimiter
        self._open: list[_OpenValue] = []
        self._last: Span | None = None

    def write(self, span: Span, index: int | None) -> None:
        unit = None if index is None else self._units[index]
        self._close_until(unit.parent if unit else None)
        is_cut = self._is_cut(span.start)
        if not self._open:
            glue = self._delimiter if self._last else self._delimiter.lstrip() * is_cut
        elif self._in_string():
            glue = self._string_delimiter * (is_cut or self._open[-1].has_member)
        else:
            glue = self._between_members(is_cut)
        if self._is_compact and unit and unit.kind == "json":
            self._append_compact(span, glue)
        else:
            self._append(span, glue, is_cut)
        if self._open:
            self._open[-1].has_member = True
        if index is not None and unit is not None and unit.close is not None:
            self._open.append(_OpenValue(index, unit.close))

    def finish(self) -> list[Piece]:
        self._close_until(None)
        if self._last and self._is_cut(len(self._source)) and self._delimiter.strip():
            self._pieces.append(self._delimiter.rstrip())
        elif not self._last and self._marks_nothing and self._mark:
            wrapped = {"[": f"[{self._mark}]", "{": f"{{{self._mark}:{self._mark}}}"}
            self._pieces.append(wrapped[self._source.lstrip(_SPACE)[0]] if self._is_json else self._delimiter.strip())
        return self._pieces

    def _in_string(self) -> bool:
        return bool(self._open) and self._source[self._open[-1].close] in "\"'"

    def _is_cut(self, position: int) -> bool:
        """Whether more than white space, or a comma between members, was dropped before this position."""
        filler = _SPACE + "," * (bool(self._open) and not self._in_string())
        return bool(self._source[self._last.end if self._last else 0 : position].strip(filler).strip())

    def _between_members(self, is_cut: bool) -> str:
        """An array gets a mark in each gap. An object gets one at its end, since its keys must differ."""
        value = self._open[-1]
        value.has_cut = value.has_cut or is_cut
        is_marked = is_cut and self._mark and self._source[value.close] == "]"
        return "," * value.has_member + (f"{self._mark}," if is_marked else "")

    def _close_until(self, parent: int | None) -> None:
        while self._open and self._open[-1].opener != parent:
            value = self._open[-1]
            closer, is_cut, glue = self._source[value.close], self._is_cut(value.close), ""
            if self._in_string():
                glue = self._string_delimiter * is_cut
            elif self._mark and (is_cut or (value.has_cut and closer == "}")):
                glue = "," * value.has_member + self._mark + (f":{self._mark}" if closer == "}" else "")
            assert self._last is not None
            span = replace(self._last, start=value.close, end=value.close + 1)
            if self._is_compact:
                self._append_compact(span, glue)
            else:
                self._append(span, glue, is_cut or bool(glue))
            self._open.pop()

    def _append_compact(self, span: Span, glue: str) -> None:
        for match in WITHOUT_SPACES.finditer(self._source, span.start, span.end):
            is_apart = not self._last or self._source[self._last.end : match.start()] != glue
            if not self._open and self._last and not self._is_cut(match.start()) and glue:
                is_apart = False  # the line break between two lines of JSON Lines
            self._append(replace(span, start=match.start(), end=match.end()), glue, is_apart, keeps_words_apart=False)
            glue = ""

    def _append(self, span: Span, glue: str, is_apart: bool, keeps_words_apart: bool = True) -> None:
        """Extend the last span over what lies between the two, unless they are apart; then `glue` goes there."""
        last = self._last
        if last and not is_apart and span.start - last.end <= LONGEST_KEPT_SPACE:
            span = replace(last, end=max(last.end, span.end), score=max(last.score, span.score))
            self._pieces.pop()
        else:
            if last and not glue and not self._open and keeps_words_apart and span.end - span.start > 1:
                # With an empty delimiter, the source's own space keeps two words or numbers from fusing.
                self._pieces[-1] = last = replace(last, end=last.end + (self._source[last.end] in _SPACE))
            if last and self._forges_marker(last, glue, span):
                glue += " "
            self._pieces += [glue] if glue else []
        self._pieces.append(span)
        self._last = span

    def _forges_marker(self, last: Span, glue: str, span: Span) -> bool:
        before = self._source[max(last.start, last.end - _LONGEST_MARKER) : last.end]
        after = self._source[span.start : min(span.end, span.start + _LONGEST_MARKER)]
        held = len(self._markers.findall(before)) + len(self._markers.findall(after))
        return len(self._markers.findall(before + glue + after)) > held
