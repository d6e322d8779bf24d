"""OWL (Lee et al., 2025): an LSTM on the last token's state, and a [SPEC] token that looks one step further.

The cell is that of Snowflake's Arctic LSTM speculator. How the [SPEC] state enters it is our reconstruction.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad

from ...configs import OwlConfig
from ..weights import Weights
from .base import Head, Step, unit
from .tables import BorrowedOutput, Output, make_output


class ShiftedNorm(nn.RMSNorm):
    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.bias


class Spec(nn.Module):
    """All that the [SPEC] token adds. The rest of the head also works without it."""

    def __init__(self, config: OwlConfig) -> None:
        super().__init__()
        hidden = config.target_hidden_size
        self.embedding = nn.Parameter(torch.zeros(hidden))
        self.down = nn.Linear(hidden, config.spec_rank, bias=False)
        self.up = nn.Linear(config.spec_rank, 4 * config.width, bias=False)
        nn.init.zeros_(self.up.weight)
        if config.borrow:  # the target's own guess at the [SPEC] token, and how much of the head's is kept beside it
            self.share, self.kept = nn.Parameter(torch.full((hidden,), 0.5)), nn.Parameter(torch.tensor(0.9))


class OwlHead(Head):
    def __init__(self, config: OwlConfig) -> None:
        super().__init__(config, [-1])
        width, hidden = config.width, config.target_hidden_size
        self.trained_depth, self.depth = config.n_predict, 2 * config.n_predict
        # The gates are stacked in the order forget, input, output, cell.
        self.projs = nn.ModuleList(nn.Linear(size, 4 * width, bias=False) for size in (hidden, width))
        embedding_dim = width if config.tie_lstm_embs else 4 * width
        self.embedding: nn.Module
        if config.borrow:
            self.embedding, self.alpha = nn.Linear(hidden, embedding_dim, bias=False), 1.0
        else:
            self.embedding = nn.Embedding(config.vocab_size, embedding_dim)
            nn.init.normal_(self.embedding.weight, std=width**-0.5)
            decay = 0.5 ** (0.5 / config.n_predict)
            self.alpha = math.sqrt((1 - decay**2) * width / 2) / decay
        self.cell_ln, self.state_ln = ShiftedNorm(width), ShiftedNorm(width)
        self.head = make_output(width, config, 1)
        self.spec = Spec(config) if config.spec_rank else None

    @property
    def output(self) -> Output | BorrowedOutput:
        return self.head

    @property
    def spec_token(self) -> Tensor | None:
        return None if self.spec is None else self.spec.embedding

    def first(self, states: Tensor, tokens: Tensor, weights: Weights, extra: Tensor | None = None) -> Step:
        """`extra` holds the states of the [SPEC] tokens, shaped like `states`."""
        states = self._prepare(states)
        gates = self.projs[0](self.dropout(states[:, 0]))
        if extra is None or self.spec is None:
            return self._cell(gates, None, states, tokens, weights)
        spec_state = self._prepare(extra)[:, 0]
        step = self._cell(gates + self.spec.up(self.spec.down(spec_state)), None, states, tokens, weights)
        if not self.config.borrow:
            return step
        guess = pad(self.spec.share * spec_state, (0, step.query.shape[1] - spec_state.shape[1]))
        return step._replace(query=self.spec.kept * step.query + guess)

    def next(self, memory: Tensor, states: Tensor, tokens: Tensor, weights: Weights) -> Step:
        state, cell = memory.chunk(2, -1)
        return self._cell(self.projs[1](state), cell, states, tokens, weights)

    def _prepare(self, states: Tensor) -> Tensor:
        scaled = self.config.scale_input and not self.config.borrow
        return unit(states) * 0.5**0.5 if scaled else self.prepare_states(states)

    def _cell(self, gates: Tensor, cell: Tensor | None, states: Tensor, tokens: Tensor, weights: Weights) -> Step:
        token = self.prepare_tokens(tokens, weights) if self.config.borrow else tokens
        shape = (len(tokens), -1, self.config.width)
        summed = gates.view(shape).add(self.embedding(token).view(shape), alpha=self.alpha)
        forget_gate, input_gate, output_gate = summed[:, :3].sigmoid().unbind(1)
        added = input_gate * gelu(self.cell_ln(summed[:, 3]))
        cell = added if cell is None else torch.addcmul(added, forget_gate, cell)
        state = output_gate * gelu(self.state_ln(cell))
        return Step(self.head.query(state, states, token), torch.cat([state, cell], -1), states)
