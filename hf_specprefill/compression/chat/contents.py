"""The texts of a chat as the policy sees them, and the blocks inside a text that have a meaning of their own."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ..structure import Range

# Text of the roles "call" and "kept" is never cut. "kept" is system text, and whatever could not be parsed.
Role = Literal["user", "assistant", "reasoning", "tool", "document", "call", "kept"]

SHORT_TURN = 600
TOOL_ROLES = ("tool", "function", "ipython", "observation")

_THOUGHT = r"(?:\w+:)?(?:think|thinking|thought|reasoning|scratchpad)"
REASONING_TAG = re.compile(rf"[<\[]/?{_THOUGHT}[>\]]", re.IGNORECASE)
_REASONING = re.compile(
    rf"\s*(?:[<\[]{_THOUGHT}[>\]])?(?P<body>.*?)[<\[]/{_THOUGHT}[>\]]", re.IGNORECASE | re.DOTALL
)  # some templates write the opening tag themselves
CALL_TAG = re.compile(
    r"[<\[][^<>\[\]\s]{0,12}?(?:(?:tool|function).?(?:call|use)|python_tag|function=|invoke )[^<>\[\]\n]{0,80}[>\]]",
    re.IGNORECASE,
)
_BARE_CALL = re.compile(
    r"""^(?:```\w*\s*)?(?:\[?\s*\{\s*"(?:name|tool|function|action)":\s*"[^"]*",\s*"(?:\w+_)?(?:arg|param|input)"""
    r"|\[[\w.]+\(\w+=.*\)\]\s*\Z|Action(?: Input)?: )",
    re.MULTILINE,
)
_TAG = re.compile(r"(?:<<?|\[)(?P<slash>/?)(?P<name>[A-Za-z][\w:-]{0,60})(?: [^<>\n]{0,200})?(?:>>?|\])")
_ALWAYS_INSTRUCTS = re.compile(r"^(?:sys|tools|available_tools|tool_call)$|system|instruction|reminder", re.IGNORECASE)
_MAY_INSTRUCT = re.compile(
    r"rule|polic|guid|constraint|requirement|directive|important|warning|task|format|environment", re.IGNORECASE
)
_ORDER = re.compile(r"\b(?:never|always|must|do not|don't|you should|you are)\b", re.IGNORECASE)
_ORDER_SPACING = 200  # a text that gives orders has such a word in this many characters
_LONGEST_ORDERS = 8000


@dataclass(frozen=True)
class Content:
    """One text of message number `message`. `pins` are ranges of it that must stay, such as control tokens."""

    message: int
    role: Role
    text: str
    pins: list[Range] = field(default_factory=list)


def parts_of_reply(text: str) -> Iterator[tuple[Role, int, int]]:
    """The reasoning, the answer and the tool calls in an assistant's text, without the tags around the reasoning."""
    start, end = 0, len(text)
    tags = list(CALL_TAG.finditer(text))
    if (
        (first_tag := REASONING_TAG.search(text))
        and not _is_mentioned(first_tag)
        and (reasoning := _REASONING.match(text))
    ):
        opening = REASONING_TAG.search(text, *reasoning.span("body"))
        if opening:
            yield "assistant", 0, opening.start()
        yield "reasoning", opening.end() if opening else reasoning.start("body"), reasoning.end("body")
        start = reasoning.end()
        tags = [tag for tag in tags if tag.start() >= start]
    calls = [match.start() for match in (*tags[:1], _BARE_CALL.search(text, start)) if match]
    first = min(calls, default=end)
    last = tags[-1].end() if len(tags) > 1 and re.search("/|end", tags[-1].group()) else end
    yield "assistant", start, first
    if first < end:
        yield "call", first, last
        yield "assistant", last, end


def _is_mentioned(tag: re.Match[str]) -> bool:
    """Whether a reply talks about this tag: it is quoted, inside code, or a word of a sentence."""
    before = tag.string[: tag.start()]
    line = before.rpartition("\n")[2]
    is_in_code = before.count("```") % 2 == 1 or line.count("`") % 2 == 1
    is_quoted = line.endswith(("'", '"')) and tag.string.startswith(line[-1], tag.end())
    return is_in_code or is_quoted or (bool(line.strip()) and line[-1].isspace())


def instruction_blocks(text: str) -> list[Range]:
    """Tagged blocks that speak to the model, such as `<system-reminder>`, with their tags.

    A block counts by its name. One that is alone of its name, unlike the records of data, also counts if it gives
    orders, or if it is short and starts a line.
    """
    opened: dict[str, re.Match[str]] = {}
    blocks: list[tuple[str, Range]] = []
    for tag in _TAG.finditer(text):
        if not tag["slash"]:
            opened.setdefault(tag["name"], tag)
        elif opening := opened.pop(tag["name"], None):
            blocks.append((tag["name"], (opening.start(), tag.end())))
    counts = Counter(name for name, _ in blocks)
    ranges = []
    for name, (start, end) in blocks:
        is_aside = end - start <= SHORT_TURN and text[start - 1 : start] in ("", "\n")
        if _ALWAYS_INSTRUCTS.search(name) or (counts[name] <= 2 and (is_aside or _instructs(name, text, start, end))):
            ranges.append((start, end))
    return ranges


def _instructs(name: str, text: str, start: int, end: int) -> bool:
    """By its name or its words. A block that is most of the turn is rather the document that the turn is about."""
    if 2 * (end - start) >= len(text):
        return False
    if _MAY_INSTRUCT.search(name):
        return True
    return end - start <= _LONGEST_ORDERS and end - start <= _ORDER_SPACING * len(_ORDER.findall(text, start, end))
