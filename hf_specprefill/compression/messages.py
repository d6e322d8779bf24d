"""Compressing a chat so that each message shrinks once and then stays as it is, which keeps prefix caches valid.

A message is scored against what had been asked when it became old, never against anything later. The same history
therefore gives the same text on every call, and in every process.
"""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from jinja2 import TemplateError

from .assembly import Piece, text_of
from .lru import BoundedCache
from .options import SHORT_CONTEXT_TOKENS, Ceiling, Options, check_text
from .question import SHORT_TURN, Turn, latest_request, tagged, user_turn, whole_turn
from .shortening import Shortener
from .tokens import Vocabulary

Message = dict[str, Any]
_TOOL_ROLES = ("tool", "function", "ipython")
_ENTRY_CHARACTERS = 200
# A newest tool result that cannot fit gets at least this share of the prompt, at the cost of older messages.
_SHARE_OF_NEWEST_RESULT = 0.25


@dataclass(eq=False)
class _Text:
    """One string of message number `index`: `holder[key]`. It became old at message `horizon`, if it has."""

    index: int
    role: str
    holder: dict[str, Any]
    key: str
    turn: Turn
    horizon: int | None = None

    @property
    def current(self) -> str:
        return self.holder[self.key]

    @property
    def is_long(self) -> bool:
        return self.turn.end - self.turn.start > (0 if self.role == "user" else SHORT_TURN)


class Chat:
    """A private copy of some messages, shortened in place.

    `memory` maps what was shortened before to its result, and holds digests of results so that they are not cut again.
    """

    def __init__(
        self, messages: Any, tools: Any, shortener: Shortener, options: Options, memory: BoundedCache[tuple[Any, str]]
    ) -> None:
        self.messages = _checked_copy(messages)
        self._tools, self._shortener, self._options, self._memory = tools, shortener, options, memory
        self._counter = shortener.counter
        self._is_stated = options.keep is not None or options.budget is not None
        places = list(_text_places(self.messages))
        check_text("the chat", *(holder[key] for _, _, holder, key in places))
        self._texts = [
            _Text(index, role, holder, key, user_turn(holder[key]) if role == "user" else whole_turn(holder[key]))
            for index, role, holder, key in places
            if role in ("user", "assistant", *_TOOL_ROLES)
        ]
        self._roles = [message["role"] for message in self.messages]
        for text in self._texts:
            self._roles[text.index] = text.role
        self._histories = _running_digests(self.messages)
        for text in self._texts:
            text.horizon = self._horizon(text) if text.is_long else None

    def compress(self, question: str | None, ceiling: Ceiling) -> list[Message]:
        options = self._options
        old = [text for text in self._texts if text.horizon is not None]
        is_long = options.max_prompt_tokens is None and self._body_tokens(old) >= SHORT_CONTEXT_TOKENS
        if self._is_stated or is_long or (ceiling.name and self._prompt_tokens() > ceiling.tokens):
            for text in old:
                self._shrink_once(text, question)
        request = self._request(len(self.messages) - 1) if question is None else question
        if options.budget is not None and self._kept_tokens(old, options.pin_code) > options.budget:
            self._shrink(old, request, options.budget, options.pin_code)
        if ceiling.name:
            self._fit(old, request, ceiling)
        return self.messages

    def _horizon(self, text: _Text) -> int | None:
        """The message that makes a text old: the next tool result of another call, or else the next user turn."""
        roles = self._roles[text.index :]
        if text.role in _TOOL_ROLES:
            pairs = enumerate(pairwise(roles), 1)
            later = (step for step, (before, role) in pairs if role in _TOOL_ROLES and before not in _TOOL_ROLES)
        elif text.turn.is_request:
            return text.index
        else:
            later = (step for step, role in enumerate(roles) if step and role == "user")
        step = next(later, 0 if text.role == "user" else None)
        return None if step is None else text.index + step

    def _request(self, horizon: int, result: int | None = None) -> str:
        """What was being asked at message `horizon`, with the call that produced the tool result at `result`."""
        turns = [text.turn for text in self._texts if text.role == "user" and text.index <= horizon]
        for index in range(horizon if result is None else result, -1, -1):
            if self._roles[index] not in _TOOL_ROLES:
                return latest_request(turns, _calls_of(self.messages[index]))
        return latest_request(turns)

    def _shrink_once(self, text: _Text, question: str | None) -> None:
        assert text.horizon is not None
        if self._memory.get((self._options, _digest(text.current))):
            return
        key = (self._options, self._histories[text.horizon], text.index, _digest(text.current))
        known = self._memory.get(key)
        if known and (text.horizon < len(self.messages) - 1 or known[0] == question):
            self._replace(text, known[1])
            return
        request = self._request(text.horizon, text.index if text.role in _TOOL_ROLES else None)
        self._shrink([text], request if question is None else question, None, self._options.pin_code)
        self._memory.put(key, (question, text.current), len(text.current) + _ENTRY_CHARACTERS)

    def _fit(self, old: list[_Text], request: str, ceiling: Ceiling) -> None:
        """Cut ever more of the chat until it fits, starting with what leaves its prefix alone."""
        newest = [text for text in self._texts if text.role in _TOOL_ROLES and text.horizon is None and text.is_long]
        others = [text for text in self._texts if text not in newest]
        last_user = max((text.index for text in others if text.role == "user"), default=None)
        excess = self._prompt_tokens() - ceiling.tokens
        share = int(_SHARE_OF_NEWEST_RESULT * ceiling.tokens)
        stages = [(newest, share, False), (old, 0, self._options.pin_code), (old, 0, False), (others, 0, False)]
        for texts, least, pin_code in [*stages, (newest, 0, False)]:
            if excess <= 0:
                return
            if texts is others:
                for text in texts:
                    text.turn = text.turn.loosened(text.index == last_user)
            room = self._kept_tokens(texts, pin_code)
            most = (
                self._options.allowance(self._body_tokens(texts)) if self._is_stated and texts is not newest else room
            )
            while excess > 0 and room > least:
                room = max(least, min(most, int(room - excess)))
                self._shrink(texts, request, room, pin_code)
                excess = self._prompt_tokens() - ceiling.tokens
        ceiling.check(int(ceiling.tokens + excess))

    def _shrink(self, texts: list[_Text], question: str, allowance: int | None, pin_code: bool) -> None:
        """Shorten texts together from their originals, to `allowance` tokens beyond their pins or by the options."""
        documents = [text.turn.document(pin_code and text.role == "user") for text in texts]
        tokens = self._body_tokens(texts)
        pinned = sum(document.pinned_tokens(self._counter) for document in documents)
        if allowance is None:
            allowance = self._options.share_of(tokens - pinned)
        if pinned + allowance >= tokens:
            return

        def bodies(pieces: list[list[Piece]]) -> list[str]:
            return [text_of(kept, document.text) for kept, document in zip(pieces, documents, strict=True)]

        def measure(pieces: list[list[Piece]]) -> int:
            return sum(map(self._counter.count, bodies(pieces)))

        result = self._shortener.shorten(documents, question, tokens, pinned, allowance, measure)
        for text, body in zip(texts, bodies(result.pieces), strict=True):
            self._replace(text, text.turn.text[: text.turn.start] + body + text.turn.text[text.turn.end :])

    def _replace(self, text: _Text, shorter: str) -> None:
        if shorter != text.turn.text:
            self._memory.put((self._options, _digest(shorter)), (None, ""), _ENTRY_CHARACTERS)
        text.holder[text.key] = shorter

    def _body_tokens(self, texts: list[_Text]) -> int:
        return sum(self._counter.count(text.turn.text[text.turn.start : text.turn.end]) for text in texts)

    def _kept_tokens(self, texts: list[_Text], pin_code: bool) -> int:
        """The tokens that the texts now hold beyond their requests and pins."""
        total = 0
        for text in texts:
            body = text.current[text.turn.start : len(text.current) - (len(text.turn.text) - text.turn.end)]
            document = text.turn.document(pin_code and text.role == "user")
            total += self._counter.count(body) - document.pinned_tokens(self._counter)
        return total

    def _prompt_tokens(self) -> int:
        """The rendered prompt's length; without a template that takes these messages, that of their text and JSON."""
        if isinstance(self._counter, Vocabulary) and self._counter.tokenizer.chat_template:
            try:
                return self._counter.count(
                    self._counter.tokenizer.apply_chat_template(
                        self.messages, tools=self._tools, tokenize=False, add_generation_prompt=True
                    )
                )
            except (TemplateError, TypeError):
                pass
        parts = [holder[key] for _, _, holder, key in _text_places(self.messages)]
        parts += [_as_json(found) for found in (self._tools, *(m.get("tool_calls") for m in self.messages)) if found]
        return sum(map(self._counter.count, parts))


def _checked_copy(messages: Any) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise ValueError(f"messages must be a list of dicts, not {type(messages).__name__}")
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(f"message {number} must be a dict with a role")
        if not isinstance(message.get("content"), str | list | None):
            raise ValueError(f"the content of message {number} must be text, a list of parts or None")
    return [copy.deepcopy(dict(message)) for message in messages]


def _text_places(messages: list[Message]) -> Iterator[tuple[int, str, dict[str, Any], str]]:
    """Each string of content, as its message's index and role, and the dict and key that hold it."""
    for index, message in enumerate(messages):
        for role, holder, key in _strings(message["role"], message):
            yield index, role, holder, key


def _strings(role: str, holder: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    content = holder.get("content")
    if isinstance(content, str):
        yield role, holder, "content"
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and part.get("type") == "tool_result":
            yield from _strings("tool", part)
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            yield role, part, "text"


def _calls_of(message: Message) -> str:
    if calls := message.get("tool_calls"):
        return _as_json([call.get("function", call) if isinstance(call, Mapping) else call for call in calls])
    content = message.get("content")
    if message["role"] != "assistant" or not content:
        return ""
    if isinstance(content, list):
        return " ".join(_as_json(part["input"]) for part in content if isinstance(part, dict) and "input" in part)
    return "\n".join(content[start:end] for start, end in tagged(content, "<tool_call>", "</tool_call>"))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


def _running_digests(messages: list[Message]) -> list[bytes]:
    digests = [b""]
    for message in messages:
        digests.append(_digest(digests[-1].hex() + _as_json(message)))
    return digests[1:]
