"""Suffix matching: what followed the latest tokens earlier in the text, or in earlier outputs.

After SuffixDecoding (Oliaro et al., 2024), with hashed suffixes of a few lengths in place of its suffix tree.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..checks import check_count
from . import native
from .base import CONTEXT, LOCK, Context, Guess, Source
from .stored import Arrays, StoredDrafter
from .target import Target

DEFAULT_MEMORY = 65_536
MAX_DRAFT_TEXT_TOKENS = 1_000_000

_LENGTHS = (1, 2, 3, 4, 6, 10, 16, CONTEXT)
_BRANCHES = 4
_FOLLOWERS = 12  # counted for one suffix; the least recent makes way
_KEPT_INDEXES, _KEPT_TOKENS = 4, 262_144  # finished rows whose index a next turn can take over
_BACKOFF_LENGTH = 6  # a longer match is trusted without a shorter one beside it

# The terms of a kind: see `_kind`.
_THIS_TEXT, _EARLIER_OUTPUTS = 0, 10_000
_BACKOFF, _PER_MATCHED_TOKEN = 1000, 10

# By the hash of a suffix. Most suffixes occur once, and hold their one follower as a plain int to save memory.
Followers = dict[int, int | dict[int, int]]


class SuffixIndex:
    """How often each token followed each suffix. Adding or removing a token takes constant time."""

    def __init__(self) -> None:
        self._followers: Followers = {}

    @staticmethod
    def _pairs(text: Sequence[int], start: int) -> Iterator[tuple[int, int]]:
        """(hash of a suffix, its follower) for every token from `start` on."""
        offset = max(0, start - CONTEXT)
        tokens = tuple(text[offset:])
        for length in _LENGTHS:
            for end in range(max(start - offset, length), len(tokens)):
                yield hash(tokens[end - length : end]), tokens[end]

    def add(self, text: Sequence[int], start: int = 0) -> None:
        table = self._followers
        for key, token in self._pairs(text, start):
            counts = table.get(key)
            if counts is None:
                table[key] = token
                continue
            if isinstance(counts, int):
                counts = table[key] = {counts: 1}
            counts[token] = counts.pop(token, 0) + 1
            if len(counts) > _FOLLOWERS:
                del counts[next(iter(counts))]

    def remove(self, text: Sequence[int], start: int = 0) -> None:
        table = self._followers
        for key, token in self._pairs(text, start):
            counts = table.get(key)
            if isinstance(counts, dict) and token in counts:
                counts[token] -= 1
                if not counts[token]:
                    del counts[token]
            if counts in (token, {}):
                del table[key]

    def guess(self, context: Context, origin: int = _THIS_TEXT) -> list[Guess]:
        """The followers of the longest matching suffix, and of the next shorter one that has more to say."""
        guess = native.compiled.suffix_guess if native.compiled else _guess
        return guess(self._followers, _LENGTHS, _BRANCHES, context, origin)


def _guess(followers: Followers, lengths: Sequence[int], branches: int, context: Context, origin: int) -> list[Guess]:
    matches = []
    for length in lengths:
        counts = followers.get(hash(context[-length:])) if length <= len(context) else None
        if counts is None:
            break
        matches.append((length, counts))
    guesses: list[Guess] = []
    longer_total = 0
    for length, counts in reversed(matches):
        total = 1 if isinstance(counts, int) else sum(counts.values())
        if total <= longer_total:
            continue
        kind = _kind(origin, length, total, is_backoff=longer_total > 0)
        if isinstance(counts, int):
            guesses.append((kind, (counts,), (1.0,)))
        else:
            latest = next(reversed(counts))  # counts half an occurrence more
            tokens = tuple(sorted(counts, key=counts.__getitem__)[::-1][:branches])
            guesses.append((kind, tokens, tuple((counts[t] + (t == latest) / 2) / (total + 0.5) for t in tokens)))
        if longer_total or length > _BACKOFF_LENGTH:
            break
        longer_total = total
    return guesses


def _kind(origin: int, length: int, occurrences: int, *, is_backoff: bool) -> int:
    """The kind of a guess. Saved mixtures name their weights by it, and native.cpp computes the same number.

    Its decimal digits are where the match was found, whether a longer match has guessed already, two for the length
    of the match (at most 4 for a back-off), and how often it occurred: 1 for once, 2 for up to 3 times, and 3 for more.
    """
    match = _BACKOFF + _PER_MATCHED_TOKEN * min(length, 4) if is_backoff else _PER_MATCHED_TOKEN * length
    return origin + match + min(occurrences.bit_length(), 3)


def matched_length(kind: Any) -> int:
    """The length of the match behind a guess of a `SuffixIndex`."""
    return kind % _BACKOFF // _PER_MATCHED_TOKEN


class SuffixDrafter(StoredDrafter):
    """Drafts from the prompt, the output so far, and up to `memory` tokens of earlier outputs (0: none)."""

    drafter_type = "suffix"

    def __init__(self, *, memory: int = DEFAULT_MEMORY) -> None:
        self.memory = check_count("memory", memory)
        self.reset()

    def reset(self) -> None:
        with LOCK:
            super().reset()
            self._outputs: deque[list[int]] = deque()
            self._remembered = 0
            self._earlier = SuffixIndex()
            self._finished: list[tuple[list[int], SuffixIndex]] = []

    def start(self, prompt: Sequence[int], target: Target) -> list[Source]:
        text = list(prompt)
        index, indexed = self._take_over(text)
        index.add(text, indexed)
        return [_SuffixSource(self, text, index)]

    def _take_over(self, text: list[int]) -> tuple[SuffixIndex, int]:
        """The index of an earlier row that `text` mostly continues, and how much of `text` it covers."""
        with LOCK:
            for position in reversed(range(len(self._finished))):
                earlier, index = self._finished[position]
                shared = common_prefix(earlier, text)
                if 2 * shared > len(earlier):
                    del self._finished[position]
                    index.remove(earlier, shared)
                    return index, shared
        return SuffixIndex(), 0

    def _finish(self, text: list[int], prompt_length: int, index: SuffixIndex) -> None:
        if not self.memory:
            return
        self._finished.append((text, index))
        while len(self._finished) > _KEPT_INDEXES or sum(len(kept) for kept, _ in self._finished) > _KEPT_TOKENS:
            del self._finished[0]
        if len(text) > prompt_length:
            self._remember(text[max(0, prompt_length - 4) :])  # the end of the prompt leads into the first token

    def _remember(self, output: list[int]) -> None:
        output = output[-self.memory :]
        self._outputs.append(output)
        self._earlier.add(output)
        self._remembered += len(output)
        while self._remembered > self.memory:
            oldest = self._outputs.popleft()
            self._earlier.remove(oldest)
            self._remembered -= len(oldest)

    def state(self) -> tuple[dict[str, Any], Arrays]:
        tokens = np.array([token for output in self._outputs for token in output], np.int32)
        return {"memory": self.memory}, {"tokens": tokens, "lengths": np.array([*map(len, self._outputs)], np.int32)}

    @classmethod
    def from_state(cls, config: dict[str, Any], arrays: Arrays) -> SuffixDrafter:
        drafter = cls(memory=config["memory"])
        for output in np.split(arrays["tokens"], np.cumsum(arrays["lengths"]))[:-1]:
            drafter._remember(output.tolist())
        return drafter


class _SuffixSource(Source):
    name = "suffix"

    def __init__(self, drafter: SuffixDrafter, text: list[int], index: SuffixIndex) -> None:
        self._drafter, self._text, self._index, self._prompt_length = drafter, text, index, len(text)
        self._earlier = drafter._earlier

    def guess(self, context: Context, depth: int) -> Sequence[Guess]:
        return self._index.guess(context) + self._drafter._earlier.guess(context, _EARLIER_OUTPUTS)

    def extend(self, tokens: Sequence[int]) -> None:
        self._text += tokens
        self._index.add(self._text, len(self._text) - len(tokens))

    def close(self) -> None:
        if self._earlier is self._drafter._earlier:  # otherwise the drafter was reset during this call
            self._drafter._finish(self._text, self._prompt_length, self._index)


class TextSource(Source):
    """Drafts from `draft_text`: the file being edited, or last time's answer."""

    name, ranker_prior = "draft_text", "suffix"

    def __init__(self, given: Any, target: Target) -> None:
        """`given` is a string or token ids, or a list of those."""
        texts = given.tolist() if isinstance(given, Tensor) else given
        if not isinstance(texts, list | tuple) or (texts and isinstance(texts[0], int)):
            texts = [texts]
        self._index, room = SuffixIndex(), MAX_DRAFT_TEXT_TOKENS
        for text in texts:
            if isinstance(text, str) and len(text) <= 8 * room:
                text = target.require_tokenizer("draft_text").encode(text, add_special_tokens=False, verbose=False)
            elif not isinstance(text, str) and not (
                isinstance(text, list | tuple) and all(type(t) is int for t in text)
            ):
                raise ValueError("draft_text must be a string, token ids, or a list of those")
            if (room := room - len(text)) < 0:
                raise ValueError(f"draft_text may hold at most {MAX_DRAFT_TEXT_TOKENS:,} tokens")
            self._index.add(text)

    def guess(self, context: Context, depth: int) -> Sequence[Guess]:
        return self._index.guess(context)


def common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """The number of leading tokens that two texts share."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((position for position, (a, b) in pairs if a != b), min(len(first), len(second)))
