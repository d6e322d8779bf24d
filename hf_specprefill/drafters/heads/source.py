"""Growing a head's guesses along the tree that the planner asks about."""

from __future__ import annotations

import heapq
import math
from bisect import bisect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...kernels.layout import upload
from ..base import Context, Guess, Source, States
from ..weights import Weights
from .base import Head, Step
from .runner import Candidates, Runner

# The mixture is linear in the root of what it is given, so it is given (1 + log(p) / LOG_RANGE)², and works on log(p).
LOG_RANGE = 8.0
DOUBTS = (0.04, 0.12, 0.25, 0.45)  # bounds on the probability of all other tokens, which tell kinds of guess apart

_UNLIKELY = 0.04  # a node less likely than this is expanded only if the planner asks for it
_TAIL = 8  # tokens of the prompt that are searched for each recent token


class HeadSource(Source):
    def __init__(
        self, name: str, head: Head, runner: Callable[[Weights], Runner], prompt: Sequence[int], slot_gain: float
    ) -> None:
        self.name, self._head, self._make_runner, self.slot_gain = name, head, runner, slot_gain
        self._depth, self._vocab_size = head.depth, head.config.vocab_size
        self._unseen = list(prompt[-_TAIL * head.config.recent_tokens - 1 :])
        self._states: States | None = None
        self._candidates: Candidates | None = None
        self._nodes: dict[Context, tuple[Tensor, Guess]] = {}  # by drafted path
        self._frontier: list[tuple[float, Context]] = []

    def read(self, states: States) -> None:
        self._states = states
        if states.slot is not None and states.slot[0] is not self._head.slot:
            self.slot_gain = 0.0  # another head's embedding fills the slots

    def extend(self, tokens: Sequence[int]) -> None:
        self._unseen += tokens
        self._nodes, self._frontier = {}, []

    @torch.no_grad()
    def prepare(self, most: int) -> None:
        states, self._states = self._states, None
        if states is None or not self._is_known(newest := self._unseen[-1]):
            return
        self._weights = states.weights
        if self._candidates is None:
            self._runner = self._make_runner(self._weights)
            self._candidates = Candidates(self._runner)
        self._candidates.add(self._unseen, self._weights)
        self._unseen = []
        device, last = self._runner.device, max(states.layers)
        layers = [last if layer < 0 else layer for layer in self._head.target_layers]
        tapped = torch.stack([states.layers[layer].to(device) for layer in layers])[None]
        slot = None
        if states.slot is not None and states.slot[0] is self._head.slot:
            slot = states.slot[1][last].to(device)[None, None]
        step = self._runner.first(tapped, upload([newest], device), self._weights, slot)
        self._prepared = step.states
        self._record([(-1.0, ())], step)

    def guess(self, context: Context, depth: int) -> Sequence[Guess]:
        path = context[len(context) - depth :]
        if path not in self._nodes:
            if depth >= self._depth or path[:-1] not in self._nodes or not self._is_known(path[-1]):
                return []
            self._expand(path)
        return [self._nodes[path][1]]

    def _is_known(self, token: int) -> bool:
        return token < self._vocab_size  # a fine-tune may have added tokens

    @torch.no_grad()
    def _expand(self, path: Context) -> None:
        """Step to `path`, and to the likeliest other nodes with it: a few rows cost a step no more than one."""
        chosen = {path: next((reach for reach, other in self._frontier if other == path), -2 * _UNLIKELY)}
        while self._frontier and len(chosen) < (3 if self._runner.device.type == "cpu" else 16):
            reach, other = heapq.heappop(self._frontier)
            if other not in self._nodes:
                chosen[other] = reach
        memory = torch.stack([self._nodes[other[:-1]][0] for other in chosen])
        tokens = upload([other[-1] for other in chosen], self._runner.device)
        step = self._runner.next(memory, self._prepared, tokens, self._weights)
        self._record([(reach, other) for other, reach in chosen.items()], step)

    def _record(self, nodes: Sequence[tuple[float, Context]], step: Step) -> None:
        """`nodes` holds each one's negated probability and its path."""
        assert self._candidates is not None
        best = self._runner.top(step.query, self._candidates)
        for (reach, path), memory, places, probabilities in zip(nodes, step.memory, *best, strict=True):
            likely = [p for p in probabilities if p > math.exp(-LOG_RANGE)]
            tokens = self._candidates.tokens_at(places[: len(likely)])
            kind = 10 * min(len(path), 3) + bisect(DOUBTS, 1 - sum(likely))
            scaled = [(1 + math.log(p) / LOG_RANGE) ** 2 for p in likely]
            self._nodes[path] = memory, (kind, tokens, scaled)
            if len(path) + 1 < self._depth:
                for token, p in zip(tokens, likely, strict=True):
                    if -reach * p > _UNLIKELY:
                        heapq.heappush(self._frontier, (reach * p, (*path, token)))
