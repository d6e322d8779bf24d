"""The compressor: one set of options and one scorer, for plain text, chats and token ids."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch

from ..checks import check_count
from .assembly import Document, Piece, join_documents, spans_of, text_of
from .chat.messages import MessageList
from .chat.policy import LEAST_SAVING, ChatPolicy
from .chat.prompts import TokenPrompt
from .chat.template import ChatFormat
from .cross_encoder import CrossEncoder
from .heads import HeadSet, heads_for
from .memory import Memory
from .options import MAX_CHARACTERS, Ceiling, Options, PinnedTooLong, check_text
from .pilot import find_heads
from .reader import Reader
from .results import Compressed, CompressedPrompt, Span
from .scorers.auto import AutoScorer
from .scorers.base import Scorer
from .scorers.ehpc import EhpcScorer
from .scorers.fused import FusedScorer
from .scorers.reranking import RerankingScorer
from .scorers.specprefill import SpecPrefillScorer
from .shortening import Shortener
from .structure import Range
from .tokens import Counter, Vocabulary

Pin = str | tuple[int, int] | tuple[int, int, int] | Span

_MEMORY_BYTES = 32 << 20


class Compressor:
    """Shortens long prompts for one target. `load_compressor` makes one.

    `counter` counts as the target does, and `window` is the target's context window, where it is known.
    `default_reader` loads the causal model that the published methods need, if the user has named no scorer.
    """

    def __init__(
        self,
        scorer: CrossEncoder | Reader | Scorer,
        counter: Counter,
        options: Options,
        window: int | None = None,
        heads: HeadSet | None = None,
        default_reader: Callable[[], Reader] | None = None,
    ) -> None:
        self.scorer = scorer
        self._counter, self._window, self._heads = counter, window, heads
        self._default_reader, self._memory = default_reader, Memory(_MEMORY_BYTES)
        self._scorers = [scorer]  # shared with every copy, so that the default reader is loaded once
        self._configure(options)

    def __repr__(self) -> str:
        changed = [
            item.name for item in dataclasses.fields(Options) if getattr(self.options, item.name) != item.default
        ]
        return f"Compressor({', '.join(f'{name}={getattr(self.options, name)!r}' for name in changed)})"

    def with_options(self, **changes: Any) -> Compressor:
        """A copy with other settings that shares the scorer and its cache. `keep` and `budget` replace each other."""
        if "keep" in changes or "budget" in changes:
            changes = {"keep": None, "budget": None, **changes}
        other = copy.copy(self)
        other._configure(self.options.changed(changes))
        return other

    def reset(self) -> None:
        """Forget every text that was read or shortened."""
        self._memory.clear()
        for scorer in self._scorers:
            if isinstance(scorer, Reader | CrossEncoder):
                scorer.cache.clear()

    def count_tokens(self, text: str) -> int:
        """The length of a text, as the limits count it."""
        return self._counter.count(text)

    def compress(
        self, context: str | Sequence[str], question: str = "", pin: Iterable[Pin] = (), *, require: Iterable[int] = ()
    ) -> Compressed:
        """Shorten a text, or several that are then joined by blank lines, to what `question` needs.

        A pin is a string (all its occurrences), `(start, end)` in a single text, `(document, start, end)` or a `Span`.
        The documents numbered in `require` keep their best part, while there is room, however low it scores.
        """
        texts = list(context) if isinstance(context, list | tuple) else [context]
        check_text("the context", *texts)
        question = "" if question is None else question
        check_text("the question", question)
        documents = _documents(texts, pin, {check_count("each of require", one, 0, len(texts) - 1) for one in require})

        def join(pieces: list[list[Piece]]) -> str:
            return join_documents(documents, pieces, self.options.delimiter)

        count, ceiling = self._counter.count, self._ceiling(0)
        asked = count(question) if ceiling.name else 0
        ceiling.check(asked)
        result = self._shortener.shorten(
            documents, question, self.options.allowance, ceiling.tokens - asked, lambda pieces: count(join(pieces))
        )
        ceiling.check(asked + result.tokens)
        spans = [span for pieces in result.pieces for span in spans_of(pieces)]
        kept = [text_of(pieces, one.text) for pieces, one in zip(result.pieces, documents, strict=True)]
        return Compressed(join(result.pieces), spans, result.original_tokens, result.tokens, result.candidates, kept)

    def compress_messages(
        self, messages: Sequence[Mapping[str, Any]], tools: Any = None, question: str | None = None
    ) -> list[dict[str, Any]]:
        """New messages of the same shape, with long turns and old tool results shortened. `tools` is only counted."""
        check_text("the question", question or "")
        chat = MessageList(messages, tools, self._counter)
        memory = None if self.options.stable_prefix is False else self._memory
        policy = ChatPolicy(chat.contents, question, self._shortener, self.options, chat.prompt_tokens, memory)
        return chat.edited(policy.apply(self._ceiling(0)))

    def compress_ids(
        self, token_ids: list[int], *, question: str | None = None, new_tokens: int = 0
    ) -> CompressedPrompt:
        """Shorten one unpadded prompt, chat-templated or raw, leaving room in the window for `new_tokens`."""
        if not isinstance(self._counter, Vocabulary):
            raise ValueError("token ids need the target's tokenizer: give load_compressor a model or a tokenizer")
        check_text("the question", "" if question is None else question)
        new_tokens = max(0, new_tokens)
        if len(token_ids) > MAX_CHARACTERS:
            raise ValueError(
                f"the prompt has {len(token_ids):,} tokens, and the limit is {MAX_CHARACTERS:,} characters"
            )
        if self.options.positions == "original" and self._window and len(token_ids) + new_tokens > self._window:
            raise ValueError(
                f"positions='original' needs the whole prompt ({len(token_ids)} tokens) and {new_tokens} new tokens "
                f"to fit the target's window of {self._window}: use positions='contiguous'"
            )
        keeps_positions = self.options.positions == "original"
        prompt = TokenPrompt(list(token_ids), self._counter, self._chat_format, keeps_positions)
        shortener = dataclasses.replace(self._shortener, delimiter="") if keeps_positions else self._shortener
        memory = self._memory if self.options.stable_prefix else None
        policy = ChatPolicy(prompt.contents, question, shortener, self.options, prompt.prompt_tokens, memory)
        least_saving = LEAST_SAVING if prompt.is_chat else 0
        prompt.warn()
        try:
            edits = policy.apply(self._ceiling(new_tokens), least_saving)
        except PinnedTooLong:
            if self.options.max_prompt_tokens is not None or len(token_ids) >= (self._window or 0):
                raise
            # A generous max_new_tokens is no reason to refuse a prompt that stock generation would take.
            edits = policy.apply(self._ceiling(0), least_saving)
        return prompt.edited(edits, policy.request)

    def __call__(self, input_ids: torch.Tensor, *, question: str | None = None) -> torch.Tensor:
        """Shorten `input_ids` of shape [length] or [1, length]; the result has the same rank and device."""
        if not isinstance(input_ids, torch.Tensor) or input_ids.shape[:-1] not in ((), (1,)) or not input_ids.ndim:
            raise ValueError(
                "a compressor takes a tensor of one prompt, [length] or [1, length]; generate() takes batches"
            )
        if self.options.positions == "original":
            raise ValueError("a tensor of ids cannot carry positions='original': use compress_ids or generate()")
        ids = self.compress_ids(input_ids.flatten().tolist(), question=question).token_ids
        return input_ids.new_tensor(ids).view(*input_ids.shape[:-1], len(ids))

    @functools.cached_property
    def _chat_format(self) -> ChatFormat:
        assert isinstance(self._counter, Vocabulary)
        return ChatFormat(self._counter)

    def _ceiling(self, new_tokens: int) -> Ceiling:
        if self.options.max_prompt_tokens is not None:
            return Ceiling(self.options.max_prompt_tokens, "max_prompt_tokens")
        if self._window is not None:
            return Ceiling(self._window - new_tokens, f"the target's window, less {new_tokens} new tokens,")
        return Ceiling()

    def _configure(self, options: Options) -> None:
        check_text("the delimiter", options.delimiter)
        if marker := self._counter.markers.search(options.delimiter):
            raise ValueError(f"the delimiter holds the control token {marker.group()}")
        self.options = options
        self._shortener = Shortener(self._scorer_for(options), self._counter, options.delimiter)

    def _scorer_for(self, options: Options) -> Scorer:
        self.scorer = reader = self._scorers[0]
        if isinstance(reader, CrossEncoder):
            if options.method == "auto":
                return AutoScorer(RerankingScorer(reader, options))
            if self._default_reader is None:
                raise ValueError(f"method={options.method!r} needs a causal model as its scorer, not a cross-encoder")
            if len(self._scorers) == 1:
                self._scorers.append(self._default_reader())
            self.scorer = reader = self._scorers[1]
        if not isinstance(reader, Reader):
            return cast(Scorer, reader)
        if options.method == "specprefill":
            return SpecPrefillScorer(reader, options)
        self._heads = self._heads or heads_for(reader.model, functools.partial(find_heads, reader))
        if options.method == "ehpc":
            return EhpcScorer(reader, self._heads, options)
        return AutoScorer(FusedScorer(reader, self._heads, options))


def _documents(texts: list[Any], pins: Iterable[Pin], required: set[int]) -> list[Document]:
    documents = [Document(text, is_required=number in required) for number, text in enumerate(texts)]
    for pin in [pins] if isinstance(pins, str) else pins or ():
        places = list(_places(texts, pin))
        if not places:
            raise ValueError(f"the pin {pin!r:.60} is not in the context")
        for number, span in places:
            documents[number].pins.append(span)
    return documents


def _places(texts: list[str], pin: Any) -> Iterator[tuple[int, Range]]:
    if isinstance(pin, str):
        for number, text in enumerate(texts):
            end = 0
            while pin and (start := text.find(pin, end)) >= 0:
                end = start + len(pin)
                yield number, (start, end)
        return
    place = (pin.document, pin.start, pin.end) if isinstance(pin, Span) else pin
    if isinstance(place, tuple | list) and len(place) == 2 and len(texts) == 1:
        place = (0, *place)
    if not (isinstance(place, tuple | list) and len(place) == 3 and all(isinstance(part, int) for part in place)):
        raise ValueError(
            f"a pin is a string, (start, end) in a single text, or (document, start, end), not {pin!r:.60}"
        )
    number, start, end = place
    if 0 <= number < len(texts) and 0 <= start <= end <= len(texts[number]):
        yield number, (start, end)
