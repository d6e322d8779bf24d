"""Compressing a prompt that arrives as token ids. Ids outside the message contents are passed on as they are."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from .assembly import Piece, spans_of
from .options import Ceiling, Options, check_text
from .question import Turn, latest_request, tagged, user_turn, whole_turn
from .results import CompressedPrompt, CompressionReport
from .shortening import Document, Shortener
from .structure import Range
from .structure.layout import strip
from .template import ChatFormat, Content
from .tokens import Vocabulary

_TOKENS_A_JOIN = 4
_BARE_TOOL_CALL = re.compile(r'\[?\{\s*"name":\s*"[^"]*",\s*"(?:arguments|parameters)"')


@dataclass(frozen=True)
class _Region:
    """Tokens `first` to `last` of the prompt, which spell `before`, `document` (from character `start`) and `after`.

    `before` and `after` are what a token that straddles an end of the document holds outside it.
    """

    first: int
    last: int
    start: int
    before: str
    document: Document
    after: str


def _joins(documents: Sequence[Document]) -> int:
    """Room for the delimiters between pins."""
    return _TOKENS_A_JOIN * sum(len(document.pins) for document in documents)


class Prompt:
    """One prompt, decoded and divided into turns."""

    def __init__(self, token_ids: list[int], vocabulary: Vocabulary, chat: ChatFormat, question: str | None) -> None:
        self.ids = token_ids
        self._vocabulary = vocabulary
        self._text, self._offsets = vocabulary.spell(token_ids)
        check_text("the prompt", self._text)
        self._controls = {
            self._offsets[index + 1] - len(vocabulary.controls[token]): token
            for index, token in enumerate(token_ids)
            if token in vocabulary.controls
        }
        self._control_starts = sorted(self._controls)
        contents = chat.contents(self._text, self._controls) or [Content("user", 0, len(self._text))]
        if contents[-1].role == "assistant":  # the reply that is being written
            contents.pop()
        self._turns = [self._read(content, question) for content in contents if content.role != "system"]
        self.question = self._request() if question is None else question

    def compress(self, shortener: Shortener, options: Options, ceiling: Ceiling) -> CompressedPrompt:
        # Code and then earlier requests lose their pins only if the prompt cannot fit with them.
        for pin_code, pin_history in ((options.pin_code, True), (False, True), (False, False)):
            regions = list(self._regions(pin_code, pin_history))
            documents = [region.document for region in regions]
            tokens = sum(region.last - region.first for region in regions)
            outside = len(self.ids) - tokens
            pinned = min(tokens, sum(map(self._pinned_tokens, regions)))
            if len(self.ids) <= ceiling.tokens or outside + pinned + _joins(documents) <= ceiling.tokens:
                break
        ceiling.check(outside + pinned)
        allowance = int(min(options.allowance(tokens - pinned), ceiling.tokens - outside - pinned))
        if pinned + allowance >= tokens:
            return CompressedPrompt(self.ids)
        original = options.positions == "original"
        if original:
            shortener = replace(shortener, delimiter="")

        def build(pieces: list[list[Piece]]) -> list[int]:
            return self._kept_positions(regions, pieces) if original else self._encode(regions, pieces)

        result = shortener.shorten(
            documents, self.question, tokens, pinned, allowance, lambda pieces: len(build(pieces)) - outside
        )
        ceiling.check(outside + result.tokens)
        spans = [
            replace(span, document=0, start=region.start + span.start, end=region.start + span.end)
            for region, pieces in zip(regions, result.pieces, strict=True)
            for span in spans_of(pieces)
        ]
        built, report = build(result.pieces), CompressionReport(self.question, spans)
        if original:
            return CompressedPrompt([self.ids[position] for position in built], built, report)
        return CompressedPrompt(built, None, report)

    def _read(self, content: Content, question: str | None) -> tuple[Content, Turn]:
        """A message without the control tokens and white space at its ends."""
        start, end = strip(self._text, content.start, content.end)
        inside = self._controls_in(start, end)
        # A tag that opens or closes a tool call may be a control token, and must stay to mark that call.
        inside = [span for span in inside if "tool_call" not in self._text[span[0] : span[1]].lower()]
        for first, last in reversed(inside):
            if last == end:
                end = strip(self._text, start, first)[1]
        for first, last in inside:
            if first == start and last <= end:
                start = strip(self._text, last, end)[0]
        text = self._text[start:end]
        turn = user_turn(text, question) if content.role == "user" else whole_turn(text)
        if content.role == "assistant" and _BARE_TOOL_CALL.match(text):
            turn = replace(turn, pins=[(0, len(text))])
        return Content(content.role, start, end), turn

    def _request(self) -> str:
        call = ""
        for content, turn in self._turns:
            if content.role == "user":
                call = ""
            elif content.role == "assistant" and (calls := tagged(turn.text, "<tool_call>", "</tool_call>")):
                call = turn.text[calls[-1][0] + len("<tool_call>") : calls[-1][1] - len("</tool_call>")].strip()
        return latest_request([turn for content, turn in self._turns if content.role == "user"], call)

    def _regions(self, pin_code: bool, pin_history: bool) -> Iterator[_Region]:
        last_user = next((turn for content, turn in reversed(self._turns) if content.role == "user"), None)
        for content, turn in self._turns:
            is_last = turn is last_user
            turn = turn if pin_history else turn.loosened(is_last)
            if turn.start == turn.end:
                continue
            start, end = content.start + turn.start, content.start + turn.end
            document = turn.document(pin_code and is_last)
            document.pins.extend((first - start, last - start) for first, last in self._controls_in(start, end))
            first, last = self._tokens_over(start, end)
            before, after = self._text[self._offsets[first] : start], self._text[end : self._offsets[last]]
            yield _Region(first, last, start, before, document, after)

    def _pinned_tokens(self, region: _Region) -> int:
        return region.document.pinned_tokens(self._vocabulary) + bool(region.before) + bool(region.after)

    def _tokens_over(self, start: int, end: int) -> Range:
        """The tokens that spell any of these characters, with all the tokens of each character."""
        first = bisect_left(self._offsets, self._offsets[bisect_right(self._offsets, start) - 1])
        return first, bisect_left(self._offsets, end)

    def _controls_in(self, start: int, end: int) -> list[Range]:
        found = self._control_starts[bisect_left(self._control_starts, start) : bisect_left(self._control_starts, end)]
        return [(place, place + len(self._vocabulary.controls[self._controls[place]])) for place in found]

    def _encode(self, regions: Sequence[_Region], pieces: list[list[Piece]]) -> list[int]:
        ids: list[int] = []
        position = 0
        for region, kept in zip(regions, pieces, strict=True):
            ids += self.ids[position : region.first] + self._encode_region(region, kept)
            position = region.last
        return ids + self.ids[position:]

    def _encode_region(self, region: _Region, pieces: list[Piece]) -> list[int]:
        """A control token comes out only where the prompt held one; all else is encoded as plain text."""
        ids: list[int] = []
        plain = region.before
        for piece in pieces:
            if isinstance(piece, str):
                plain += piece
                continue
            position, end = region.start + piece.start, region.start + piece.end
            for first, last in self._controls_in(position, end):
                ids += [*self._vocabulary.encode_plain(plain + self._text[position:first]), self._controls[first]]
                plain, position = "", last
            plain += self._text[position:end]
        return ids + self._vocabulary.encode_plain(plain + region.after)

    def _kept_positions(self, regions: Sequence[_Region], pieces: list[list[Piece]]) -> list[int]:
        """The tokens that are not wholly inside a document, the last one, and those that overlap a span."""
        kept = set(range(len(self.ids)))
        for region, found in zip(regions, pieces, strict=True):
            inside = range(region.first + bool(region.before), min(region.last - bool(region.after), len(self.ids) - 1))
            kept.difference_update(inside)
            for span in spans_of(found):
                kept.update(range(*self._tokens_over(region.start + span.start, region.start + span.end)))
        return sorted(kept)
