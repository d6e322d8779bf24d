"""Keeping a user's text from becoming a control token, such as the one that opens a system turn."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

BREAK = "\ud800"
"""It is put inside a spelled-out control token, whose two parts are then encoded apart. No valid text holds it."""

_REASONING = re.compile(r"(\s*[<\[](?:\w+:)?think[>\]])(.*?)([<\[]/(?:\w+:)?think[>\]]|\Z)", re.IGNORECASE | re.DOTALL)
# Some templates drop what stands before `</think>`. Others delete `/no_think`, which would join the text around it.
_SWITCH = re.compile(r"(?<=\S)(?=/(?:no_)?think)")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of `texts` at a place."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def after_a_line_feed(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """The ids of text in the middle of a prompt. SentencePiece would put a space before a first word."""
    anchor, anchored = encode("\n"), encode("\n" + text)
    return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else encode(text)


class ControlTokens:
    """A tokenizer's special tokens, and the added ones that its chat template writes."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self.texts: dict[int, str] = {
            index: token.content
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip() and (token.special or token.content in template)
        }
        self.pattern = any_of(self.texts.values())
        self._first_character = re.compile(f"(?={self.pattern.pattern}).")  # which also finds overlapping ones

    def escaped(self, value: Any) -> Any:
        """A copy of JSON data with a `BREAK` in every control token, also in the keys."""
        if isinstance(value, str):
            value = self._first_character.sub(rf"\g<0>{BREAK}", value) if self.pattern.search(value) else value
            return _SWITCH.sub(BREAK, value)
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return [*map(self.escaped, value)] if isinstance(value, list) else value

    def escaped_chat(self, messages: list[Any]) -> list[Any]:
        """The tags around reasoning at the start of an answer stay, because templates look for them."""
        escaped = self.escaped(messages)
        for given, message in zip(messages, escaped, strict=True):
            text = given.get("content") if given["role"] == "assistant" else None
            if isinstance(text, str) and (match := _REASONING.match(text)):
                message["content"] = match[1] + self.escaped(match[2]) + match[3] + self.escaped(text[match.end() :])
        return escaped

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """The ids of a prompt that was written from escaped data."""
        encode = functools.cache(functools.partial(self._tokenizer.encode, add_special_tokens=False, verbose=False))
        first, *others = text.split(BREAK)
        ids = encode(first, add_special_tokens=add_special_tokens)
        return ids + [token for piece in others for token in after_a_line_feed(encode, piece)]


def control_tokens(tokenizer: Any) -> ControlTokens:
    return _control_tokens(tokenizer, str(tokenizer.chat_template or ""), len(tokenizer.added_tokens_decoder))


@functools.lru_cache(maxsize=2)
def _control_tokens(tokenizer: Any, template: str, n_added: int) -> ControlTokens:
    return ControlTokens(tokenizer, template)
