"""Chats that arrive as a list: the messages of transformers, OpenAI and Anthropic, and OpenAI's Responses items."""

from __future__ import annotations

import copy
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from ..assembly import text_of
from ..options import check_text
from ..tokens import Counter, Vocabulary
from .contents import SHORT_TURN, TOOL_ROLES, Content, Role
from .policy import Edits

Message = dict[str, Any]
# A text's role, and the dict and key that hold it. A tool call is not edited, and has its text in a dict of its own.
_Place = tuple[Role, dict[str, Any], str]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(TOOL_ROLES, "tool"),
    **{"user": "user", "assistant": "assistant", "system": "kept", "developer": "kept"},
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class MessageList:
    """A private copy of some messages, and their texts as contents."""

    def __init__(self, messages: Any, tools: Any, counter: Counter) -> None:
        self._messages, self._tools, self._counter = _checked_copy(messages), tools, counter
        places = [(number, *place) for number, message in enumerate(self._messages) for place in _places(message)]
        self._holders = [(holder, key) for _, _, holder, key in places]
        self.contents = [Content(number, role, holder[key]) for number, role, holder, key in places]
        check_text("the chat", *(content.text for content in self.contents))
        for content in self.contents:
            role = self._messages[content.message].get("role")
            if role is not None and role not in _ROLES and len(content.text) > SHORT_TURN:
                warnings.warn(f"hf_specprefill does not know the role {role!r}, and keeps its text whole", stacklevel=3)

    def edited(self, edits: Edits) -> list[Message]:
        for content, (holder, key), pieces in zip(self.contents, self._holders, edits, strict=True):
            holder[key] = content.text if pieces is None else text_of(pieces, content.text)
        return self._messages

    def prompt_tokens(self, edits: Edits) -> int:
        """The rendered prompt's length; without a template that takes these messages, that of their text and JSON."""
        messages, counter = self.edited(edits), self._counter
        is_chat = all("role" in message for message in messages)
        if isinstance(counter, Vocabulary) and counter.tokenizer.chat_template and messages and is_chat:
            try:
                return counter.count(
                    counter.tokenizer.apply_chat_template(
                        messages, tools=self._tools, tokenize=False, add_generation_prompt=True
                    )
                )
            except (TemplateError, TypeError):
                pass
        texts = [holder[key] for holder, key in self._holders]
        return sum(map(counter.count, [*texts, _as_json(self._tools) if self._tools else ""]))


def _checked_copy(messages: Any) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise ValueError(f"messages must be a list of dicts, not {type(messages).__name__}")
    # The OpenAI client returns items as objects, which programs append to their input as they are.
    messages = [one.model_dump(exclude_none=True) if hasattr(one, "model_dump") else one for one in messages]
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role", message.get("type")), str):
            raise ValueError(f"message {number} must be a dict with a role, or an item with a type")
        if "role" in message and not isinstance(message.get("content"), str | list | None):
            raise ValueError(f"the content of message {number} must be text, a list of parts or None")
    return [copy.deepcopy(dict(message)) for message in messages]


def _places(message: Message) -> Iterator[_Place]:
    if "role" not in message:
        yield from _places_of_item(message)
        return
    role = _ROLES.get(message["role"], "kept")
    if role == "assistant":
        yield from (("reasoning", message, key) for key in _REASONING_KEYS if isinstance(message.get(key), str))
    yield from _texts(role, message, "content")
    calls = message.get("tool_calls") or message.get("function_call") or []
    for call in calls if isinstance(calls, list) else [calls]:
        yield _call(call.get("function", call) if isinstance(call, Mapping) else call)


def _places_of_item(item: Message) -> Iterator[_Place]:
    """An item of the Responses API. Reasoning items are signed or encrypted, and pass through like unknown ones."""
    if item["type"].endswith("_call_output"):
        yield from _texts("tool", item, "output")
    elif item["type"].endswith("_call"):
        yield _call({key: item[key] for key in ("name", "arguments", "input", "action") if key in item})


def _texts(role: Role, holder: dict[str, Any], key: str) -> Iterator[_Place]:
    value = holder.get(key)
    if isinstance(value, str):
        yield role, holder, key
    for part in value if isinstance(value, list) else ():
        if not isinstance(part, dict):
            continue
        if part.get("type") == "tool_result":
            yield from _texts("tool", part, "content")
        elif "input" in part:
            yield _call({key: part[key] for key in ("name", "input") if key in part})
        elif isinstance(part.get("text"), str):
            yield role, part, "text"


def _call(call: Any) -> _Place:
    return "call", {"text": _as_json(call)}, "text"


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
