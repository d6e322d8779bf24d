"""Joining kept units into text: verbatim spans, with delimiters in the gaps and the brackets that keep JSON valid."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from .results import Span
from .structure import Layout, Range

# A span of the input, or the text that stands between two spans.
Piece = Span | str

LONGEST_KEPT_SPACE = 64
_LONGEST_MARKER = 64


def text_of(pieces: Sequence[Piece], source: str) -> str:
    return "".join(piece if isinstance(piece, str) else source[piece.start : piece.end] for piece in pieces)


def spans_of(pieces: Sequence[Piece]) -> list[Span]:
    return [piece for piece in pieces if isinstance(piece, Span)]


def assemble(
    layout: Layout,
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
    documents = []
    for source, found in zip(layout.documents, entries, strict=True):
        writer = _Writer(layout, source, delimiter, markers)
        for span, unit_index in sorted(found, key=lambda entry: entry[0].start):
            writer.write(span, unit_index)
        writer.close_until(None)
        documents.append(writer.pieces)
    return documents


class _Writer:
    def __init__(self, layout: Layout, source: str, delimiter: str, markers: re.Pattern[str]) -> None:
        self.pieces: list[Piece] = []
        self._units = layout.units
        self._source = source
        self._delimiter = delimiter
        self._markers = markers
        self._open: list[int] = []  # the openers of the JSON values around this point
        self._has_member = False

    def write(self, span: Span, index: int | None) -> None:
        unit = None if index is None else self._units[index]
        self.close_until(unit.parent if unit else None)
        if not self._open:
            self._append(span, self._delimiter, " \t\r\n")
        elif self._closer(self._open[-1]) == '"':
            self._append(span, json.dumps(self._delimiter)[1:-1] if self._has_member else "", " ")
        elif self._has_member:
            self._append(span, ",", " \t\r\n,")
        else:
            self._append(span, "", " \t\r\n")
        self._has_member = True
        if index is not None and unit is not None and unit.close is not None:
            self._open.append(index)
            self._has_member = False

    def close_until(self, parent: int | None) -> None:
        while self._open and self._open[-1] != parent:
            index = self._open.pop()
            opener, closer = self._units[index], self._closer(index)
            assert opener.close is not None
            span = Span(opener.document, opener.close, opener.close + 1, spans_of(self.pieces[-1:])[0].score)
            self._append(span, "", " " if closer == '"' else " \t\r\n")
            self._has_member = True

    def _closer(self, opener: int) -> str:
        return self._source[self._units[opener].close or 0]

    def _append(self, span: Span, glue: str, filler: str) -> None:
        """Extend the last span if only `filler` characters lie between the two; otherwise put `glue` there."""
        last = self.pieces[-1] if self.pieces else None
        if isinstance(last, Span):
            is_near = span.start - last.end <= LONGEST_KEPT_SPACE
            if is_near and not self._source[last.end : span.start].strip(filler):
                self.pieces[-1] = replace(last, end=max(last.end, span.end), score=max(last.score, span.score))
                return
            if not glue and not self._open and self._source[last.end] in filler and span.end - span.start > 1:
                # With an empty delimiter, the source's own space keeps two words or numbers from fusing.
                self.pieces[-1] = last = replace(last, end=last.end + 1)
            if self._forges_marker(last, glue, span):
                glue += " "
            if glue:
                self.pieces.append(glue)
        self.pieces.append(span)

    def _forges_marker(self, last: Span, glue: str, span: Span) -> bool:
        before = self._source[max(last.start, last.end - _LONGEST_MARKER) : last.end]
        after = self._source[span.start : min(span.end, span.start + _LONGEST_MARKER)]
        held = len(self._markers.findall(before)) + len(self._markers.findall(after))
        return len(self._markers.findall(before + glue + after)) > held
