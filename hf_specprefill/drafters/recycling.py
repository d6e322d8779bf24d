"""Token Recycling (Luo et al., 2024): the target's own top candidates, reused when a context comes round again.

Rejected nodes count too, so every pass teaches more contexts than it emits. The paper keys on one token;
here longer contexts are kept beside it.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from ..checks import check_count
from .base import LOCK, Context, Guess, Source, Verified
from .stored import Arrays, StoredDrafter
from .target import Target

DEFAULT_MEMORY = 65_536

_TOP_K = 6
_LENGTHS = (1, 2, 4)

Table = dict[int, tuple[Sequence[int], Sequence[float], object]]  # the object marks the row that made an entry


class RecyclingDrafter(StoredDrafter):
    """Keeps the candidates of up to `memory` contexts across calls (0: each row starts empty)."""

    drafter_type = "recycling"

    def __init__(self, *, memory: int = DEFAULT_MEMORY) -> None:
        self.memory = check_count("memory", memory)
        self._table: Table = {}

    def reset(self) -> None:
        with LOCK:
            super().reset()
            self._table = {}

    def start(self, prompt: Sequence[int], target: Target) -> list[Source]:
        return [_RecyclingSource(self._table, self.memory) if self.memory else _RecyclingSource({}, DEFAULT_MEMORY)]

    def state(self) -> tuple[dict[str, Any], Arrays]:
        entries = self._table.values()
        return {"memory": self.memory}, {
            "contexts": np.array(list(self._table), np.int64),
            "lengths": np.array([len(tokens) for tokens, _, _ in entries], np.int32),
            "tokens": np.array([token for tokens, _, _ in entries for token in tokens], np.int32),
            "probabilities": np.array([p for _, probabilities, _ in entries for p in probabilities], np.float32),
        }

    @classmethod
    def from_state(cls, config: dict[str, Any], arrays: Arrays) -> RecyclingDrafter:
        drafter = cls(memory=config["memory"])
        tokens, probabilities = iter(arrays["tokens"].tolist()), iter(arrays["probabilities"].tolist())
        for key, length in zip(arrays["contexts"].tolist(), arrays["lengths"].tolist(), strict=True):
            drafter._table[key] = list(islice(tokens, length)), list(islice(probabilities, length)), None
        return drafter


class _RecyclingSource(Source):
    name = "recycling"
    top_k = _TOP_K

    def __init__(self, table: Table, capacity: int) -> None:
        self._table, self._capacity = table, capacity
        self._row_mark = object()

    def guess(self, context: Context, depth: int) -> Sequence[Guess]:
        guesses: list[Guess] = []
        for length in _LENGTHS:
            entry = self._table.get(hash(context[-length:]))
            if entry is None:
                break
            tokens, probabilities, row_mark = entry
            # The kind is the length of the context, and negative for what another row has left.
            guesses.append((length if row_mark is self._row_mark else -length, tokens, probabilities))
        return guesses[-2:]

    def observe(self, verified: Verified) -> None:
        table = self._table
        for node in reversed(range(len(verified.contexts))):
            context = verified.contexts[node]
            entry = verified.top_tokens[node], verified.top_probabilities[node], self._row_mark
            for length in _LENGTHS if entry[0] else ():  # a replay knows nothing of rejected nodes
                key = hash(context[-length:])
                table.pop(key, None)
                table[key] = entry
        if len(table) > self._capacity:
            for key in list(islice(table, len(table) - self._capacity * 7 // 8)):
                del table[key]
