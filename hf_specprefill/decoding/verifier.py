"""Passes of the target: the prefill, then a tree for every row that needs one."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..models.families import max_positions
from ..drafters.base import LOCK, States
from ..drafters.costs import CostCurve
from ..drafters.weights import Weights
from ..kernels.packed import PackedModel
from ..tree import DraftTree
from .packing import Pass
from .planner import plan, plan_fixed, urgencies
from .row import Row
from .speculation import Speculation
from .stats import Stats

_RESERVED = 1024  # new tokens for which the cache has room from the start


class Verifier:
    def __init__(
        self,
        model: Any,
        packed: PackedModel,
        speculation: Speculation | None,
        stats: Stats,
        *,
        max_new_tokens: int,
        sampled: bool,
    ) -> None:
        self._packed, self._speculation, self._stats = packed, speculation, stats
        self.max_new_tokens, self._sampled = max_new_tokens, sampled
        self._top_k = 1
        self._weights = None if packed.taps is None else Weights(model, packed.backend)
        self._slot = None if speculation is None else speculation.drafter.needs.slot
        config = model.config
        self._window = max_positions(model) or sys.maxsize
        self._on_cpu = model.device.type == "cpu"
        shape = f"{config.model_type} {config.num_hidden_layers}x{config.hidden_size} {model.dtype}"
        self._setup = f"{shape} on {model.device.type}, {packed.backend.name}, {torch.get_num_threads()} threads"

    def prefill(self, rows: Sequence[Row], chunk_size: int | None) -> None:
        cache, longest = self._packed.cache, max(len(row.unread) for row in rows)
        cache.reserve(max(cache.lengths) + longest + min(self.max_new_tokens, _RESERVED))
        for start in range(0, longest, chunk_size or longest):
            own = slice(start, start + (chunk_size or longest))
            reading = [row for row in rows if start < len(row.unread)]
            batch = Pass()
            for row in reading:
                last = own.stop >= len(row.unread)
                slot = last and self._slot is not None and row.position + 1 < self._window
                batch.add_chain(row.index, cache.lengths[row.index], row.unread[own], row.positions[own], slot)
            self._run(batch, reading)
            for row in reading:
                cache.lengths[row.index] += len(row.unread[own])
        for row in rows:
            cache.lengths[row.index] -= 1  # the last prompt token is the root of a tree, kept like any other
        self._stats.prefilled_tokens = sum(len(row.unread) for row in rows)
        self._stats.target_passes = 1

    def verify(self, rows: Sequence[Row]) -> None:
        """Draft for these rows and run one pass over their trees."""
        speculation, cache = self._speculation, self._packed.cache
        with self._stats.timing("draft"):
            for row in rows:
                # Sources start only now, so that indexing the prompt does not delay the first token.
                if speculation is not None and row.drafting is None:
                    row.drafting = speculation.start(row.prompt, self._sampled, self._stats)
                    self._top_k = max(self._top_k, row.drafting.top_k)
                    row.top = self._packed.backend.top(row.logits, self._top_k)
                self.conclude(row)
            start = time.perf_counter()
            curve = None if speculation is None else self._plan(rows, speculation)

        with self._stats.timing("verify"):
            batch = Pass()
            for row in rows:
                tree = row.drafting.tree if row.drafting else DraftTree(row.new[-1:])
                # A slot lies one position past its node, where a table of positions may have ended.
                slots = row.drafting.slots if row.drafting and row.position + len(tree) < self._window else []
                batch.add_tree(row.index, cache.lengths[row.index], tree, row.position, slots)
            self._run(batch, rows)
        self._stats.target_passes += 1
        if curve is not None:
            seconds = time.perf_counter() - start
            with self._stats.timing("draft"), LOCK:
                curve.record(len(batch.tokens), seconds)
            for row in rows:
                row.seconds = seconds / len(rows)

    def _plan(self, rows: Sequence[Row], speculation: Speculation) -> CostCurve | None:
        """Grow the rows' trees. Returns the curve that chose their size, unless the caller fixed it."""
        draftings = [row.drafting for row in rows if row.drafting]
        depths = [self.max_new_tokens - len(row.new) - 1 for row in rows]
        # A draft must not step past a table of positions before plain decoding would have to.
        depths = [
            min(depth, self._window - 1 - row.position) if row.position < self._window else depth
            for row, depth in zip(rows, depths, strict=True)
        ]
        if speculation.tree_size is not None:
            for drafting, depth in zip(draftings, depths, strict=True):
                plan_fixed(drafting, depth, speculation.tree_size)
            return None
        curve = speculation.cost_curve(self._setup, max(self._packed.cache.lengths), self._on_cpu)
        with LOCK:
            costs = curve.for_planning()
        plan(draftings, depths, costs, worth=urgencies([len(row.new) for row in rows]))
        return curve

    def _run(self, batch: Pass, rows: Sequence[Row]) -> None:
        """Run a pass and give each row its share. This is where the host waits for the device."""
        taps = self._packed.taps
        if taps is not None and self._slot is not None and batch.slot_places:
            taps.inserted = batch.slot_places, self._slot
            self._stats.slots += len(batch.slot_places)
        wanted = None if len(batch.wanted) == len(batch.tokens) else batch.wanted
        logits = self._packed.run(batch.tokens, batch.positions, batch.segments, wanted)
        states = None if taps is None else taps.take()
        (tokens, probabilities), first = self._packed.backend.top(logits, self._top_k), 0
        for row, (tree, slots) in zip(rows, batch.trees, strict=True):
            own = slice(first, first + len(tree))
            row.receive(tree, logits[own], (tokens[own], probabilities[own]))
            if states is not None and self._weights is not None:
                places = {node: place for place, node in enumerate(slots, own.stop)}
                row.states = partial(_states_at, states, self._weights, self._slot, first, places)
            first = own.stop + len(slots)

    def conclude(self, row: Row) -> None:
        """Once a row has left its tree, keep the accepted path in the cache and let the drafters learn from it."""
        if row.concluded or row.walking:
            return
        row.concluded = True
        self._packed.keep(row.index, row.path)
        if row.drafting is not None:
            states = row.states and row.states(row.path[-1])
            row.drafting.conclude(row.path, row.new[-1], row.top, row.seconds, states)


def _states_at(
    states: dict[int, Tensor], weights: Weights, slot: Tensor | None, first: int, places: dict[int, int], node: int
) -> States:
    """A node's share of a pass's states. Its tree starts at `first`, and `places` says where nodes have slots."""

    def at(place: int) -> dict[int, Tensor]:
        return {layer: state[place] for layer, state in states.items()}

    return States(at(first + node), weights, (slot, at(places[node])) if slot is not None and node in places else None)
