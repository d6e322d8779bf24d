"""Counting, encoding and decoding as one tokenizer does, without ever turning text into a control token."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_NEVER = r"(?!)"
_LONGEST_WAIT = 96


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of `texts` at a place."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or _NEVER)


class Counter:
    """A target known only by a function that counts tokens, which may be a slow or paid call."""

    markers = re.compile(_NEVER)

    def __init__(self, count: Callable[[str], int]) -> None:
        self._count = count

    def count(self, text: str) -> int:
        tokens = self._count(text) if text else 0
        if not isinstance(tokens, Integral) or tokens < 0:
            raise ValueError(f"a callable target must return a number of tokens, not {tokens!r:.40}")
        return int(tokens)

    def estimate(self, texts: Sequence[str], tokens_per_character: float) -> list[int]:
        return [math.ceil(len(text) * tokens_per_character) for text in texts]


class Vocabulary(Counter):
    """A transformers tokenizer. Control tokens are its special ones, and the added ones that its template writes."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{type(tokenizer).__name__} gives no character offsets: load a fast tokenizer")
        self.tokenizer = tokenizer
        # transformers leaves each call's truncation and padding on the backend, where they would falsify our counts.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        template = str(tokenizer.chat_template or "")
        self.controls: dict[int, str] = {
            index: token.content
            for index, token in self._backend.get_added_tokens_decoder().items()
            if token.content.strip() and (token.special or token.content in template)
        }
        self.markers = any_of(self.controls.values())
        self._anchor = self.encode("\n")

    def count(self, text: str) -> int:
        return len(self.encode(text))

    def estimate(self, texts: Sequence[str], tokens_per_character: float) -> list[int]:
        return [len(encoding) for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode(self, text: str) -> list[int]:
        """Ids as the tokenizer gives them: text that spells a control token becomes that token."""
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode_plain(self, text: str) -> list[int]:
        """Ids for text in the middle of a prompt, none of them a control token."""
        ids: list[int] = []
        for start, end in self._between_markers(text):
            # SentencePiece puts a space before the first word; behind a line feed there is no first word.
            anchored = self.encode("\n" + text[start:end])
            size = len(self._anchor)
            ids += anchored[size:] if anchored[:size] == self._anchor else self.encode(text[start:end])
        return ids

    def locate(self, text: str) -> tuple[list[int], list[int]]:
        """Ids without control tokens, and for each the offset of its last character."""
        ids: list[int] = []
        places: list[int] = []
        for start, end in self._between_markers(text):
            encoding = self._backend.encode(text[start:end], add_special_tokens=False)
            ids += encoding.ids
            places += [start + max(first, last - 1) for first, last in encoding.offsets]
        return ids, places

    def spell(self, token_ids: Sequence[int]) -> tuple[str, list[int]]:
        """The text of ids, and the len(ids) + 1 offsets between them. The tokens of one character share an offset."""
        stream = DecodeStream(skip_special_tokens=False)
        parts, offsets = [], [0]
        waiting: list[int] = []
        for token in token_ids:
            waiting.append(token)
            part = stream.step(self._backend, token)
            # The stream holds back replacement characters as unfinished, and a long run of them takes quadratic time.
            if part is None and len(waiting) >= _LONGEST_WAIT:
                part, stream = self._backend.decode(waiting, False), DecodeStream(skip_special_tokens=False)
            if part is not None:
                waiting = []
            parts.append(part or "")
            offsets.append(offsets[-1] + len(parts[-1]))
        return "".join(parts), offsets

    def _between_markers(self, text: str) -> Iterable[tuple[int, int]]:
        """Ranges that cover `text` and break every spelled-out control token after its first character."""
        return pairwise([0, *(match.start() + 1 for match in self.markers.finditer(text)), len(text)])
