"""How a model writes its calls of tools: learning that from its chat template, and reading it in an answer."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from ..drafters.suffix import common_prefix
from .request import Call

# What the probes of a template hold.
PROBE_CALLS = [Call(f"probe_tool_{n}", {"probe_key": "probe_value"}, f"probeid0{n}") for n in (1, 2)]
PROBE_TEXT = "Probe answer."

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_PROBE_ARGUMENTS = re.compile(r'\{\s*"probe_key":\s*"probe_value"\s*\}')
_PROBE_ID = re.compile(r"probeid0\d")
_NAME = r"(?P<name>[\w.:-]+)"
_JSON = json.JSONDecoder(strict=False, parse_constant=int)  # it takes a raw line break in a string, and refuses NaN


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening` NAME `infix` JSON, then `separator` NAME `infix` JSON for each further one, and `closing`."""

    opening: str = '<tool_call>\n{"name": "'
    infix: str = '", "arguments": '
    separator: str | None = '}\n</tool_call>\n<tool_call>\n{"name": "'
    closing: str = "}\n</tool_call>"
    marker: str = "<tool_call>"
    """The start of `opening` that shows that a call begins."""
    is_native: bool = True
    """If not, the model has only the marker in common with this format, and writes the rest under a grammar alone."""
    response_template: Any = None
    """With this, transformers can read the model's own format."""
    example: str = ""
    """A call in that format."""

    def write(self, calls: Sequence[Call]) -> str:
        written = (call.name + self.infix + json.dumps(call.arguments, ensure_ascii=False) for call in calls)
        return self.opening + (self.separator or f"{self.closing}\n{self.opening}").join(written) + self.closing

    def read(self, text: str, tools: list[dict[str, Any]]) -> Iterator[str | Call]:
        """The calls in an answer, and all text that is not a whole call, without the white space beside calls."""
        position, is_after_call, names = 0, False, {tool["function"]["name"] for tool in tools}
        for start in (match.start() for match in re.finditer(re.escape(self.marker), text)):
            calls, end = self._calls_at(text, start, tools) if start >= position else ([], 0)
            # Without a tag, only the name tells a call from other JSON.
            if calls and (_TAG.match(self.marker) or all(call.name in names for call in calls)):
                yield from filter(None, [text[position:start].rstrip()])
                yield from calls
                position, is_after_call = end, True
        if (rest := text[position:]).strip() or (rest and not is_after_call):
            yield rest

    def _calls_at(self, text: str, start: int, tools: list[dict[str, Any]]) -> tuple[list[Call], int]:
        for reader in (self._read_objects, self._read_frames, self._read_by_template):
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                calls, end = reader(text, start, tools)
                json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()  # an escape may be half a character
                if calls and all(isinstance(call.name, str) and isinstance(call.arguments, dict) for call in calls):
                    return calls, end
        return [], start

    def _read_objects(self, text: str, start: int, tools: Any) -> tuple[list[Call], int]:
        """One JSON object with a name and arguments, in any order, or a list of them."""
        after_tag = start + len(self.marker) if _TAG.match(self.marker) else start
        found, end = _JSON.raw_decode(text, _past("", text, after_tag))
        calls = []
        for one in found if isinstance(found, list) else [found]:
            name, arguments = one["name"], one.get("arguments", one.get("parameters", {}))
            if one.keys() - {"name", "arguments", "parameters", "id", "type"}:
                raise ValueError("its arguments lie beside its name")
            calls.append(Call(name, _JSON.decode(arguments) if isinstance(arguments, str) else arguments))
        return calls, _past("".join(_TAG.findall(self.closing)), text, end, or_end=True)

    def _read_frames(self, text: str, start: int, tools: Any) -> tuple[list[Call], int]:
        calls, end, lead = [], start, self.opening
        while lead and (head := re.compile(_loosely(lead) + _NAME + _loosely(self.infix)).match(text, end)):
            arguments, end = _JSON.raw_decode(text, head.end())
            calls.append(Call(head["name"], arguments))
            lead = self.separator or ""
        return calls, _past(self.closing, text, end, or_end=True)

    def _read_by_template(self, text: str, start: int, tools: Any) -> tuple[list[Call], int]:
        if self.response_template is None:
            return [], start
        from transformers.utils.chat_parsing import ResponseParser

        parser, end = ResponseParser(self.response_template, prefix="", tools=tools), start
        for closing in re.compile(re.escape(_TAG.findall(self.closing)[-1])).finditer(text, start):
            events, end = parser.feed(text[end : closing.end()]), closing.end()
            # The parser decides on a closing tag only when it has seen what follows.
            for event in events + (parser.feed(" ") if text[start:end].count(closing[0]) == 1 else []):
                if (event["type"], event["field"]) == ("region_close", "tool_calls"):
                    values = event["value"] if isinstance(event["value"], list) else [event["value"]]
                    return [Call(one["function"]["name"], one["function"]["arguments"]) for one in values], end
        return [], start


def _loosely(frame: str) -> str:
    """A pattern for a piece of a format, with any white space between its words, and any id."""
    words = re.findall(r"\w+|\S", frame)
    return "".join(r"\s*" + (r"\w+" if _PROBE_ID.match(word) else re.escape(word)) for word in words) + r"\s*"


def _past(frame: str, text: str, start: int, *, or_end: bool = False) -> int:
    """Where a piece of a format ends. The one that closes a call may be missing at the end of an answer."""
    if match := re.compile(_loosely(frame) + (r"|\s*\Z" if or_end else "")).match(text, start):
        return start + len(match[0].rstrip()) if or_end else match.end()
    raise ValueError("the call does not end")


def learn_call_format(answer_with: Callable[[str, list[Call]], str], tokenizer: Any) -> CallFormat | None:
    """The format in which a template writes calls, if it does. `answer_with` renders a chat that ends with a reply."""
    before, _, after = answer_with(PROBE_TEXT, []).partition(PROBE_TEXT)
    ender = _TAG.search(after)

    def turn(calls: list[Call]) -> str:
        text = answer_with("", calls)
        shared = re.sub(r"[<\[][^<>\[\]\s]*$", "", text[: common_prefix(before, text)])
        text = re.sub(r"^.*</think>", "", text[len(shared) :], flags=re.DOTALL)
        return (text.partition(ender[0])[0] if ender else text).strip()

    opening, found, rest = (one := turn(PROBE_CALLS[:1])).partition(PROBE_CALLS[0].name)
    if not found:
        return None
    tag = _TAG.match(opening)
    if opening and (arguments := _PROBE_ARGUMENTS.search(rest)):
        separator = re.search(rf"{_PROBE_ARGUMENTS.pattern}(.*?){PROBE_CALLS[1].name}", turn(PROBE_CALLS), re.DOTALL)
        infix, closing = rest[: arguments.start()], rest[arguments.end() :]
        return CallFormat(opening, infix, separator and separator[1], closing, tag[0] if tag else opening)
    if tag is None or not (closers := _TAG.findall(rest)):
        return None
    closers = [closer for closer in closers if "call" in closer] or closers  # Gemma's template goes on to the result
    opening, closing = f'{tag[0]}\n{{"name": "', f"}}\n{closers[-1]}"
    forced = CallFormat(
        opening, CallFormat.infix, f"{closing}\n{opening}", closing, tag[0], is_native=False, example=one
    )
    readers = (replace(forced, response_template=template) for template in _response_templates(tokenizer))
    return next((reader for reader in readers if next(reader.read(one, [])) == Call(*PROBE_CALLS[0][:2])), forced)


def _response_templates(tokenizer: Any) -> Iterator[Any]:
    """The tokenizer's own, or else those that transformers has for Qwen's tags and for Gemma's."""
    with suppress(ImportError):
        from transformers.cli.serving.utils import get_response_template

        for model_type in ("qwen3_5", "gemma4"):
            yield get_response_template(tokenizer, SimpleNamespace(model_type=model_type))
