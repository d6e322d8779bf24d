"""Counting, encoding and decoding as one tokenizer does, without ever turning text into a control token."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any

from tokenizers import Tokenizer

from ..control_tokens import after_a_line_feed, any_of, control_tokens
from ..detokenizer import Detokenizer


class Counter:
    """A target known only by a function that counts tokens, which may be a slow or paid call."""

    markers = any_of(())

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
    """A transformers tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{type(tokenizer).__name__} gives no character offsets: load a fast tokenizer")
        self.tokenizer = tokenizer
        # transformers leaves each call's truncation and padding on the backend, where they would falsify our counts.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        controls = control_tokens(tokenizer)
        self.controls, self.markers = controls.texts, controls.pattern

    def count(self, text: str) -> int:
        return len(self.encode(text))

    def estimate(self, texts: Sequence[str], tokens_per_character: float) -> list[int]:
        return [len(encoding) for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode(self, text: str) -> list[int]:
        """Ids as the tokenizer gives them: text that spells a control token becomes that token."""
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode_plain(self, text: str) -> list[int]:
        """Ids for text in the middle of a prompt, none of them a control token."""
        pieces = (text[start:end] for start, end in self._between_markers(text))
        return [token for piece in pieces for token in after_a_line_feed(self.encode, piece)]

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
        parts = [*map(Detokenizer(self._backend).step, token_ids)]
        return "".join(parts), [*accumulate(map(len, parts), initial=0)]

    def _between_markers(self, text: str) -> Iterable[tuple[int, int]]:
        """Ranges that cover `text` and break every spelled-out control token after its first character."""
        return pairwise([0, *(match.start() + 1 for match in self.markers.finditer(text)), len(text)])
