"""One row's drafting state: its sources, the tree they fill, and what is learned when the tree has been checked."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from time import perf_counter

from ..drafters.base import CONTEXT, LOCK, Context, Source, States, Verified
from ..drafters.mixture import Evidence, Mixture
from ..drafters.neural import NeuralSource, Node, Path, Proposer
from ..kernels.reference import Top
from ..tree import DraftTree
from .stats import Stats

_NEGLIGIBLE = 0.03  # of a step's time; a source that takes less is always asked
_BAD_LUCK = 0.35  # of a step's time; a cheap source may lose so much in a few steps without being useless
_TRIAL, _FIRST_REST, _LONGEST_REST = 6, 24, 256  # steps


@dataclass
class Ledger:
    """Whether a source pays for its time. One that does not is rested, each time for longer."""

    name: str
    source: Source
    resting: int = 0
    next_rest: int = _FIRST_REST
    steps: int = 0
    own_seconds: float = 0.0
    own_tokens: float = 0.0
    all_seconds: float = 0.0
    all_tokens: float = 0.0
    proposal_seconds: float = 0.0
    """What the latest proposal below a root cost the row. It fades, so that one stall does not end all proposals."""

    @property
    def proposal_price(self) -> float:
        """The tokens that the row would gain in the time of one more proposal."""
        return self.proposal_seconds * self.all_tokens / self.all_seconds if self.all_seconds else 0.0

    def settle(self, seconds: float, tokens: int) -> None:
        """Close a step that took `seconds` and gave the row `tokens`."""
        if self.resting:
            self.resting -= 1
            return
        self.steps += 1
        self.proposal_seconds *= 0.9
        if self.steps == 1:  # the first step pays for reading the text so far, which cannot be saved any more
            self.own_seconds = self.own_tokens = self.all_seconds = self.all_tokens = 0.0
            return
        self.all_seconds += seconds
        self.all_tokens += tokens
        if self.steps % _TRIAL:
            return
        lost = self.own_seconds - self.own_tokens / self.all_tokens * self.all_seconds
        if self.own_seconds > _NEGLIGIBLE * self.all_seconds and lost > _BAD_LUCK * seconds:
            self.resting, self.next_rest, self.steps = self.next_rest, min(2 * self.next_rest, _LONGEST_REST), 0
        for name in ("own_seconds", "own_tokens", "all_seconds", "all_tokens"):
            setattr(self, name, getattr(self, name) / 2)


class Drafting:
    def __init__(
        self, sources: Sequence[Source], mixture: Mixture, prompt: Sequence[int], vocab_size: int, stats: Stats
    ) -> None:
        self._mixture, self.vocab_size, self._stats = mixture, vocab_size, stats
        self._ledgers: dict[str, Ledger] = {}
        self.neural: list[tuple[Ledger, NeuralSource]] = []
        for source in sources:
            name = source.name if source.name not in self._ledgers else f"{source.name}#{len(self._ledgers)}"
            ledger = self._ledgers[name] = Ledger(name, source)
            with LOCK:
                mixture.introduce(name, getattr(source, "mixture_prior", None) or source.name)
            if isinstance(source, NeuralSource):
                source.is_batched = True
                self.neural.append((ledger, source))
        self.positions_left = sys.maxsize
        """How many positions the model has after that of the newest token."""
        self._tail: Context = tuple(prompt[-CONTEXT:])
        self.top_k = min(max((source.top_k for source in sources), default=0), vocab_size)
        self.proposers: list[str | None] = []
        self.begin(0)

    def begin(self, max_depth: int) -> None:
        """Start a tree that may be `max_depth` drafts deep."""
        self.tree = DraftTree([*self._tail[-1:]])
        self.chances = [1.0]
        """The probability that each node is accepted."""
        self._max_depth = max_depth
        self._contexts = [self._tail]
        self._expansions: dict[int, tuple[Evidence, list[tuple[float, int]]]] = {}
        self._credits = [""]
        self._asked = [ledger for ledger in self._ledgers.values() if max_depth > 0 and not ledger.resting]
        for ledger in self._asked:
            start = perf_counter()
            ledger.source.prepare(max_depth)
            ledger.own_seconds += perf_counter() - start

    @property
    def sources(self) -> list[Source]:
        """Those that take part in this tree."""
        sources = (ledger.source for ledger in self._asked)
        return [source for source in sources if not isinstance(source, NeuralSource) or source.is_ready]

    def path_to(self, node: int) -> Path:
        return self._contexts[node][len(self._tail) :]

    def awaiting(self, path: Path, gain: float) -> list[tuple[Ledger, NeuralSource]]:
        """The neural sources that have yet to guess after `path`, if `gain` tokens are worth their time."""
        return [
            (ledger, source)
            for ledger, source in self.neural
            if len(path) < self._max_depth
            and not ledger.resting
            and gain > ledger.proposal_price
            and source.can_propose(path)
        ]

    def expand(self, node: int) -> list[tuple[float, int]]:
        """(probability, token) of the possible children of a node, most likely first."""
        context = self._contexts[node]
        depth = len(context) - len(self._tail)
        if depth >= self._max_depth:
            return []
        with LOCK:
            evidence, start = [], perf_counter()
            for ledger in self._asked:
                if guesses := ledger.source.guess(context, depth):
                    evidence.append((ledger.name, guesses))
                end = perf_counter()
                ledger.own_seconds += end - start
                start = end
            ranked = self._mixture.rank(evidence)
        self._expansions[node] = evidence, ranked
        return ranked

    def add(self, parent: int, token: int, chance: float) -> int:
        self.chances.append(chance)
        self._contexts.append((*self._contexts[parent], token))
        return self.tree.add(parent, token)

    def commit(self, size: int) -> None:
        """Send the first `size` nodes to the target."""
        self.tree.truncate(size)
        del self._contexts[size:], self.chances[size:]
        with LOCK:
            for parent, token in zip(self.tree.parents[1:], self.tree.tokens[1:], strict=True):
                self._credits.append(self._mixture.credit(self._expansions[parent][0], token))
                self._stats.count(self._credits[-1], drafted=1)

    def conclude(
        self,
        path: Sequence[int],
        last: int,
        top: Top | None,
        seconds: float | None,
        states: States | None = None,
    ) -> None:
        """Learn that the target followed `path` and then chose `last`. Without `seconds`, no source is rested."""
        tokens = [*(self.tree.tokens[node] for node in path[1:]), last]
        with LOCK:
            for node, token in zip(path, tokens, strict=True):
                if node in self._expansions:
                    self._mixture.learn(*self._expansions[node], token)
            for node in path[1:]:
                self._stats.count(self._credits[node], accepted=1)
                self._ledgers[self._credits[node]].own_tokens += 1
            for ledger in self._ledgers.values():
                if top is not None and ledger.source.top_k:
                    size = min(len(self._contexts), len(top[0]))
                    ledger.source.observe(Verified(self._contexts[:size], top[0][:size], top[1][:size], path[-1]))
                if states is not None:
                    ledger.source.read(states)
                ledger.source.extend(tokens)
                if seconds is not None:
                    ledger.settle(seconds, len(tokens))
        self.proposers += [*(self._credits[node] for node in path[1:]), None]
        self._tail = (*self._tail, *tokens)[-CONTEXT:]

    def close(self) -> None:
        for ledger in self._ledgers.values():
            with nullcontext() if isinstance(ledger.source, NeuralSource) else LOCK:
                ledger.source.close()


def propose(wishes: Iterable[tuple[Drafting, Path, float]]) -> None:
    """Let each neural drafter guess after these paths, in one batch for all rows. Each has a hoped-for gain."""
    batches: dict[Proposer, list[tuple[Ledger, Node]]] = defaultdict(list)
    for row, path, gain in wishes:
        for ledger, source in row.awaiting(path, gain):
            batches[source.proposer].append((ledger, Node(source, path)))
    for proposer, batch in batches.items():
        start = perf_counter()
        proposer.propose([node for _, node in batch])
        ledgers = {id(ledger): ledger for ledger, _ in batch}.values()
        share = (perf_counter() - start) / len(ledgers)
        for ledger in ledgers:
            ledger.own_seconds += share
            if batch[0][1].path:
                ledger.proposal_seconds = share
