"""Finding the turns in a rendered chat prompt, by the markers that the tokenizer's own template writes."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass

from .question import tagged
from .tokens import Vocabulary, any_of

_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_PROBES = ("FIRSTPROBE", "SECONDPROBE", "THIRDPROBE")
_TOOL_ROLES = ("tool", "ipython", "function", "observation")
_OTHER_ROLES = ("system", "developer", *_TOOL_ROLES)
# Tags that wrap material inside another role's turn.
_WRAPPERS = {"user": ("<tool_response>", "</tool_response>"), "system": ("<documents>", "</documents>")}


@dataclass(frozen=True)
class Content:
    """Characters of a prompt that belong to one message. `role` is user, assistant, tool or system."""

    role: str
    start: int
    end: int


class ChatFormat:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._markers = vocabulary.markers
        self._opener: re.Pattern[str] | None = None
        if not vocabulary.tokenizer.chat_template:
            return
        roles = ("user", "assistant", "user")
        chat = [{"role": role, "content": probe} for role, probe in zip(roles, _PROBES, strict=True)]
        rendered = vocabulary.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        between = re.split("|".join(_PROBES), rendered)
        if len(between) != len(_PROBES) + 1:
            raise ValueError("the turns of this chat template cannot be told apart: use compress_messages instead")
        assistant, user, reply = (_without_closer(part, vocabulary.tokenizer.eos_token) for part in between[1:])
        patterns = [f"(?P<user>{re.escape(user)})", f"(?P<assistant>{any_of({assistant, reply or assistant}).pattern})"]
        before, found, after = user.rpartition("user")
        if found:
            # Where markers are ordinary text, only a known name is taken for a role.
            names = r"\w+" if self._markers.match(before) else "|".join(_OTHER_ROLES)
            patterns.append(f"{re.escape(before)}(?P<other>{names}){re.escape(after)}")
        if user and assistant:
            self._opener = re.compile("|".join(patterns))

    def contents(self, prompt: str, controls: Container[int]) -> list[Content] | None:
        """The messages of a prompt, or None if it is not a chat. `controls` has the offsets of its control tokens."""
        openers = [
            match
            for match in (self._opener.finditer(prompt) if self._opener else ())
            if match.start() in controls or not self._markers.match(prompt, match.start())
        ]
        if not any(match.lastgroup == "user" for match in openers):
            return None
        ends = [*(match.start() for match in openers[1:]), len(prompt)]
        return [
            content
            for match, end in zip(openers, ends, strict=True)
            for content in _unwrap(prompt, Content(_role(match), match.end(), end))
        ]


def _without_closer(separator: str, eos: str | None) -> str:
    """What opens a turn, given all that stands between two messages."""
    separator = separator.lstrip()
    first = _MARKER.match(separator)
    rest = separator[first.end() :].lstrip() if first else ""
    if first and rest and (first.group() == eos or _MARKER.match(rest)):
        separator = rest
    # Some templates end an opener with a space or an empty reasoning block only when content follows.
    return separator.partition("<think>")[0].rstrip(" ")


def _role(match: re.Match[str]) -> str:
    if match.lastgroup != "other":
        return str(match.lastgroup)
    return "tool" if match["other"] in _TOOL_ROLES else "system"


def _unwrap(prompt: str, content: Content) -> Iterator[Content]:
    """Tool results that a template renders as a user turn, and documents that it renders in the system turn."""
    opening, closing = _WRAPPERS.get(content.role, ("", ""))
    text = prompt[content.start : content.end]
    wrapped = tagged(text, opening, closing) if opening else []
    if not wrapped or (content.role == "user" and not text.lstrip().startswith(opening)):
        yield content
        return
    for start, end in wrapped:
        yield Content("tool", content.start + start + len(opening), content.start + end - len(closing))
