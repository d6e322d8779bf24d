"""The text of tokens, one at a time."""

from __future__ import annotations

from contextlib import suppress

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_LONGEST_WAIT = 96  # tokens


class Detokenizer:
    """If the tokens `continue` a text, SentencePiece must not drop the space before their first word."""

    def __init__(self, backend: Tokenizer, *, continues: bool = False) -> None:
        self._backend = backend
        self._restart(continues)

    def _restart(self, continues: bool) -> None:
        self._stream, self._waiting = DecodeStream(skip_special_tokens=False), list[int]()
        for token in self._backend.encode(".", add_special_tokens=False).ids if continues else ():
            self._stream.step(self._backend, token)

    def step(self, token: int) -> str:
        """The characters that this token completes."""
        self._waiting.append(token)
        with suppress(Exception):  # the stream raises no narrower type when bytes turn out not to be a character
            if (text := self._stream.step(self._backend, token)) is not None:
                self._waiting = []
                return text
            # The stream holds back replacement characters as unfinished, and a long run of them takes quadratic time.
            if len(self._waiting) < _LONGEST_WAIT:
                return ""
        return self.flush()

    def flush(self) -> str:
        """The text that has been held back, with a replacement character for an unfinished one."""
        text = self._backend.decode(self._waiting, False)
        self._restart(continues=True)
        return text
