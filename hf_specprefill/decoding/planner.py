"""What goes into a step: how much of which prompts, and how large a tree for each request that is decoding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from time import perf_counter

import torch

from ..drafters.base import LOCK
from ..drafters.costs import MAX_NODES, CostCurve
from ..engine.chunks import PASS_SECONDS
from ..engine.engine import Engine
from ..models.layers import text_config
from ..tree import DraftTree
from .request import Request
from .self_drafts import SelfDrafts
from .tree_builder import TreeBuilder
from .tree_search import node_share, plan, plan_fixed, urgencies

_BESIDE_TREES, _SHORT = 0.04, 256  # seconds that each prompt adds to a pass for answers; a short one adds four times


class Planner:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._setup = engine, ""
        self._self_drafts: SelfDrafts | None = None
        self._curve: CostCurve | None = None  # by which the latest trees were planned
        self._planned_at, self._n_stalls = 0.0, 0

    def chunks(self, reading: Sequence[Request], others: Sequence[Request], has_trees: bool) -> dict[Request, int]:
        """How many tokens to read of each prompt. `others` are all requests whose prompts have yet to be read.

        Short prompts come first, but a prompt counts as half as long for every step that has passed it over.
        """
        shares = sum(4 if len(one.prefill.tokens) - one.prefill.n_reused <= _SHORT else 1 for one in reading)
        seconds = min(PASS_SECONDS, _BESIDE_TREES * shares) if has_trees else PASS_SECONDS
        started, chunks = [one.prefill for one in others if one.prefill.is_started], {}
        for request in sorted(reading, key=lambda one: one.prefill.n_unread >> one.n_skipped):
            prefill = request.prefill
            request.n_skipped += 1
            if (not prefill.is_started and any(map(prefill.waits_for, started))) or seconds < PASS_SECONDS / 20:
                continue
            if not prefill.is_started:
                prefill.start()
                started.append(prefill)
            chunks[request], used = self._engine.chunks.size(prefill.state.length, prefill.n_unread, seconds)
            request.n_skipped, seconds = 0, seconds - used
        return chunks

    def trees(self, requests: Sequence[Request], n_read: int) -> dict[Request, DraftTree]:
        """The trees for a pass that also reads `n_read` tokens of prompts."""
        self._planned_at, self._n_stalls, self._curve = perf_counter(), self._engine.backend.n_stalls, None
        by_size: dict[int | None, dict[Request, TreeBuilder]] = defaultdict(dict)
        for request in requests:
            if request.builder and request.drafts:
                by_size[request.drafts.tree_size][request] = request.builder
                # A pass with a spec token could not be replayed, so captured passes leave no position for one.
                positions_left = request.max_positions - 1 - request.position
                request.builder.positions_left = 0 if self._engine.captures else positions_left
        n_others = n_read + sum(request.builder is None for request in requests)
        for size in sorted(by_size, key=lambda size: size is None):
            self._grow(by_size[size], size, n_others)
            n_others += sum(len(builder.tree) for builder in by_size[size].values())
        return {one: one.builder.tree if one.builder else DraftTree(one.new[-1:]) for one in requests}

    def _grow(self, builders: Mapping[Request, TreeBuilder], size: int | None, n_others: int) -> None:
        """Give the trees a fixed `size`, or the sizes that pay in a pass which holds `n_others` tokens anyway."""
        rows, depths, first_stage = [*builders.values()], [request.max_depth for request in builders], None
        curve = self._cost_curve(builders, of_copy=False)
        with LOCK:
            weights = _weights(builders, node_share(len(rows), curve.relative()))
            costs = curve.for_planning() if size is None else []
        if copy := next((one.drafts.rounded_copy for one in builders if one.drafts and one.drafts.rounded_copy), None):
            self._self_drafts = self._self_drafts or SelfDrafts(copy)
            copy_curve = self._cost_curve(builders, of_copy=True)
            first_stage = partial(self._self_drafts.draft, builders, weights, curve, copy_curve)
        if size is not None:
            plan_fixed(rows, depths, size, first_stage)
        else:
            if padded_sizes := self._engine.padded_sizes(MAX_NODES):
                costs = [costs[padded] for padded in padded_sizes]
            if n_others := min(n_others, MAX_NODES // 4):
                # The trees pay for the time that they add, and for one pass over the weights.
                costs = [costs[min(n_others + n, MAX_NODES)] - costs[n_others] + 1 for n in range(len(costs))]
            plan(rows, depths, costs, weights=weights, first_stage=first_stage)
            self._curve = curve
        if first_stage and self._self_drafts:
            self._self_drafts.record(rows, curve)

    def _cost_curve(self, requests: Mapping[Request, TreeBuilder], *, of_copy: bool) -> CostCurve:
        """Curves are kept by drafters, because they include their work. The first request's serves for all."""
        first, engine = next(iter(requests)), self._engine
        assert first.drafts is not None
        if not self._setup:
            model, config = first.weights.model, text_config(engine.config)
            shape = f"{config.model_type} {config.num_hidden_layers}x{config.hidden_size} {model.dtype}"
            self._setup = f"{shape} on {model.device.type}, {engine.backend.name}, {torch.get_num_threads()} threads"
        context = max(request.state.length for request in requests)
        if of_copy:
            return first.drafts.drafter.cost_curve(f"the 4-bit copy of {self._setup}", context, 3)
        setup = f"{self._setup}, captured" if engine.captures else self._setup
        return first.drafts.drafter.cost_curve(setup, context, 5 if first.weights.device.type == "cpu" else 80)

    def record(self, trees: Mapping[Request, DraftTree], n_chunks: int) -> None:
        """The pass over the latest trees has just ended. Sources are throttled by its time, and curves learn it."""
        seconds, size = perf_counter() - self._planned_at, sum(map(len, trees.values()))
        of_copy = self._self_drafts.take_seconds() if self._self_drafts else 0.0
        is_timed = self._engine.backend.n_stalls == self._n_stalls
        for request in trees:
            is_throttled = is_timed and request.drafts is not None and request.drafts.tree_size is None
            request.seconds = seconds / (len(trees) + n_chunks) if is_throttled else None
        if self._curve is not None and is_timed and not n_chunks:
            if size <= MAX_NODES and (padded_sizes := self._engine.padded_sizes(MAX_NODES)):
                size = padded_sizes[size]
            with LOCK:
                self._curve.record(size, seconds - of_copy)


def _weights(requests: Mapping[Request, TreeBuilder], place: float) -> list[float]:
    """What a token is worth to each request. Only the rows of one batch wait for each other."""
    batches = defaultdict(list)
    for request in requests:
        batches[request.sampler].append(len(request.new))
    weights = {sampler: iter(urgencies(lengths, place)) for sampler, lengths in batches.items()}
    return [next(weights[request.sampler]) for request in requests]
