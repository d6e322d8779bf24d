"""The scoring model: how a text and a question are put to it, and a bounded cache of what it has read."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..compat.options import end_token_ids
from ..engine.cache.prefixes import PrefixCache
from ..engine.engine import EngineHolder
from ..errors import Unsupported
from ..models.families import max_positions
from .passes import Reading
from .tokens import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedModel

DEFAULT_CACHE_BYTES = 256 << 20
_LONGEST_QUESTION = 128
_UNSTATED_POSITIONS = 8192
_PLACEHOLDER = "QUESTION-GOES-HERE"


@dataclass(frozen=True)
class Question:
    """The tokens that follow a text: the question's own `words`, then the end of the turn."""

    tokens: list[int]
    words: int


class Reader:
    """Puts `opening + text + cue` to a model once, and any number of questions after it."""

    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary, cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self.model = model
        self.vocabulary = vocabulary
        self.window = max_positions(model) or _UNSTATED_POSITIONS
        self._engine, self.cache = EngineHolder(), PrefixCache(cache_bytes)
        self.tokens_read = 0
        tokenizer = vocabulary.tokenizer
        self.end_tokens = {tokenizer.eos_token_id, *end_token_ids(getattr(model, "generation_config", None))}
        if tokenizer.chat_template:
            turn = [{"role": "user", "content": _PLACEHOLDER}]
            prompt = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        else:
            prompt = f"{tokenizer.bos_token or 'Text:'}{_PLACEHOLDER}\nAnswer:"
        before, _, after = prompt.partition(_PLACEHOLDER)
        self.opening, self._closing = vocabulary.encode(before), vocabulary.encode(after)
        self._cue = vocabulary.encode_plain("\n\nQuestion:")

    def question(self, text: str) -> Question:
        """A long question loses its middle."""
        words = self.vocabulary.encode_plain(" " + text.strip())
        half = min(_LONGEST_QUESTION, self.window // 4) // 2
        if len(words) > 2 * half:
            words = words[:half] + words[-half:]
        return Question(words + self._closing, len(words))

    def text_room(self, look_ahead: int = 0) -> int:
        """The tokens of text that fit in the window beside the longest question."""
        frame = len(self.opening) + len(self._cue) + len(self._closing)
        room = self.window - frame - min(_LONGEST_QUESTION, self.window // 4) - look_ahead
        if room < 1:
            raise ValueError(f"the scorer's window of {self.window} tokens has no room for any text")
        return room

    def span_of(self, text: Sequence[int]) -> slice:
        """Where the text lies among a reading's tokens."""
        return slice(len(self.opening), len(self.opening) + len(text))

    @contextmanager
    def read(self, text: Sequence[int], layers: Collection[int] | None) -> Iterator[Reading]:
        """The model after `text`. The block has the reading to itself."""
        try:
            engine = self._engine.get(self.model)
        except Unsupported:
            engine = None
        reading = Reading(self.model, engine, self.cache, [*self.opening, *text, *self._cue], layers)
        self.tokens_read += reading.n_read
        try:
            yield reading
        finally:
            reading.close()
