"""How one call drafts: with which drafter and text, and at what size."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..drafters.base import LOCK, Drafter, Needs, Source
from ..drafters.neural import NeuralSource
from ..drafters.ranker import DraftRanker
from ..drafters.self_draft import SelfSource
from ..drafters.target import Target
from ..drafters.throttle_history import ThrottleHistory
from ..engine.cache.prefixes import PrefixAccess
from ..engine.runners.draft_copy import Q4DraftRunner
from .stats import Stats
from .tree_builder import TreeBuilder


@dataclass
class DraftConfig:
    drafter: Drafter
    target: Target
    tree_size: int | None = None
    extra_sources: Sequence[Callable[[], Source]] = ()
    """Each gives a row a source of this call, beside the drafter's."""
    prefixes: PrefixAccess = lambda: None
    rounded_copy: Q4DraftRunner | None = None

    @cached_property
    def needs(self) -> Needs:
        return self.drafter.needs

    @cached_property
    def _learned(self) -> tuple[dict[str, DraftRanker], dict[str, ThrottleHistory]]:
        """What the drafter learns of its sources. A private call learns in a copy, which ends with it."""
        with LOCK:
            learned = self.drafter.rankers, self.drafter.throttle_histories
            return copy.deepcopy(learned) if self.drafter.is_private else learned

    def paused_readers(self, n_tokens: int) -> set[str]:
        """The sources that would read a prompt of this length, but have not been paying for their time."""
        histories = self._learned[1] if self.tree_size is None else {}
        return {name for name in self.needs.readers if name in histories and histories[name].keeps_out(n_tokens)}

    def start(self, prompt: Sequence[int], sampled: bool, stats: Stats, excluded: Collection[str] = ()) -> TreeBuilder:
        sources = [*self.drafter.start(prompt, self.target), *(start() for start in self.extra_sources)]
        rankers, histories = self._learned
        for source in sources:
            source.use_prefix_cache(self.prefixes)
            if isinstance(source, SelfSource) and self.drafter.is_private:
                source.calibration = copy.copy(source.calibration)
        merged = [source for source in sources if not source.exclusive]
        fresh = DraftRanker(beside_head=len(merged) > 1 and any(isinstance(source, NeuralSource) for source in merged))
        ranker = rankers.setdefault("sampled" if sampled else "greedy", fresh)
        histories = histories if self.tree_size is None else {}  # a fixed size pauses no source
        return TreeBuilder(sources, ranker, prompt, self.target.vocab_size, stats, histories, excluded)
