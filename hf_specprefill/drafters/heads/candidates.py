"""The tokens that a head chooses among, since a whole vocabulary can cost many times the head itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ...kernels.layout import upload
from ...kernels.matrix import Matrix
from ...kernels.operands import operand
from ...kernels.reference import Top
from ..weights import Weights

BRANCHES = 10

_EMPTY = -1e4  # the bias of a place that holds no token


@dataclass(frozen=True)
class Vocabulary:
    """The `common` tokens with their `bias`, and room for the latest `n_recent` distinct tokens of each text."""

    common: Sequence[int]
    bias: Tensor
    n_recent: int
    size: int
    """The number of tokens that have a row."""
    row_size: int
    dtype: torch.dtype
    rows: Callable[[Tensor, Weights], tuple[Tensor, Tensor]]
    """The vectors [tokens, row size] and biases of some tokens."""

    @cached_property
    def places(self) -> dict[int, int]:
        return {token: place for place, token in enumerate(self.common)}


class Candidates:
    """One row's candidates: the common tokens, and a fixed number of places for rarer ones that have occurred."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._n_common, capacity = vocabulary, len(vocabulary.common), vocabulary.n_recent
        self.recent: dict[int, int] = {}
        """The place of each recent token among the candidates, the oldest first."""
        self._rare = [0] * capacity
        self._free = list(range(self._n_common, self._n_common + capacity))
        self.table = vocabulary.bias.new_zeros(capacity, vocabulary.row_size, dtype=vocabulary.dtype)
        self.bias = torch.cat([vocabulary.bias, vocabulary.bias.new_full((capacity,), _EMPTY)])
        self.seen = torch.zeros_like(self.bias, device="cpu") if capacity else None

    @cached_property
    def operands(self) -> tuple[Any, ...]:
        """The rare tokens' table, the bias and `seen` as the native kernels take them. These tensors never move."""
        table = Matrix.dense(self.table)
        return (
            table and table.operand(),
            operand(self.bias[None]),
            None if self.seen is None else operand(self.seen[None]),
        )

    @property
    def are_mostly_rare(self) -> bool:
        return 2 * (len(self._rare) - len(self._free)) > len(self.recent)

    def add(self, tokens: Sequence[int], weights: Weights) -> None:
        if self.seen is None:
            return
        vocabulary, seen = self._vocabulary, self.seen.numpy()
        rare: dict[int, int | None] = {}  # the places that change, and the tokens that then hold them
        for token in tokens:
            place = self.recent.pop(token, None)
            if place is None and 0 <= token < vocabulary.size:
                if len(self.recent) == vocabulary.n_recent:
                    seen[left := self.recent.pop(next(iter(self.recent)))] = 0
                    if left >= self._n_common:
                        self._free.append(left)
                        rare[left] = None
                if (place := vocabulary.places.get(token)) is None:
                    place = self._free.pop()
                    rare[place] = self._rare[place - self._n_common] = token
            if place is not None:
                self.recent[token], seen[place] = place, 1
        if emptied := [place for place, token in rare.items() if token is None]:
            self.bias[emptied] = _EMPTY
        if filled := {place: token for place, token in rare.items() if token is not None}:
            places, new = upload([[*filled], [*filled.values()]], self.bias.device)
            rows, self.bias[places] = vocabulary.rows(new, weights)
            self.table[places - self._n_common] = rows.to(vocabulary.dtype)

    def tokens_at(self, places: Sequence[int]) -> list[int]:
        common, count = self._vocabulary.common, self._n_common
        return [common[at] if at < count else self._rare[at - count] for at in places]


def runs(candidates: Sequence[Candidates]) -> Iterator[tuple[Candidates, slice]]:
    """The runs of consecutive nodes in a batch that have the same candidates."""
    start = 0
    for shared, run in groupby(candidates):
        yield shared, slice(start, start := start + len(list(run)))


def likeliest(logits: Tensor) -> Top:
    """The best columns of each row, and their probabilities. The host waits for the device once."""
    probabilities, places = logits.float().softmax(-1).topk(min(BRANCHES, logits.shape[1]))
    columns, shares = torch.stack([places.float(), probabilities]).tolist()
    return [[*map(int, row)] for row in columns], shares


def as_tokens(top: Top, candidates: Sequence[Candidates]) -> Top:
    return [own.tokens_at(places) for own, places in zip(candidates, top[0], strict=True)], top[1]
