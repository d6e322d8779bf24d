"""The stretches of a chat that may be cut, each with what the policy must know: its age, its pins, its request."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..assembly import Document, Piece, text_of
from ..identifiers import Known, identifiers, shown_by
from ..structure import code_ranges
from ..structure.layout import strip
from .contents import CALL_TAG, SHORT_TURN, Content, Role, instruction_blocks, parts_of_reply
from .question import Turn, latest_request, user_turn

_LONGEST_CALL_IN_REQUEST = 1000


@dataclass(eq=False)
class Section:
    """A stretch of content number `place`. It became old at content number `horizon`, if it has.

    `pieces` is what is left of its `body`, or None while that is whole.
    """

    place: int
    content: Content
    role: Role
    turn: Turn
    horizon: int | None = None
    is_long: bool = False
    pieces: list[Piece] | None = None

    @property
    def body(self) -> str:
        return self.content.text[self.turn.start : self.turn.end]

    @property
    def current(self) -> str:
        return self.body if self.pieces is None else text_of(self.pieces, self.body)


class History:
    """The sections of a chat, in order."""

    def __init__(self, contents: Sequence[Content], question: str | None) -> None:
        self.contents = contents
        self.sections = [section for place, one in enumerate(contents) for section in _sections(place, one, question)]
        self._asking = [one for one in self.sections if one.role == "user" and (one.turn.request or one.body)]
        # A message's last text stands for it: its request is complete there.
        self._user_turns = sorted({one.content.message: one.place for one in self._asking}.values())
        self._first_results = _first_results(self.sections)
        self.last_user_message = contents[self._user_turns[-1]].message if self._user_turns else None
        characters: dict[int, int] = defaultdict(int)
        for section in self.sections:
            if section.role in ("assistant", "reasoning"):
                characters[section.content.message] += len(section.body)
        for section in self.sections:
            size = characters[section.content.message] if section.role == "reasoning" else len(section.body)
            section.is_long = section.role not in ("call", "kept") and size > SHORT_TURN * (section.role != "user")
            section.is_long = section.is_long and bool(section.body)
            section.horizon = self._horizon(section)
        self._digests = [b""]
        for content in contents:
            self._digests.append(digest(f"{self._digests[-1].hex()} {content.role} {content.text}"))
        self._known: dict[Section, Known] = {}

    def digest_at(self, place: int) -> bytes:
        """A digest of the chat up to and including a content."""
        return self._digests[place + 1]

    def request(self, place: int | None = None, result: Section | None = None) -> str:
        """What was being asked at a content, by default the last, with the call that produced a tool `result`."""
        place = len(self.contents) - 1 if place is None else place
        turns = [section.turn for section in self._asking if section.place <= place]
        calls: list[str] = []
        for section in reversed(self.sections):
            if section.place > (result.place if result else place) or not section.body:
                continue
            if section.role == "call":
                calls.insert(0, CALL_TAG.sub("", section.body).strip()[:_LONGEST_CALL_IN_REQUEST])
            elif calls or section in self._asking:
                break
        return latest_request(turns, "\n".join(calls))

    def document(self, section: Section, pin_code: bool, is_strict: bool = True) -> Document:
        """A section for the shortener. Unless `is_strict`, it keeps neither its identifiers nor its edges."""
        turn, body = section.turn, section.body
        keeps_edges = is_strict or (section.content.message == self.last_user_message and not turn.is_request)
        ranges = (*turn.pins, *section.content.pins, *(turn.edges if keeps_edges else ()))
        clipped = [(max(turn.start, start) - turn.start, min(turn.end, end) - turn.start) for start, end in ranges]
        pins = [(start, end) for start, end in clipped if start < end]
        pins += code_ranges(body) if pin_code and section.role == "user" else []
        known = self._known_before(section) if is_strict and section.role in ("tool", "assistant") else None
        return Document(body, pins, True, not pins, section.role == "tool", known)

    def _known_before(self, section: Section) -> Known:
        """What earlier text is sure to show. For a tool result only earlier results count, since they give values."""
        if not self._known:
            by_results = by_all = Known()
            for other in self.sections:
                self._known[other] = by_results if other.role == "tool" else by_all
                shown = _shown_by(other)
                by_all |= shown
                by_results |= shown if other.role == "tool" else Known(used=shown.used)
        return self._known[section]

    def _horizon(self, section: Section) -> int | None:
        """The content that makes a section old.

        For a tool result that is the result of a later call. For a reply it is the second user turn after it, since
        the first one answers it. Reasoning is old at the first, and so is a document that came without a request.
        """
        if section.role == "user" and section.turn.is_request:
            return section.place
        marks = self._first_results if section.role == "tool" else self._user_turns
        following = bisect_right(marks, section.place) + (section.role == "assistant")
        if following < len(marks):
            return marks[following]
        return section.place if section.role in ("user", "document") else None


def digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


def _sections(place: int, content: Content, question: str | None) -> list[Section]:
    text = content.text
    if content.role == "user":
        return [Section(place, content, "user", user_turn(text, question))]
    parts = parts_of_reply(text) if content.role == "assistant" else [(content.role, 0, len(text))]
    pins = [] if content.role in ("call", "kept", "reasoning") else instruction_blocks(text)
    return [Section(place, content, role, Turn(*strip(text, start, end), pins)) for role, start, end in parts]


def _shown_by(section: Section) -> Known:
    if section.role in ("tool", "assistant") and section.is_long:
        return shown_by(section.body)
    if section.role in ("reasoning", "document", "kept"):
        return Known()
    names = frozenset(identifiers(section.turn.request if section.role == "user" else section.body))
    return Known(names, used=names if section.role == "call" else frozenset())


def _first_results(sections: Sequence[Section]) -> list[int]:
    """The places of the tool results that follow something else. Results in a row answer calls made together."""
    places, follows_result = [], False
    for section in sections:
        if section.role == "tool":
            places += [] if follows_result else [section.place]
            follows_result = True
        elif section.role == "call" or section.body or section.turn.request:
            follows_result = False
    return places
