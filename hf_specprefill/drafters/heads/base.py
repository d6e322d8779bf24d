"""What the trainer and the drafter need of a head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm

from ..weights import Weights
from .tables import BorrowedOutput, Output, Standardiser


class Step(NamedTuple):
    query: Tensor
    """[rows, size], for `Head.output` to score the next token."""
    memory: Tensor
    """[rows, size], for the step after this one."""
    states: Tensor
    """The target's states as the head has prepared them, [rows, layers, hidden size]."""


class Head(nn.Module):
    """Guesses the tokens after the newest one from the target's states at the position before it."""

    target_layers: Sequence[int]
    """The layers whose states it reads; -1 is the last."""
    trained_depth: int
    depth: int

    def __init__(self, config: Any, layers: Sequence[int]) -> None:
        super().__init__()
        self.config, self.target_layers = config, layers
        self.dropout = nn.Dropout(0.0)
        if config.borrow:
            self.standardise_states = Standardiser(config.target_hidden_size, len(layers))
            self.standardise_tokens = Standardiser(config.target_hidden_size)

    @property
    def output(self) -> Output | BorrowedOutput:
        raise NotImplementedError

    @property
    def spec_token(self) -> Tensor | None:
        """The embedding of a trained [SPEC] token, if the head has one."""
        return None

    def first(self, states: Tensor, tokens: Tensor, weights: Weights, extra: Any = None) -> Step:
        """Start from `states` [rows, layers, hidden size] and the newest `tokens` [rows]. `extra` is the head's own."""
        raise NotImplementedError

    def next(self, memory: Tensor, states: Tensor, tokens: Tensor, weights: Weights) -> Step:
        """Go on from an earlier step, given the tokens that followed it."""
        raise NotImplementedError

    def unroll(
        self, states: Tensor, tokens: Tensor, weights: Weights, extra: Any = None, counts: Sequence[int] = ()
    ) -> Tensor:
        """The queries [rows, depth, size] along known `tokens` [rows, depth].

        With `counts`, only so many rows from the first on reach each depth, and the others' queries are zeros.
        """
        steps = [self.first(states, tokens[:, 0], weights, extra)]
        for depth in range(1, tokens.shape[1]):
            rows = slice(counts[depth] if counts else None)
            steps.append(self.next(steps[-1].memory[rows], steps[-1].states[rows], tokens[rows, depth], weights))
        return torch.stack([pad(step.query, (0, 0, 0, len(tokens) - len(step.query))) for step in steps], 1)

    def prepare_states(self, states: Tensor) -> Tensor:
        return self.standardise_states(unit(states)) if self.config.borrow else states.float()

    def prepare_tokens(self, tokens: Tensor, weights: Weights) -> Tensor:
        """The target's embeddings of `tokens`, standardised."""
        return self.standardise_tokens(weights.embed(tokens)[:, None])[:, 0]


def unit(states: Tensor) -> Tensor:
    """States in fp32 with a root mean square of one."""
    return rms_norm(states.float(), states.shape[-1:], eps=1e-6)
