"""Drafting from a precomputed n-gram table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..checks import check_count
from ..hub import public_name
from .base import Context, Guess, Source
from .ngram_table import MAX_ORDER, MAX_VOCABULARY, NgramCounter, NgramTable
from .stored import Arrays, StoredDrafter
from .target import Target, fingerprint

DEFAULT_MAX_BYTES = 128_000_000

_PIECE, _BATCH = 100_000, 1_000_000  # characters that are tokenized as one text, and in one call


class NgramDrafter(StoredDrafter):
    """Drafts what followed the last few tokens in a corpus. Make one with `build` or `from_pretrained`."""

    drafter_type = "ngram"

    def __init__(self, table: NgramTable, about: dict[str, Any]) -> None:
        self.table = table
        self.about = about  # tokenizer, tokenizer_fingerprint, vocab_size, order, corpus_tokens

    @classmethod
    def build(
        cls,
        texts: Iterable[str],
        tokenizer: Any,
        *,
        order: int = MAX_ORDER,
        max_bytes: int = DEFAULT_MAX_BYTES,
        progress: Callable[[int], object] | None = None,
    ) -> NgramDrafter:
        """Count the n-grams of `texts`, which are read once. `progress` gets the number of tokens of each batch."""
        counter = NgramCounter(check_count("order", order, 2, MAX_ORDER))
        check_count("max_bytes", max_bytes, 100)
        if len(tokenizer) > MAX_VOCABULARY:
            raise ValueError(f"an n-gram table takes a vocabulary of at most {MAX_VOCABULARY:,} tokens")
        for batch in _batches([texts] if isinstance(texts, str) else texts):
            encoded = _encode(tokenizer, batch)
            for tokens in encoded:
                counter.add(tokens)
            if progress is not None:
                progress(sum(map(len, encoded)))
        table = counter.table(max_bytes)
        if not len(table.arrays["contexts"]):
            raise ValueError("the corpus holds no text of two or more tokens")
        about = {
            "tokenizer": public_name(str(tokenizer.name_or_path)),
            "tokenizer_fingerprint": fingerprint(tokenizer),
            "vocab_size": tokenizer.vocab_size,
            "order": order,
            "corpus_tokens": counter.tokens,
        }
        return cls(table, about)

    @classmethod
    def merge(cls, *drafters: NgramDrafter, order: int = MAX_ORDER, max_bytes: int = DEFAULT_MAX_BYTES) -> NgramDrafter:
        """One table with the summed counts of several."""
        if not drafters:
            raise ValueError("merge needs at least one table")
        check_count("max_bytes", max_bytes, 100)
        counter = NgramCounter(min(check_count("order", order, 2, MAX_ORDER), max(d.about["order"] for d in drafters)))
        for drafter in drafters:
            drafter.check_tokenizer(drafters[0].about["tokenizer_fingerprint"], drafters[0].about["tokenizer"])
            counter.add_table(drafter.table)
        tokens = sum(drafter.about["corpus_tokens"] for drafter in drafters)
        return cls(counter.table(max_bytes), {**drafters[0].about, "order": counter.order, "corpus_tokens": tokens})

    def check_tokenizer(self, other_fingerprint: str | None, other_name: str) -> None:
        if other_fingerprint != self.about["tokenizer_fingerprint"]:
            built_for = self.about["tokenizer"] or "an unnamed model"
            raise ValueError(
                f"this n-gram table was built with the tokenizer of {built_for}, which is not that of {other_name}"
            )

    def bind(self, target: Target) -> None:
        # Without a tokenizer to compare, a vocabulary that is too small is all that can be noticed.
        if target.fingerprint is not None or target.vocab_size < self.about["vocab_size"]:
            self.check_tokenizer(target.fingerprint, target.name)
        super().bind(target)

    def start(self, prompt: Sequence[int], target: Target) -> list[Source]:
        return [_NgramSource(self.table)]

    def state(self) -> tuple[dict[str, Any], Arrays]:
        return dict(self.about), self.table.arrays

    @classmethod
    def from_state(cls, config: dict[str, Any], arrays: Arrays) -> NgramDrafter:
        names = ("tokenizer", "tokenizer_fingerprint", "vocab_size", "order", "corpus_tokens")
        return cls(NgramTable(arrays), {name: config[name] for name in names})


class _NgramSource(Source):
    name = "ngram"

    def __init__(self, table: NgramTable) -> None:
        self._table = table

    def guess(self, context: Context, depth: int) -> Sequence[Guess]:
        return self._table.guess(context)


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for text in texts:
        if not isinstance(text, str):
            raise ValueError(f"texts must be strings, not {type(text).__name__}")
        for start in range(0, len(text), _PIECE):
            # JSON can spell half of a surrogate pair, which tokenizers refuse.
            batch.append(text[start : start + _PIECE].encode(errors="replace").decode())
            characters += len(batch[-1]) + 16
            if characters >= _BATCH:
                yield batch
                batch, characters = [], 0
    if batch:
        yield batch
