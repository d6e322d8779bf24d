"""One row's drafting state: its sources, the tree they fill, and what is learned when the tree has been checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

from ..drafters.base import CONTEXT, LOCK, Context, Source, States, Verified
from ..drafters.mixture import Evidence, Mixture
from ..kernels.reference import Top
from ..tree import DraftTree
from .stats import Stats

_NEGLIGIBLE = 0.03  # of a step's time; a source that takes less is always asked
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

    def settle(self, seconds: float, tokens: int) -> None:
        """Close a step that took `seconds` and gave the row `tokens`."""
        if self.resting:
            self.resting -= 1
            return
        self.steps += 1
        if self.steps == 1:  # the first step pays for reading the prompt, which cannot be saved any more
            self.own_seconds = self.own_tokens = 0.0
            return
        self.all_seconds += seconds
        self.all_tokens += tokens
        if self.steps % _TRIAL:
            return
        if self.own_seconds > max(_NEGLIGIBLE, self.own_tokens / self.all_tokens) * self.all_seconds:
            self.resting, self.next_rest = self.next_rest, min(2 * self.next_rest, _LONGEST_REST)
        for name in ("own_seconds", "own_tokens", "all_seconds", "all_tokens"):
            setattr(self, name, getattr(self, name) / 2)


class Drafting:
    def __init__(
        self, sources: Sequence[Source], mixture: Mixture, prompt: Sequence[int], vocab_size: int, stats: Stats
    ) -> None:
        self._mixture, self.vocab_size, self._stats = mixture, vocab_size, stats
        self._ledgers: dict[str, Ledger] = {}
        for source in sources:
            name = source.name if source.name not in self._ledgers else f"{source.name}#{len(self._ledgers)}"
            self._ledgers[name] = Ledger(name, source)
        self._tail: Context = tuple(prompt[-CONTEXT:])
        self.top_k = min(max((source.top_k for source in sources), default=0), vocab_size)
        self.proposers: list[str | None] = []
        self.begin(0)

    def begin(self, max_depth: int) -> None:
        """Start a tree that may be `max_depth` drafts deep."""
        self.tree = DraftTree([*self._tail[-1:]])
        self.slots: list[int] = []
        """The nodes that get a slot after them."""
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
    def slot_gain(self) -> float:
        return max((ledger.source.slot_gain for ledger in self._asked), default=0.0)

    def expand(self, node: int) -> list[tuple[float, int]]:
        """(probability, token) of the possible children of a node, most likely first."""
        context = self._contexts[node]
        depth = len(context) - len(self._tail)
        if depth >= self._max_depth:
            return []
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
                    ledger.source.observe(Verified(self._contexts[: len(top[0])], *top, path[-1]))
                if states is not None:
                    ledger.source.read(states)
                ledger.source.extend(tokens)
                if seconds is not None:
                    ledger.settle(seconds, len(tokens))
        self.proposers += [*(self._credits[node] for node in path[1:]), None]
        self._tail = (*self._tail, *tokens)[-CONTEXT:]

    def close(self) -> None:
        with LOCK:
            for ledger in self._ledgers.values():
                ledger.source.close()
