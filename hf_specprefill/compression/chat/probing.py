"""Learning a chat template by rendering probe chats, whose texts are words that no template writes by itself."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from .contents import TOOL_ROLES

# Templates write these into their markup. Mistral's refuse a call id that is not nine letters and digits.
NAME, CALL_ID = "probename", "probe1234"
_TEXT = re.compile(r"PROBE(system|schema|user|assistant|reasoning|call|tool)PROBE")


@dataclass(frozen=True)
class Frame:
    """What a template writes between two texts of these roles. An empty role is an end of the prompt."""

    before: str
    text: str
    after: str
    is_first_turn: bool  # whether no user text has come before


def probe(tokenizer: Any) -> list[Frame]:
    """The frames of every probe chat that the template accepts."""
    frames: list[Frame] = []
    for messages, tools in _chats() if tokenizer.chat_template else ():
        try:
            prompt = _render(tokenizer, messages, tools)
        except (TemplateError, TypeError, ValueError, LookupError):
            continue
        parts = ["", *_TEXT.split(prompt), ""]
        roles, texts = parts[::2], parts[1::2]
        for place, text in enumerate(texts):
            frames.append(Frame(roles[place], text, roles[place + 1], "user" not in roles[: place + 1]))
    return list(dict.fromkeys(frames))


def _render(tokenizer: Any, messages: list[dict[str, Any]], tools: Any) -> str:
    prompt: str = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=True)
    if _text("call") in prompt or not any("tool_calls" in message for message in messages):
        return prompt
    # A template that ignores calls leaves an empty turn, whose markup would be taken for part of the next opener.
    reply = {"role": "assistant", "content": _text("assistant")}
    return _render(tokenizer, [reply if "tool_calls" in message else message for message in messages], tools)


def _text(role: str) -> str:
    return f"PROBE{role}PROBE"


def _chats() -> Iterator[tuple[list[dict[str, Any]], Any]]:
    user, assistant = ({"role": role, "content": _text(role)} for role in ("user", "assistant"))
    yield [user, assistant, user], None
    for role in ("system", "developer"):
        yield [{"role": role, "content": _text("system")}, user, assistant, user], None
    yield [user, assistant, {"role": "system", "content": _text("system")}, user], None
    reasoning = dict.fromkeys(("reasoning_content", "thinking"), _text("reasoning"))
    yield [user, assistant | reasoning], None
    properties = {"key": {"type": "string", "description": "A key."}}
    schema = {"name": NAME, "description": _text("schema"), "parameters": {"type": "object", "properties": properties}}
    tools = [{"type": "function", "function": schema}]
    yield [user, assistant, user], tools
    yield [{"role": "system", "content": _text("system")}, user], tools
    arguments = {"key": _text("call")}
    # Templates differ in whether arguments are a dict or JSON text, and in what a call's empty content is.
    for value, content in ((arguments, ""), (json.dumps(arguments), None), (json.dumps(arguments), "")):
        calls = [{"id": CALL_ID, "type": "function", "function": {"name": NAME, "arguments": value}}]
        call = {"role": "assistant", "content": content, "tool_calls": calls}
        result = {"role": "tool", "tool_call_id": CALL_ID, "name": NAME, "content": _text("tool")}
        yield [user, call, result, result, call, result, assistant, user], None
        yield [user, call, result, user], None
        yield [user, call | reasoning, result, call, result], tools
    for role in TOOL_ROLES:
        yield [user, assistant, {"role": role, "content": _text("tool")}, assistant, user], None
