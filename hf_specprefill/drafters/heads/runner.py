"""A head made ready to draft on one device, and the tokens that it chooses among."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ...kernels.layout import upload
from ...kernels.reference import Top, TorchBackend
from ..weights import Weights
from .base import Head, Step
from .tables import BorrowedOutput

BRANCHES = 10

_EMPTY = -1e4  # the bias of a place that holds no token


def _multiply(backend: TorchBackend, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return backend.linear(x.to(weight.dtype), weight, bias).float()


class Runner:
    """A copy of a head whose matrices are narrow and run on the call's kernels. All else is fp32."""

    @torch.no_grad()
    def __init__(self, head: Head, weights: Weights) -> None:
        self.key, self.device, self.dtype = self.key_of(weights), weights.device, weights.dtype
        converted: dict[int, object] = {id(head.config): head.config}
        for module in head.modules():
            dtype = self.dtype if isinstance(module, nn.Linear | nn.Embedding) else torch.float32
            for parameter in module.parameters(recurse=False):
                converted[id(parameter)] = nn.Parameter(parameter.to(self.device, dtype, copy=True).contiguous(), False)
            for buffer in module.buffers(recurse=False):
                converted[id(buffer)] = buffer.to(
                    self.device, torch.float32 if buffer.is_floating_point() else None, copy=True
                )
        self.head = copy.deepcopy(head, converted).eval()
        self.multiply = partial(_multiply, weights.backend)
        for module in self.head.modules():
            if isinstance(module, nn.Linear):
                vars(module)["forward"] = partial(self.multiply, module.weight, module.bias)
        output = self.head.output
        self.tokens: Sequence[int]
        if isinstance(output, BorrowedOutput):
            table, self.bias = output.rows(output.common.long(), weights)
            self.table, self.tokens = table.to(self.dtype).contiguous(), output.common.tolist()
            self.places = {token: place for place, token in enumerate(self.tokens)}
        else:
            self.table, self.tokens, self.places = output.weight, range(len(output.weight)), {}
            self.bias = torch.zeros(len(self.table), dtype=torch.float32, device=self.device)

    @staticmethod
    def key_of(weights: Weights) -> tuple[object, ...]:
        return weights.device, weights.dtype, weights.backend.name

    def first(self, states: Tensor, tokens: Tensor, weights: Weights, slot: Tensor | None) -> Step:
        return self.head.first(states, tokens, weights, slot)

    def next(self, memory: Tensor, states: Tensor, tokens: Tensor, weights: Weights) -> Step:
        return self.head.next(memory, states, tokens, weights)

    def top(self, query: Tensor, candidates: Candidates) -> Top:
        """The places of each query's likeliest candidates, and their probabilities. The host waits for the device."""
        vector = query[:, : self.table.shape[1]]
        products, seen = self.multiply(self.table, None, vector), candidates.seen
        if seen is not None:
            products = torch.cat([products, self.multiply(candidates.table, None, vector)], -1)
            seen = upload(seen, self.device, seen.dtype)
        logits = self.head.output.finish(products, query, candidates.bias, seen)
        probabilities, places = logits.softmax(-1).topk(min(BRANCHES, len(self.table)))
        return places.tolist(), probabilities.tolist()


class Candidates:
    """One row's candidates: the runner's tokens, and a fixed number of places for rarer ones that have occurred."""

    def __init__(self, runner: Runner) -> None:
        config, self._common = runner.head.config, len(runner.tokens)
        self._runner, self._capacity = runner, config.recent_tokens if config.borrow else 0
        self._recent: dict[int, int] = {}  # token -> its place among the candidates, the oldest first
        self._rare = [0] * self._capacity
        self._free = list(range(self._common, self._common + self._capacity))
        self.table = runner.table.new_zeros(self._capacity, runner.table.shape[1])
        self.bias = torch.cat([runner.bias, runner.bias.new_full((self._capacity,), _EMPTY)])
        self.seen = torch.zeros_like(self.bias, device="cpu") if self._capacity else None

    def add(self, tokens: Sequence[int], weights: Weights) -> None:
        if self.seen is None:
            return
        runner, seen = self._runner, self.seen.numpy()
        known = runner.head.config.vocab_size
        rare: dict[int, int | None] = {}  # the places that change, and the tokens that then hold them
        for token in tokens:
            place = self._recent.pop(token, None)
            if place is None and 0 <= token < known:
                if len(self._recent) == self._capacity:
                    seen[left := self._recent.pop(next(iter(self._recent)))] = 0
                    if left >= self._common:
                        self._free.append(left)
                        rare[left] = None
                if (place := runner.places.get(token)) is None:
                    place = self._free.pop()
                    rare[place] = self._rare[place - self._common] = token
            if place is not None:
                self._recent[token], seen[place] = place, 1
        if emptied := [place for place, token in rare.items() if token is None]:
            self.bias[emptied] = _EMPTY
        if filled := {place: token for place, token in rare.items() if token is not None}:
            places, new = upload([[*filled], [*filled.values()]], runner.device)
            rows, self.bias[places] = runner.head.output.rows(new, weights)
            self.table[places - self._common] = rows.to(runner.dtype)

    def tokens_at(self, places: Sequence[int]) -> list[int]:
        return [self._runner.tokens[at] if at < self._common else self._rare[at - self._common] for at in places]
