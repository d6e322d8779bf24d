"""The drafters' side of a step: a tree for every row before the pass, and what is learned after it."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..drafters.base import LOCK, States
from ..drafters.costs import MAX_NODES, CostCurve
from ..drafters.weights import Weights
from ..engine.engine import Engine
from ..engine.passes import HiddenSpan
from ..kernels.layout import upload
from ..models.families import max_positions
from ..models.layers import text_config
from ..tree import DraftTree
from . import spec_tokens
from .draft_config import DraftConfig
from .planner import node_share, plan, plan_fixed, urgencies
from .row import Row
from .self_drafts import SelfDrafts
from .stats import Stats
from .tree_builder import TreeBuilder
from .verifier import Proposal


class NoDrafts:
    """Plain decoding, in which a row's tree is its newest token."""

    def read_prompt(self, span: HiddenSpan) -> None:
        """The prefill has read these tokens."""

    def plan(self, rows: Sequence[Row]) -> list[Proposal]:
        return [Proposal(DraftTree(row.new[-1:])) for row in rows]

    def record_cost(self, rows: Sequence[Row]) -> None:
        """The pass over the planned trees has just ended."""

    def start(self, rows: Sequence[Row]) -> None:
        """These rows have their first token, and will need more. Reading their prompts did not delay that token."""

    def learn(self, rows: Sequence[Row]) -> None:
        """These rows have left their trees."""

    def close(self, rows: Sequence[Row]) -> list[list[str | None]]:
        """End the call, and return the drafter that proposed each new token of each row."""
        return [[None] * len(row.new) for row in rows]


class Drafts(NoDrafts):
    def __init__(
        self,
        draft_config: DraftConfig,
        model: Any,
        engine: Engine,
        stats: Stats,
        *,
        max_new_tokens: int,
        sampled: bool,
        self_drafts: SelfDrafts | None = None,
    ) -> None:
        self._engine, self._self_drafts, backend = engine, self_drafts, engine.backend
        self._draft_config, self._backend, self._stats = draft_config, backend, stats
        self._max_new_tokens, self._sampled = max_new_tokens, sampled
        self._max_positions = max_positions(model) or sys.maxsize
        self._weights, self._needs = Weights(model, backend), draft_config.drafter.needs
        self._on_cpu = model.device.type == "cpu"
        config = text_config(model.config)
        shape = f"{config.model_type} {config.num_hidden_layers}x{config.hidden_size} {model.dtype}"
        self._setup = f"{shape} on {model.device.type}, {backend.name}, {torch.get_num_threads()} threads"
        self._builders: dict[int, TreeBuilder] = {}  # by the index of the row
        self._seconds: dict[int, float] = {}  # each row's share of its last step, if that was timed
        self._curve: CostCurve | None = None
        self._planned_at, self._n_stalls = 0.0, 0

    def read_prompt(self, span: HiddenSpan) -> None:
        for reader in self._needs.readers:
            reader(span, self._weights)

    def plan(self, rows: Sequence[Row]) -> list[Proposal]:
        self._planned_at, self._n_stalls = time.perf_counter(), self._backend.n_stalls
        builders, depths = [self._builders[row.index] for row in rows], [self._max_depth(row) for row in rows]
        for row, builder in zip(rows, builders, strict=True):
            # A pass with a spec token could not be replayed, so captured passes leave no position for one.
            builder.positions_left = 0 if self._engine.captures else self._max_positions - 1 - row.position
        context = max(row.state.length for row in rows)
        setup = f"{self._setup}, captured" if self._engine.captures else self._setup
        curve, first_stage = self._draft_config.cost_curve(setup, context, self._on_cpu), None
        with LOCK:
            weight = urgencies([len(row.new) for row in rows], node_share(len(rows), curve.relative()))
        if self._self_drafts:
            copy_curve = self._draft_config.cost_curve(f"the 4-bit copy of {self._setup}", context, True, free_tokens=3)
            first_stage = partial(self._self_drafts.draft, rows, builders, weight, curve, copy_curve)
        if self._draft_config.tree_size is not None:
            plan_fixed(builders, depths, self._draft_config.tree_size, first_stage)
        else:
            self._curve = curve
            with LOCK:
                costs = curve.for_planning()
            if padded_sizes := self._engine.padded_sizes(MAX_NODES):
                costs = [costs[size] for size in padded_sizes]
            plan(builders, depths, costs, weight=weight, first_stage=first_stage)
        if self._self_drafts:
            self._self_drafts.record(builders, curve)
        return [Proposal(builder.tree, builder.top_k or 1) for builder in builders]

    def _max_depth(self, row: Row) -> int:
        depth = self._max_new_tokens - len(row.new) - 1
        # A draft must not step past a table of positions before plain decoding would have to.
        return min(depth, self._max_positions - 1 - row.position) if row.position < self._max_positions else depth

    def record_cost(self, rows: Sequence[Row]) -> None:
        if self._backend.n_stalls != self._n_stalls:
            self._seconds.clear()
        elif self._curve is not None:
            seconds, size = time.perf_counter() - self._planned_at, sum(len(row.checked.logits) for row in rows)
            if size <= MAX_NODES and (padded_sizes := self._engine.padded_sizes(MAX_NODES)):
                size = padded_sizes[size]
            of_copy = self._self_drafts.take_seconds() if self._self_drafts else 0.0
            with LOCK:
                self._curve.record(size, seconds - of_copy)
            self._seconds.update((row.index, seconds / len(rows)) for row in rows)

    def start(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._builders[row.index] = self._draft_config.start(row.prompt, self._sampled, self._stats)
        if (top_k := max((builder.top_k for builder in self._builders.values()), default=0)) > 1:
            tokens, probabilities = self._backend.top(torch.stack([row.checked.logits[0] for row in rows]), top_k)
            for index, row in enumerate(rows):
                row.checked = replace(row.checked, top=([tokens[index]], [probabilities[index]]))
        self.learn(rows)

    def learn(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if builder := self._builders.get(row.index):
                builder.conclude(
                    row.path, row.new[-1], row.checked.top, self._seconds.get(row.index), self._states(row)
                )

    def _states(self, row: Row) -> States | None:
        """The target's hidden states at the accepted nodes."""
        hidden_states, path = row.checked.hidden_states, row.path
        if not hidden_states:
            return None
        of_path = {
            layer: states[upload(path, states.device)] for layer, states in hidden_states.items() if self._needs.readers
        }
        positions = range(row.position + 1 - len(path), row.position + 1)
        span = HiddenSpan(row.state, row.state.length - len(path), of_path, row.new[-len(path) :], positions)
        newest = {layer: states[path[-1]] for layer, states in hidden_states.items()}
        return States(newest, self._weights, spec_tokens.outcome(row, self._needs.spec_token), span)

    def close(self, rows: Sequence[Row]) -> list[list[str | None]]:
        proposers = super().close(rows)
        for index, builder in self._builders.items():
            builder.close()
            proposers[index] = builder.proposers
        return proposers
