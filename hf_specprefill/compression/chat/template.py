"""Finding the contents of a rendered chat by the markup that the tokenizer's own template writes around them.

Text is offered for cutting only between an opener and a closer that the template was seen to write for its role.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass

from ...control_tokens import any_of
from ..tokens import Vocabulary
from .contents import CALL_TAG, REASONING_TAG
from .probing import CALL_ID, NAME, Frame, probe

_TAG = re.compile(r"<<?[^<>\s\"]+>>?|\[/?[A-Z_]+\]")
_RESULT_MARKER = re.compile(r"tool.?(?:result|response|output)", re.IGNORECASE)
_CLOSING_MARKER = re.compile(r"/|end|^<\w.*\|>")
_VARIABLE = re.compile(f"{NAME}|{CALL_ID}")
_NEVER = "(?!)"
_SPEAKERS = ("user", "assistant")
# These end only where the template ends them, or at a user or system turn, whatever markup they quote.
_QUOTING = ("system", "schema", "user", "tool")
_SCHEMA_OPENING = 40
_LONGEST_CLOSER = 1000


@dataclass(frozen=True)
class Region:
    """Characters of a prompt. `role` is one that `probing` knows, or "unparsed"."""

    role: str
    start: int
    end: int


class ChatFormat:
    """`merged_system` is set if the template puts system text into the "first" or "last" user turn without a marker.

    `writes_results_as_user` is set if nothing tells a tool's result from a user's turn. `ignores_calls` is set
    if the template accepts a message's `tool_calls` and does not write them.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._controls = vocabulary.markers
        frames = probe(vocabulary.tokenizer)
        tags = {tag for frame in frames for tag in _TAG.findall(frame.text) if not _VARIABLE.search(tag)}
        self._markers = any_of({*tags, *vocabulary.controls.values()})
        openers = self._learn_openers(frames)
        closers: dict[str, set[str]] = defaultdict(set)
        for frame in frames:
            if frame.after != "schema":
                closers[frame.before].update(self._closer(frame))
        closers["schema"] = closers["user"]
        # A model may have tokens for tools that its template never writes. Their names say what they are.
        for token in vocabulary.controls.values():
            if _RESULT_MARKER.search(token):
                if _CLOSING_MARKER.search(token):
                    closers["tool"].add(re.escape(token))
                elif not any(token in frame.text for frame in frames if frame.after == "tool"):
                    openers.setdefault(token, "tool")
            elif CALL_TAG.fullmatch(token) and not _CLOSING_MARKER.search(token):
                openers.setdefault(token, "call")
        self._roles = [openers[text] for text in sorted(openers, key=len, reverse=True)]
        patterns = [f"({_pattern(text)})" for text in sorted(openers, key=len, reverse=True)]
        self._opener = re.compile("|".join(patterns) or _NEVER)
        self._closers = {
            role: re.compile("|".join(sorted(closers[role], key=len, reverse=True)) or _NEVER) for role in self._roles
        }
        # Only where one token ends every turn can another token inside a turn be known not to end it.
        enders = [{self._first_marker(one) for one in frames if one.before == role and one.after} for role in _SPEAKERS]
        self._has_end_of_turn = bool(enders[0] & enders[1] - {""}) and len(enders[0]) == 1
        merged = [one for one in frames if (one.before, one.after) == ("system", "user") and not self._starts(one.text)]
        self.merged_system = ("first" if merged[0].is_first_turn else "last") if merged else None
        after_reply = [one for one in frames if one.before == "assistant"]
        asking, answering = ({one.text for one in after_reply if one.after == role} for role in ("user", "tool"))
        # Only the probe chats with calls have two results in a row.
        accepts_calls = any(one.before == one.after == "tool" for one in frames)
        self.ignores_calls = accepts_calls and not any(one.after == "call" for one in frames)
        self.writes_results_as_user = bool(answering) and answering <= asking

    def regions(self, prompt: str, controls: Container[int]) -> list[Region]:
        """The contents of a prompt, and what could not be parsed after the first. `controls` locates control tokens."""
        regions: list[Region] = []
        position = parsed = 0
        while opener := self._search(self._opener, prompt, position, len(prompt), controls):
            if regions and opener.start() > parsed:
                regions.append(Region("unparsed", parsed, opener.start()))
            role, start = self._role(opener), opener.end()
            position, is_sure = self._end(role, prompt, start, controls)
            regions.append(Region(role if is_sure else "unparsed", start, position))
            parsed = position
        return [*regions, Region("unparsed", parsed, len(prompt))] if regions else []

    def without_markers(self, text: str) -> str:
        return self._markers.sub(" ", text)

    def _end(self, role: str, prompt: str, start: int, controls: Container[int]) -> tuple[int, bool]:
        """Where a content ends, and whether that is certain."""
        end, closer, position = len(prompt), None, start
        while closer is None:
            opener = self._search(self._opener, prompt, position, len(prompt), controls)
            end = opener.start() if opener else len(prompt)
            closer = self._search(self._closers[role], prompt, position, end, controls)
            if opener is None or role not in _QUOTING or self._role(opener) in ("user", "system"):
                break
            if role != "system" and not prompt[start:end].strip():  # a turn that only wraps tool results
                break
            position = opener.end()
        end = closer.start() if closer else end
        strays = (match for match in self._controls.finditer(prompt, start, end) if match.start() in controls)
        stray = next((match for match in strays if role != "assistant" or not REASONING_TAG.match(match.group())), None)
        if stray is None or role in ("system", "call") or (role == "user" and closer and self._has_end_of_turn):
            return end, True
        return (end, False) if role == "tool" else (stray.start(), True)

    def _search(
        self, pattern: re.Pattern[str], prompt: str, first: int, last: int, controls: Container[int]
    ) -> re.Match[str] | None:
        """The first match that starts from `first` to `last`, and whose control tokens are not merely spelled out."""
        while (match := pattern.search(prompt, first, last + _LONGEST_CLOSER)) and match.start() <= last:
            if all(token.start() in controls for token in self._controls.finditer(prompt, *match.span())):
                return match
            first = match.start() + 1
        return None

    def _role(self, opener: re.Match[str]) -> str:
        return self._roles[(opener.lastindex or 1) - 1]

    def _learn_openers(self, frames: list[Frame]) -> dict[str, str]:
        """For each frame, its shortest ending that starts at a marker and that comes before no other role's text."""
        endings = [(_unquoted(frame), frame.after) for frame in frames if frame.after not in ("", "schema")]
        speakers = [text for text, role in endings if role in _SPEAKERS]
        # A template that does not know a role writes it as a user's or an assistant's turn.
        endings = [
            (text, role)
            for text, role in endings
            if role in (*_SPEAKERS, "call") or any(not _ends_any(speakers, ending) for ending in self._endings(text))
        ]
        calls = [_VARIABLE.split(text)[0] for text, role in endings if role == "call"]
        openers: dict[str, str] = {}
        for text, role in [*(one for one in endings if one[1] != "call"), *((text, "call") for text in calls)]:
            others = [other for other, other_role in endings if other_role != role and self._starts(other)]
            if opener := next((ending for ending in self._endings(text) if not _ends_any(others, ending)), None):
                openers.setdefault(opener, role)
        for frame in frames:
            if frame.after == "schema":
                openers = self._schema_opener(_VARIABLE.split(frame.text)[0], openers) | openers
        return openers

    def _schema_opener(self, text: str, openers: dict[str, str]) -> dict[str, str]:
        """What opens the tool schemas, unless they simply lie in the system turn."""
        start, last = max(((text.rfind(opener), opener) for opener in openers), default=(-1, ""))
        markers = [marker.group() for marker in self._controls.finditer(text, start + 1 if start >= 0 else 0)]
        if markers and "tool" in markers[-1].lower():
            return {markers[-1]: "system"}
        # Where schemas open a user turn, nothing marks where the user's own words begin.
        is_in_user_turn = start >= 0 and openers[last] == "user"
        return {text[start : start + len(last) + _SCHEMA_OPENING]: "schema"} if is_in_user_turn else {}

    def _endings(self, text: str) -> Iterator[str]:
        return (text[start:] for start in reversed(self._starts(text)))

    def _starts(self, text: str) -> list[int]:
        """Where an opener may start: at a marker, or in a frame without any at its last line, if that is a label."""
        if starts := [match.start() for match in self._markers.finditer(text)]:
            return starts
        label = re.search(r"(?:\n|\A)[^\n\"]*[^\W\d][^\n\"]*\s*\Z", text)
        return [label.start()] if label else []

    def _first_marker(self, frame: Frame) -> str:
        marker = self._markers.search(frame.text)
        return marker.group() if marker else ""

    def _closer(self, frame: Frame) -> Iterator[str]:
        """A frame up to its first marker. If a second one follows in the frame, a marker must follow in the prompt."""
        text = frame.text.removeprefix('"') if frame.before == "tool" else frame.text
        markers = list(self._markers.finditer(text))
        if len(markers) > 1:
            following = rf"(?=\s*(?:{self._markers.pattern}|\Z))"
            between = text[markers[0].end() : markers[1].start()].strip()
            yield (
                _pattern(text[: markers[0].end()].lstrip())
                + (rf"\s*{_pattern(between)}" if between else "")
                + following
            )
        elif self._starts(text):
            yield _pattern(text.strip(" ") if markers else text.rstrip())


def _ends_any(texts: list[str], ending: str) -> bool:
    return any(text.endswith(ending) for text in texts)


def _unquoted(frame: Frame) -> str:
    """A frame without what depends on the text after it: a space, or the quote that opens a result given as JSON."""
    return (frame.text.removesuffix('"') if frame.after == "tool" else frame.text).rstrip(" ")


def _pattern(text: str) -> str:
    """A pattern for a piece of a frame, with any name or id in place of the probe's."""
    pattern = r"[\w.:-]+".join(map(re.escape, _VARIABLE.split(text.removeprefix("\n"))))
    return r"(?:\n|\A)" + pattern if text.startswith("\n") else pattern
