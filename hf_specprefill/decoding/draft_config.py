"""How one call drafts: with which drafter and text, and at what size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..drafters.base import LOCK, Drafter, Source
from ..drafters.costs import CostCurve
from ..drafters.neural import NeuralSource
from ..drafters.ranker import DraftRanker
from ..drafters.target import Target
from ..engine.cache.prefixes import PrefixAccess
from .stats import Stats
from .tree_builder import TreeBuilder


@dataclass
class DraftConfig:
    drafter: Drafter
    target: Target
    tree_size: int | None = None
    shared_sources: Sequence[Source] = ()
    """Sources without a state, which serve all rows beside the drafter's."""
    prefixes: PrefixAccess | None = None

    def start(self, prompt: Sequence[int], sampled: bool, stats: Stats) -> TreeBuilder:
        sources = [*self.drafter.start(prompt, self.target), *self.shared_sources]
        for source in sources:
            if self.prefixes is not None and isinstance(source, Source):
                source.use_prefix_cache(self.prefixes)
        merged = [source for source in sources if not source.exclusive]
        fresh = DraftRanker(beside_head=len(merged) > 1 and any(isinstance(source, NeuralSource) for source in merged))
        ranker = self.drafter.rankers.setdefault("sampled" if sampled else "greedy", fresh)
        throttle_histories = (
            self.drafter.throttle_histories if self.tree_size is None else None
        )  # a fixed size rests no source
        return TreeBuilder(sources, ranker, prompt, self.target.vocab_size, stats, throttle_histories)

    def cost_curve(self, setup: str, context: int, on_cpu: bool, free_tokens: float = 5) -> CostCurve:
        """The curve of a model on a backend, which `setup` names, at about this context length."""
        key = f"{setup}, up to {1024 * 4 ** (((context // 1024).bit_length() + 1) // 2)} tokens"
        with LOCK:
            if key not in self.drafter.costs:
                self.drafter.costs[key] = CostCurve(free_tokens=free_tokens if on_cpu else 80)
            return self.drafter.costs[key]


def bound_target(drafter: Drafter, model: Any, tokenizer: Any = None) -> Target:
    """The model as the drafter knows it. A drafter binds on first use, and again when it meets another model."""
    target = drafter.target
    if target is None or target.config is not model.config or (tokenizer is not None and target.tokenizer is None):
        target = Target.of(model, tokenizer)
        drafter.bind(target)
    return target


class NoDrafter(Drafter):
    """Stands in when `draft_text` is the only thing to draft from."""

    def start(self, prompt: Sequence[int], target: Target) -> list[Source]:
        return []
