"""Telling the request in a long user turn from the material that it is about."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..structure import Range
from ..structure.layout import lines, paragraphs, strip
from ..structure.prose import sentences
from .contents import SHORT_TURN, instruction_blocks

_LONGEST_EDGE = 1000
_LONGEST_PLAIN_EDGE = 300
_LONGEST_ASIDE = 200
_FOLLOW_UP = 24

_ASKS = re.compile(
    r"[?\uff1f\u061f]\s*$|^\W{0,3}(?:question|query|q|问题)\W{0,2}[:\uff1a]"
    r"|^(?:who|whom|whose|what|when|where|which|why|how)\b[^.\n]*\Z",
    re.IGNORECASE | re.MULTILINE,
)
_ORDERS = re.compile(
    r"\W{0,3}(?:(?:now|then|please),? )*(?:answer|summari[sz]e|explain|describe|list|find|give|tell|write|rewrite|read"
    r"|use|using|based on|according to|given|translate|extract|identify|name|compare|fix|review|respond|reply|return"
    r"|classify|count|check|show|provide|please|only|do not|you are|your task|task:|instructions?:|tl;?dr)(?!\w)|请",
    re.IGNORECASE,
)
_LABELS = re.compile(r"^\W{0,3}(?:question|query|q)\W{0,2}:\s*|\s*\b(?:answer|a):\s*\Z", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Turn:
    """Only characters `start` to `end` of a text may be cut, less its `pins`, and less its `edges` while they fit.

    Without `is_request`, `request` is only the text of the edges.
    """

    start: int
    end: int
    pins: list[Range] = field(default_factory=list)
    request: str = ""
    is_request: bool = False
    edges: list[Range] = field(default_factory=list)


def user_turn(text: str, question: str | None = None) -> Turn:
    """A short turn is all request. In a long one the request is sought at both ends, which stay in any case."""
    pins = instruction_blocks(text)
    start, end = _inside(text, pins)
    if end - start <= SHORT_TURN:
        return Turn(end, end, [], _without_labels(text[start:end]), start < end)
    head = _segments(text, start, min(end, start + 2 * _LONGEST_EDGE))
    tail = _segments(text, max(start, end - 2 * _LONGEST_EDGE), end)[::-1]
    # In a turn that is not much longer than its two ends, one end's request must not be found from the other.
    opening = _request(text, [segment for segment in head if segment[1] < end])
    closing = _request(text, [segment for segment in tail if segment[0] > start])
    # A request lies outside the document, so that the scorer's work on that can serve the next question.
    if opening:
        start = strip(text, opening[1], end)[0]
    if closing:
        end = max(start, strip(text, start, closing[0])[1])
    edges = [*([] if opening else _edge(text, head[0], False)), *([] if closing else _edge(text, tail[0], True))]
    place = text.rfind(question.strip()) if question and question.strip() else -1
    if question and place >= 0:
        pins.append((place, place + len(question.strip())))
    requests = [_focus(text, span, span is closing) for span in (opening, closing) if span]
    asked = [request for request in requests if _ASKS.search(request)]
    if opening and not asked and not closing and tail[0][1] - tail[0][0] <= _LONGEST_ASIDE:
        requests.append(text[tail[0][0] : tail[0][1]])
    request = "\n".join(asked or requests or [text[first:last] for first, last in edges])
    return Turn(start, end, pins, _without_labels(request), bool(requests) or place >= 0, edges)


def latest_request(turns: Sequence[Turn], tool_call: str = "") -> str:
    """What a chat is after: its last request, with the one before if that is a mere follow-up, and a tool call."""
    requests = [turn.request for turn in turns if turn.is_request or turn is turns[-1]]
    count = 2 if requests and len(requests[-1]) <= _FOLLOW_UP else 1
    return "\n".join(filter(None, [*requests[-count:], tool_call]))


def _inside(text: str, blocks: list[Range]) -> Range:
    """The turn without the instruction blocks at its ends, which an agent's harness adds around the user's words."""
    start, end = strip(text, 0, len(text))
    blocks = [(first, last) for first, last in blocks if not _ASKS.search(text[first : text.rfind("<", first, last)])]
    for first, last in sorted(blocks):
        if first == start:
            start = strip(text, last, end)[0]
    for first, last in sorted(blocks, reverse=True):
        if last == end and first >= start:
            end = strip(text, start, first)[1]
    return start, end


def _without_labels(request: str) -> str:
    return _LABELS.sub("", request).strip()


def _edge(text: str, segment: Range, is_tail: bool) -> list[Range]:
    """The outermost sentences of an end that asks for nothing. It may still be an instruction that we cannot read."""
    start, end = segment
    if end - start > SHORT_TURN:
        return []
    parts = list(sentences(text, start, end, _LONGEST_PLAIN_EDGE))
    if is_tail:
        return [(first, end) for first, _ in parts if end - first <= _LONGEST_PLAIN_EDGE][:1]
    return [(start, last) for _, last in parts if last - start <= _LONGEST_PLAIN_EDGE][-1:]


def _focus(text: str, request: Range, is_tail: bool) -> str:
    """A request without the material that shares a long paragraph with its question. Options after it stay."""
    start, end = request
    if end - start > _LONGEST_ASIDE:
        parts = [part for line in lines(text, start, end) for part in sentences(text, *line, SHORT_TURN)]
        asking = [(first, last) for first, last in parts if _ASKS.search(text[first:last])]
        if asking and asking[-1][1] - asking[0][0] > _FOLLOW_UP:
            start, end = asking[0][0], end if is_tail else asking[-1][1]
    return text[start:end]


def _segments(text: str, start: int, end: int) -> list[Range]:
    """Short paragraphs whole, and of a long one the lines, or the sentences of a long line that holds no JSON."""
    segments: list[Range] = []
    for paragraph in paragraphs(text, start, end):
        for first, last in [paragraph] if paragraph[1] - paragraph[0] <= SHORT_TURN else lines(text, *paragraph):
            whole = last - first <= SHORT_TURN or re.search(r'[{\[]\s*"|"\s*[}\]]|":', text[first:last])
            segments += [(first, last)] if whole else sentences(text, first, last, SHORT_TURN)
    return segments


def _request(text: str, segments: list[Range]) -> Range | None:
    """From one end of a turn inwards, as far as the last segment that asks for something, past short asides only."""
    request = None
    asked = False
    for first, last in segments:
        span = min(first, segments[0][0]), max(last, segments[0][1])
        if span[1] - span[0] > _LONGEST_EDGE:
            break
        asks = bool(_ASKS.search(text[first:last]))
        if asks or _ORDERS.match(text[first:last]):
            request, asked = span, asked or asks
        elif asked or last - first > _LONGEST_ASIDE:
            break
    return request
