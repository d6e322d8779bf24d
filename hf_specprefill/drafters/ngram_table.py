"""A static table of which tokens follow which contexts, and the streaming counter that builds one."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from . import native
from .base import Context, Guess
from .stored import Arrays

MAX_ORDER = 5
BYTES_PER_CONTEXT, BYTES_PER_FOLLOWER = 16, 8

# An n-gram is one int64: two bits of context length, 40 of context hash, and 21 of the following token.
_TOKEN_BITS, _HASH_BITS = 21, 40
_OTHER = (1 << _TOKEN_BITS) - 1  # stands for the followers that a table dropped, so that merging keeps its totals
MAX_VOCABULARY = _OTHER
_MULTIPLIER, _WORD = 0x9E3779B97F4A7C15, (1 << 64) - 1

_BRANCHES = 5
_ENOUGH = 32  # occurrences of a context that make backing off from it not worth the time
_CHUNK_TOKENS = 2_000_000
_MAX_COUNTED = 16_000_000  # distinct n-grams held while counting; past it the rarest are forgotten
_LAYOUT = {"contexts": np.int64, "starts": np.int32, "totals": np.int32, "tokens": np.int32, "counts": np.int32}


class NgramTable:
    """Sorted `contexts` with their `totals`; `starts` points at each one's `tokens` and `counts`, commonest first."""

    def __init__(self, arrays: Arrays) -> None:
        """The entries of `arrays` are replaced by equal ones, so that only one array at a time is held twice."""
        _check_arrays(arrays)
        # The native lookup is given bytes objects, which know their size and cannot change. The buffer protocol would
        # spare this copy, but the stable ABI of Python 3.10 lacks it.
        for name, dtype in _LAYOUT.items():
            arrays[name] = np.frombuffer(arrays[name].tobytes(), dtype)
        self.arrays: Arrays = {name: arrays[name] for name in _LAYOUT}
        self._buffers = tuple(array.base for array in self.arrays.values())
        # Indexing a memoryview costs a tenth of a numpy call.
        self._views = [array.data for array in self.arrays.values()]

    def __reduce__(self) -> tuple[type, tuple[Arrays]]:
        return NgramTable, (dict(self.arrays),)

    def __deepcopy__(self, memo: dict) -> NgramTable:
        return self

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def guess(self, context: Context) -> list[Guess]:
        """The followers of the longest context in the table, then those of the shorter ones that have seen more."""
        return native.compiled.ngram_guess(self._buffers, context) if native.compiled else self._guess(context)

    def _guess(self, context: Context) -> list[Guess]:
        contexts, starts, totals, tokens, counts = self._views
        matches, context_hash = [], 0
        for back in range(min(MAX_ORDER - 1, len(context))):
            context_hash = (context_hash + context[-1 - back] + 1) * _MULTIPLIER & _WORD
            key = back << _HASH_BITS | context_hash >> (64 - _HASH_BITS)
            index = bisect_left(contexts, key)
            if index == len(contexts) or contexts[index] != key:
                break
            matches.append(index)
        guesses: list[Guess] = []
        longer_total = 0
        for length in range(len(matches), 0, -1):
            index = matches[length - 1]
            if (total := totals[index]) > longer_total:
                followers = slice(starts[index], starts[index + 1])
                kind = _kind(len(guesses), length, total)
                guesses.append((kind, tuple(tokens[followers]), tuple(count / total for count in counts[followers])))
                if total >= _ENOUGH or len(guesses) == 2:
                    break
                longer_total = total
        return guesses


def _kind(backoffs: int, length: int, occurrences: int) -> int:
    """The kind of a guess. Saved mixtures name their weights by it, and native.cpp computes the same number.

    Its decimal digits are the number of longer contexts that have guessed already, the length of the context, and
    how often the context occurred: 1 for once, 2 for up to 7 times, 3 for up to 31, 4 for up to 127, and 5 for more.
    """
    return 100 * backoffs + 10 * length + min(5, (occurrences.bit_length() + 2) // 2)


def _check_arrays(arrays: Arrays) -> None:
    """Refuse arrays in which a lookup could go out of bounds, or find a probability outside 0 to 1."""
    contexts, starts, totals, tokens, counts = (arrays[name] for name in _LAYOUT)
    typed = all(arrays[name].dtype == dtype and arrays[name].ndim == 1 for name, dtype in _LAYOUT.items())
    if not (typed and len(contexts) == len(totals) == len(starts) - 1 and starts[-1] == len(tokens) == len(counts)):
        raise ValueError("the n-gram arrays do not fit together")
    if not (
        starts[0] == 0
        and (starts[1:] > starts[:-1]).all()
        and (contexts[1:] > contexts[:-1]).all()
        and ((tokens >= 0) & (tokens < MAX_VOCABULARY) & (counts > 0)).all()
        and (np.maximum.reduceat(counts, starts[:-1]) <= totals).all()
    ):
        raise ValueError("the n-gram arrays are damaged")


class NgramCounter:
    """Counts n-grams in bounded memory. The same input in the same order gives the same table."""

    def __init__(self, order: int = MAX_ORDER) -> None:
        self.order = order
        self.tokens = 0
        self._keys, self._counts = np.zeros(0, np.int64), np.zeros(0, np.int64)
        self._pending: list[np.ndarray] = []
        self._pending_tokens = 0

    def add(self, text: Sequence[int]) -> None:
        """Count one text. No n-gram spans two texts."""
        self._pending.append(np.array([*text, _OTHER], np.uint32))
        self._pending_tokens += len(text) + 16  # an array's own size matters when the texts are short
        self.tokens += len(text)
        if self._pending_tokens >= _CHUNK_TOKENS:
            self._flush()

    def add_table(self, table: NgramTable) -> None:
        contexts, starts, totals, tokens, counts = table.arrays.values()
        if len(contexts):
            dropped = totals - np.add.reduceat(counts.astype(np.int64), starts[:-1])
            shifted = contexts << _TOKEN_BITS
            keys: np.ndarray = np.concatenate(
                [np.repeat(shifted, np.diff(starts)) | tokens, shifted[dropped > 0] | _OTHER]
            )
            wanted = keys >> (_HASH_BITS + _TOKEN_BITS) < self.order - 1
            self._merge(keys[wanted], np.concatenate([counts, dropped[dropped > 0]])[wanted])

    def _flush(self) -> None:
        if not self._pending:
            return
        text = np.concatenate(self._pending).astype(np.uint64)
        self._pending, self._pending_tokens = [], 0
        hashes, within_text, keys = np.zeros_like(text), text != _OTHER, []
        for back in range(self.order - 1):
            before = np.roll(text, back + 1)  # what rolls in at the front is the last text's end mark
            hashes = (hashes + before + np.uint64(1)) * np.uint64(_MULTIPLIER)
            within_text &= before != _OTHER
            context = np.uint64(back << _HASH_BITS) | hashes >> np.uint64(64 - _HASH_BITS)
            keys.append((context << np.uint64(_TOKEN_BITS) | text)[within_text].view(np.int64))
        self._merge(*np.unique(np.concatenate(keys), return_counts=True))

    def _merge(self, keys: np.ndarray, counts: np.ndarray) -> None:
        if not len(keys):
            return
        keys, self._keys = np.concatenate([self._keys, keys]), keys[:0]
        order = np.argsort(keys, kind="stable")  # linear on two sorted runs
        keys = keys[order]
        counts, self._counts = np.concatenate([self._counts, counts])[order], counts[:0]
        del order
        firsts = _run_starts(keys)
        keys, counts = keys[firsts], np.add.reduceat(counts, firsts)
        del firsts
        if len(keys) > _MAX_COUNTED:
            kept = _best(_worth(keys, counts), _MAX_COUNTED)
            keys, counts = keys[kept], counts[kept]
        self._keys, self._counts = keys, counts

    def table(self, max_bytes: int) -> NgramTable:
        """The commonest followers of the commonest contexts, in at most `max_bytes`."""
        self._flush()
        contexts, tokens, counts = self._keys >> _TOKEN_BITS, (self._keys & _OTHER).astype(np.int32), self._counts
        firsts = _run_starts(contexts)
        contexts = contexts[firsts]
        owners = np.repeat(np.arange(len(firsts), dtype=np.int32), np.diff(firsts, append=len(tokens)))
        totals = np.add.reduceat(counts, firsts) if len(firsts) else counts
        # Commonest first within each context, with the dropped followers last.
        limit = np.iinfo(np.int32).max
        counts = np.where(tokens == _OTHER, 0, np.minimum(counts, limit)).astype(np.int32)
        order = np.argsort((owners.astype(np.int64) << 31) - counts, kind="stable")
        tokens, counts = tokens[order], counts[order]
        del order
        ranks = np.arange(len(tokens), dtype=np.int32) - firsts.astype(np.int32)[owners]
        kept = (ranks < _BRANCHES) & (counts > 0)
        owners, tokens, counts, ranks = owners[kept], tokens[kept], counts[kept], ranks[kept]

        sizes = np.where(ranks == 0, np.uint8(BYTES_PER_CONTEXT + BYTES_PER_FOLLOWER), np.uint8(BYTES_PER_FOLLOWER))
        if sizes.sum() + 4 > max_bytes:
            by_worth = np.argsort(-_worth(contexts[owners] << _TOKEN_BITS, counts), kind="stable")
            kept = np.sort(by_worth[: np.searchsorted(np.cumsum(sizes[by_worth]), max_bytes - 4, side="right")])
            owners, tokens, counts = owners[kept], tokens[kept], counts[kept]
        starts = _run_starts(owners)
        used = owners[starts]
        arrays: list[np.ndarray] = [contexts[used], np.append(starts, len(owners)), np.minimum(totals[used], limit)]
        arrays += [tokens, counts]
        return NgramTable({name: x.astype(dtype) for (name, dtype), x in zip(_LAYOUT.items(), arrays, strict=True)})


def _run_starts(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins."""
    return np.flatnonzero(np.concatenate([np.ones(min(1, len(values)), bool), values[1:] != values[:-1]]))


def _worth(keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Commoner n-grams outlast rarer ones and shorter outlast longer, so a context's back-offs go after it does."""
    return (np.minimum(counts, 1 << 28) * 4 - (keys >> (_HASH_BITS + _TOKEN_BITS))).astype(np.int32)


def _best(worth: np.ndarray, count: int) -> np.ndarray:
    """A mask of the `count` largest values; equal ones go by position."""
    threshold = np.partition(worth, -count)[-count]
    kept = worth > threshold
    kept[np.flatnonzero(worth == threshold)[: count - kept.sum()]] = True
    return kept
