"""Turning an answer's tokens into text, reasoning and calls, as they come."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import regex

from ..detokenizer import Detokenizer
from .calls import CallFormat
from .request import Call, Logprob, Text
from .template import ReasoningTags


def _any_of(texts: Sequence[str], before: str = "") -> Any:
    return regex.compile(f"{before}(?:{'|'.join(map(regex.escape, texts)) or '(?!)'})", cache_pattern=False)


def _split(pattern: Any, text: str, is_last: bool) -> tuple[str, str | None, str]:
    """The text before a match, the match, and the rest. Without a match, the rest is what may yet become one."""
    if match := pattern.search(text):
        return text[: match.start()], match[0], text[match.end() :]
    start = len(text) if is_last or not (match := pattern.search(text, partial=True)) else match.start()
    return text[:start], None, text[start:]


class AnswerReader:
    """Reasoning counts only at the start of an answer, and stop strings only after it.

    From the marker of a call on, text is held until the end, because only a whole call can be told from text.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        hidden: Collection[int],
        stops: Sequence[str],
        tags: ReasoningTags | None = None,
        is_reasoning: bool = False,
        calls: CallFormat | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> None:
        """`hidden` tokens have no text. Without `tags` or `calls`, their markup is plain text."""
        self._detokenizer, self._hidden, self._calls, self._tools = detokenizer, hidden, calls, tools or []
        self._tags, self._phase = tags or ReasoningTags(), "reasoning" if is_reasoning else "start" if tags else "text"
        self._stops, self._closing = _any_of(stops), _any_of([self._tags.closing], r"\n?")
        self._marker = _any_of([calls.marker] if calls else [], r"\s{0,8}")
        self._held = self._held_for_calls = ""
        self._logprobs: list[tuple[int, Logprob]] = []  # those not yet given out, and where their tokens start
        self._n_characters, self._has_reasoning = 0, False
        self.n_tokens = self.n_reasoning = self.n_calls = 0
        self.stop: str | None = None
        """The stop string that has ended the answer."""

    def read(self, token: int, logprob: Logprob | None = None) -> Iterator[Text | Call]:
        self.n_tokens += 1
        self.n_reasoning += self._phase == "reasoning"
        self._logprobs += [(self._n_characters, logprob)] if logprob else []
        return self._pass_on("" if token in self._hidden else self._detokenizer.step(token), is_last=False)

    def finish(self) -> Iterator[Text | Call]:
        if self.stop is None:
            yield from self._pass_on(self._detokenizer.flush(), is_last=True)
        for part in self._calls.read(self._held_for_calls, self._tools) if self._calls else ():
            self.n_calls += isinstance(part, Call)
            yield part if isinstance(part, Call) else self._text(part)
        if self._logprobs:
            yield self._text("")

    def _text(self, text: str, is_reasoning: bool = False) -> Text:
        logprobs, self._logprobs = tuple(logprob for _, logprob in self._logprobs), []
        return Text(text, is_reasoning, logprobs)

    def _pass_on(self, text: str, is_last: bool) -> Iterator[Text]:
        tags, self._held, self._n_characters = self._tags, self._held + text, self._n_characters + len(text)
        if self._phase == "start":
            if (start := self._held.lstrip()).startswith(tags.opening):
                self._phase, self._held = "reasoning", start.removeprefix(tags.opening)
            elif is_last or not (tags.opening.startswith(start) or tags.answer.startswith(start)):
                self._phase, self._held = "text", self._held.removeprefix(tags.answer)
        if self._phase == "reasoning":
            held = self._held if self._has_reasoning else self._held.lstrip("\n")
            thought, closing, self._held = _split(self._closing, held, is_last)
            self._phase, self._has_reasoning = "gap" if closing else "reasoning", self._has_reasoning or bool(thought)
            if thought:
                yield self._text(thought, is_reasoning=True)
        if self._phase == "gap" and (not tags.answer.startswith(start := self._held.lstrip("\n")) or is_last):
            self._phase, self._held = "text", start.removeprefix(tags.answer)
        if self._phase == "text":
            yield from self._pass_answer_on(is_last)

    def _pass_answer_on(self, is_last: bool) -> Iterator[Text]:
        text, self.stop, self._held = _split(self._stops, self._held, is_last)
        if self.stop is not None:
            end = self._n_characters - len(self.stop) - len(self._held)
            self._logprobs = [entry for entry in self._logprobs if entry[0] < end]
        text, marker, rest = _split(self._marker, self._held_for_calls + text, is_last=self._calls is None)
        self._held_for_calls = (marker or "") + rest
        if text:
            yield self._text(text)
