"""Prompts that arrive as token ids. Ids outside the contents that are cut are passed on as they are."""

from __future__ import annotations

import json
import re
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from ..assembly import Piece, spans_of
from ..options import check_text
from ..results import CompressedPrompt, CompressionReport, Span
from ..structure import Range
from ..structure.layout import paragraphs, strip
from ..tokens import Vocabulary
from .contents import REASONING_TAG, SHORT_TURN, Content, Role, parts_of_reply
from .policy import Edits
from .template import ChatFormat, Region

_ADVICE = "compress_messages, before the template, has no such limit"
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_ESCAPED_CHARACTER = re.compile(r"\\ud[89ab]..\\ud[c-f]..|\\u....|\\.|.", re.DOTALL | re.IGNORECASE)
_DOCUMENTS = re.compile(r"<documents>\n(.*?)\n</documents>", re.DOTALL)
_READS_AS_RULES = re.compile(r"\b(?:you|your|never|always|must|do not|don't)\b", re.IGNORECASE)
_LONGEST_RULES = 8000


class TokenPrompt:
    """One prompt, decoded and divided into contents."""

    def __init__(self, token_ids: list[int], vocabulary: Vocabulary, chat: ChatFormat, keeps_positions: bool) -> None:
        self._ids, self._vocabulary, self._chat, self._keeps_positions = token_ids, vocabulary, chat, keeps_positions
        self._text, self._offsets = vocabulary.spell(token_ids)
        check_text("the prompt", self._text)
        self._controls = {
            self._offsets[index + 1] - len(vocabulary.controls[token]): token
            for index, token in enumerate(token_ids)
            if token in vocabulary.controls
        }
        self._control_starts = sorted(self._controls)
        regions = chat.regions(self._text, self._controls)
        regions = list(self._with_results(regions)) if chat.writes_results_as_user else regions
        self.is_chat = any(region.role in ("user", "schema") for region in regions)
        self.doubts: list[str] = []
        self.contents: list[Content] = []
        # For each content, where its characters lie in the prompt, and whether it is the inside of a JSON string.
        self._places: list[tuple[range | list[int], bool]] = []
        for region in self._with_documents(regions) if self.is_chat else [self._raw_region()]:
            self._add(region)
        if self.is_chat and chat.merged_system:
            self._pin_merged_system(0 if chat.merged_system == "first" else -1)

    def warn(self) -> None:
        for doubt in dict.fromkeys(self.doubts):
            warnings.warn(f"hf_specprefill {doubt}; {_ADVICE}", stacklevel=3)

    def prompt_tokens(self, edits: Edits) -> int:
        return len(self._build(self._in_prompt(edits)))

    def edited(self, edits: Edits, question: str) -> CompressedPrompt:
        if not (cuts := self._in_prompt(edits)):
            return CompressedPrompt(self._ids)
        built = self._build(cuts)
        report = CompressionReport(question, [span for _, pieces in cuts for span in spans_of(pieces)])
        if self._keeps_positions:
            return CompressedPrompt([self._ids[position] for position in built], built, report)
        return CompressedPrompt(built, None, report)

    def _raw_region(self) -> Region:
        """A prompt without the template's markup is one user turn, unless its control tokens show another markup."""
        start, end = strip(self._text, 0, len(self._text))
        for first, last in self._controls_in(start, end):
            start = strip(self._text, last, end)[0] if first == start else start
        for first, last in reversed(self._controls_in(start, end)):
            end = strip(self._text, start, first)[1] if last == end else end
        tokenizer = self._vocabulary.tokenizer
        plain = {getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "sep", "unk")}
        is_raw = all(self._controls[first] in plain for first, _ in self._controls_in(start, end))
        return Region("user" if is_raw else "unparsed", start, end)

    def _with_results(self, regions: list[Region]) -> Iterator[Region]:
        """SmolLM3's template writes a tool's result as a user turn, so the turns after a call are its results."""
        is_after_call = False
        for region in regions:
            if region.role == "assistant":
                reply = self._text[region.start : region.end]
                is_after_call = any(role == "call" for role, _, _ in parts_of_reply(reply))
            is_after_call = is_after_call or region.role == "call"
            yield replace(region, role="tool") if is_after_call and region.role == "user" else region

    def _with_documents(self, regions: list[Region]) -> Iterator[Region]:
        """Granite's template lists the `documents` of a call inside the system turn."""
        for region in regions:
            yield region
            if region.role == "system":
                matches = _DOCUMENTS.finditer(self._text, region.start, region.end)
                yield from (Region("document", *match.span(1)) for match in matches)

    def _add(self, region: Region) -> None:
        start, end = strip(self._text, region.start, region.end)
        text, role = self._text[start:end], region.role
        places: range | list[int] = range(start, end + 1)
        following = REASONING_TAG.match(self._text, strip(self._text, end, end + 100)[0])
        if role == "assistant" and following and "/" in following.group() and not REASONING_TAG.search(text):
            role = "reasoning"  # the template wrote no opening tag for it
        if role in ("unparsed", "schema", "system", "call"):
            text = self._chat.without_markers(text).strip()
            if role in ("unparsed", "schema") and len(text) > SHORT_TURN:
                self.doubts.append("cannot tell whose text a part of this prompt is, and keeps that part whole")
            elif role == "unparsed" and "{" not in text:  # markup alone, with no call's arguments in it
                return
            role = "call" if role == "call" else "kept"
        elif not text and role == "assistant" and self._chat.ignores_calls:
            role = "call"  # such a template leaves an empty turn in a call's place
        elif not text and role != "tool":
            return
        is_quoted = role == "tool" and _is_json_string(text)
        if is_quoted:
            places = [
                *(match.start() for match in _ESCAPED_CHARACTER.finditer(self._text, start + 1, end - 1)),
                end - 1,
            ]
            text = json.loads(text, strict=False)
        pins = [(first - start, last - start) for first, last in self._controls_in(start, end)]
        # Reasoning and the reply after it are one message.
        continues = role == "assistant" and self.contents and self.contents[-1].role == "reasoning"
        message = self.contents[-1].message if continues else len(self.contents)
        self.contents.append(Content(message, cast(Role, role), text, pins))
        self._places.append((places, is_quoted))

    def _pin_merged_system(self, which: int) -> None:
        """Keep what may be system text at the start of a user turn: one paragraph, and more that read as rules."""
        users = [place for place, content in enumerate(self.contents) if content.role == "user"]
        if not users or len((content := self.contents[users[which]]).text) <= SHORT_TURN:
            return
        first, *others = paragraphs(content.text, 0, len(content.text))
        end = first[1]
        for start, last in others:
            if last > _LONGEST_RULES or not _READS_AS_RULES.search(content.text, start, last):
                break
            end = last
        self.contents[users[which]] = replace(content, pins=[*content.pins, (0, end)])
        self.doubts.append(
            "keeps the opening paragraphs of a user turn whole, since this chat template may have put system text there"
        )

    def _in_prompt(self, edits: Edits) -> list[tuple[Range, list[Piece]]]:
        """The range of each content that is cut, and its pieces, in characters of the prompt."""
        cuts = []
        for (places, is_quoted), pieces in zip(self._places, edits, strict=True):
            if pieces is not None:
                moved: list[Piece] = [
                    Span(0, places[piece.start], places[piece.end], piece.score)
                    if isinstance(piece, Span)
                    else (json.dumps(piece, ensure_ascii=False)[1:-1] if is_quoted else piece)
                    for piece in pieces
                ]
                cuts.append(((places[0], places[-1]), moved))
        return cuts

    def _build(self, cuts: list[tuple[Range, list[Piece]]]) -> list[int]:
        """The new token ids, or the positions of the old ones that stay."""
        if self._keeps_positions:
            return self._kept_positions(cuts)
        ids: list[int] = []
        position = 0
        for (start, end), pieces in cuts:
            # A token that straddles an end of the content also holds text outside it.
            first, last = self._tokens_over(start, end)
            before, after = self._text[self._offsets[first] : start], self._text[end : self._offsets[last]]
            ids += self._ids[position:first] + self._encode([before, *pieces, after])
            position = last
        return ids + self._ids[position:]

    def _encode(self, pieces: list[Piece]) -> list[int]:
        """A control token comes out only where the prompt held one; all else is encoded as plain text."""
        ids: list[int] = []
        plain = ""
        for piece in pieces:
            if isinstance(piece, str):
                plain += piece
                continue
            position = piece.start
            for first, last in self._controls_in(piece.start, piece.end):
                ids += [*self._vocabulary.encode_plain(plain + self._text[position:first]), self._controls[first]]
                plain, position = "", last
            plain += self._text[position : piece.end]
        return ids + self._vocabulary.encode_plain(plain)

    def _kept_positions(self, cuts: list[tuple[Range, list[Piece]]]) -> list[int]:
        """The tokens that are not wholly inside a content that is cut, the last one, and those that overlap a span."""
        kept = set(range(len(self._ids)))
        for (start, end), pieces in cuts:
            first, last = self._tokens_over(start, end)
            first, last = first + (self._offsets[first] < start), last - (self._offsets[last] > end)
            kept.difference_update(range(first, min(last, len(self._ids) - 1)))
            for span in spans_of(pieces):
                kept.update(range(*self._tokens_over(span.start, span.end)))
        return sorted(kept)

    def _tokens_over(self, start: int, end: int) -> Range:
        """The tokens that spell any of these characters, with all the tokens of each character."""
        first = bisect_left(self._offsets, self._offsets[bisect_right(self._offsets, start) - 1])
        return first, bisect_left(self._offsets, end)

    def _controls_in(self, start: int, end: int) -> list[Range]:
        starts = self._control_starts[bisect_left(self._control_starts, start) : bisect_left(self._control_starts, end)]
        return [(place, place + len(self._vocabulary.controls[self._controls[place]])) for place in starts]


def _is_json_string(text: str) -> bool:
    """Some templates write a tool result as a JSON string, in which its lines and its own JSON are hidden."""
    try:
        return bool(_STRING.fullmatch(text)) and bool(json.loads(text, strict=False).encode())
    except ValueError:
        return False
