"""One request's draft sources, the tree that they fill, and what is learned when the tree has been checked."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from time import perf_counter
from typing import TypeVar

from ..drafters.base import CONTEXT, LOCK, Context, Source, States, Verified
from ..drafters.neural import NeuralSource, Node, Path, Proposer
from ..drafters.ranker import DraftRanker, Evidence, Ranked
from ..drafters.throttle_history import ThrottleHistory
from ..kernels.reference import Top
from ..tree import DraftTree
from .stats import Stats
from .throttle import Throttle

S = TypeVar("S", bound=Source)

_COPY_CREDIT = 0.5  # tokens; a draft that the 4-bit copy accepts saves one of its passes, and not one of the target's


class TreeBuilder:
    def __init__(
        self,
        sources: Sequence[Source],
        ranker: DraftRanker,
        prompt: Sequence[int],
        vocab_size: int,
        stats: Stats,
        histories: dict[str, ThrottleHistory] | None = None,
        excluded: Collection[str] = (),
    ) -> None:
        """`histories` are those that the sources have from other requests. `excluded` sources are never asked."""
        histories = {} if histories is None else histories
        self._ranker, self.vocab_size, self._stats = ranker, vocab_size, stats
        self._throttles: dict[str, Throttle] = {}
        self.neural: list[tuple[Throttle, NeuralSource]] = []
        for source in sources:
            name = source.name if source.name not in self._throttles else f"{source.name}#{len(self._throttles)}"
            history = histories.setdefault(name, ThrottleHistory())
            throttle = self._throttles[name] = Throttle(name, source, history, len(prompt), source.name in excluded)
            with LOCK:
                ranker.introduce(name, source.ranker_prior or source.name)
            if isinstance(source, NeuralSource):
                self.neural.append((throttle, source))
        self.positions_left = sys.maxsize
        """How many positions the model has after that of the newest token."""
        self._tail: Context = tuple(prompt[-CONTEXT:])
        self.top_k = min(max((source.top_k for source in sources), default=0), vocab_size)
        self.proposers: list[str | None] = []
        """For each new token, the source that drafted it, or None if the token ended a pass."""
        self._is_prepared = False
        self.begin(0)

    def begin(self, max_depth: int) -> None:
        """Start a tree that may be `max_depth` drafts deep. Sources prepare once, however often it is started."""
        self.max_depth = max_depth
        self._overruled: dict[Path, tuple[Ranked, str]] = {}
        self.restart(())
        self._asked = [throttle for throttle in self._throttles.values() if max_depth > 0 and not throttle.paused]
        for throttle in () if self._is_prepared else self._asked:
            start = perf_counter()
            throttle.source.prepare(max_depth)
            throttle.own_seconds += perf_counter() - start
        self._is_prepared |= bool(self._asked)

    def restart(self, path: Path) -> None:
        """Empty the tree, and put its root at the end of a drafted path. The target's tree has the empty path."""
        self._contexts = [(*self._tail, *path)]
        self.tree = DraftTree([*self._contexts[0][-1:]])
        self.probabilities = [1.0]
        """The probability that each node is accepted."""
        self._expansions: dict[int, tuple[Evidence, Ranked]] = {}
        self._credits = [""]

    def overrule(self, path: Path, ranked: Ranked, name: str) -> None:
        """Until the next pass, let one source's ranking of the tokens after `path` replace the ranker's."""
        self._overruled[path] = ranked, name

    def is_overruled(self, node: int) -> bool:
        return bool(self._overruled) and self.path_to(node) in self._overruled

    def asked(self, kind: type[S]) -> tuple[Throttle, S] | None:
        """The first source of a class that takes part in this tree."""
        return next(((one, one.source) for one in self._asked if isinstance(one.source, kind)), None)

    @property
    def sources(self) -> list[Source]:
        """Those that take part in this tree."""
        sources = (throttle.source for throttle in self._asked)
        return [source for source in sources if not isinstance(source, NeuralSource) or source.is_ready]

    def path_to(self, node: int) -> Path:
        return self._contexts[node][len(self._tail) :]

    def awaiting(self, path: Path, gain: float) -> list[tuple[Throttle, NeuralSource]]:
        """The neural sources that have yet to guess after `path`, if `gain` tokens are worth their time."""
        return [
            (throttle, source)
            for throttle, source in self.neural
            if len(path) < self.max_depth
            and path not in self._overruled
            and not throttle.paused
            and gain > throttle.proposal_price
            and source.can_propose(path)
        ]

    def expand(self, node: int) -> Ranked:
        """(probability, token) of the possible children of a node, most likely first."""
        context = self._contexts[node]
        depth = len(context) - len(self._tail)
        if depth >= self.max_depth:
            return []
        with LOCK:
            evidence, start = [], perf_counter()
            for throttle in self._asked:
                if guesses := throttle.source.guess(context, depth):
                    evidence.append((throttle.name, guesses))
                    if throttle.source.is_certain:
                        self.overrule(self.path_to(node), [(guesses[0][2][0], guesses[0][1][0])], throttle.name)
                end = perf_counter()
                throttle.own_seconds += end - start
                start = end
            ranked = self._ranker.rank(evidence)
        self._expansions[node] = evidence, ranked
        return self._overruled[self.path_to(node)][0] if self.is_overruled(node) else ranked

    def add(self, parent: int, token: int, probability: float) -> int:
        self.probabilities.append(probability)
        self._contexts.append((*self._contexts[parent], token))
        return self.tree.add(parent, token)

    def cut(self, size: int) -> None:
        """Keep the first `size` nodes."""
        self.tree.truncate(size)
        del self._contexts[size:], self.probabilities[size:]

    def commit(self, size: int) -> None:
        """Send the first `size` nodes to the target."""
        self.cut(size)
        with LOCK:
            for node in range(1, len(self.tree)):
                parent = self.tree.parents[node]
                is_overruled = self.is_overruled(parent)
                self._credits.append(self._overruled[self.path_to(parent)][1] if is_overruled else self._credit(node))
                self._stats.count(self._credits[-1], drafted=1)

    def _credit(self, node: int) -> str:
        """The source whose guess did most for a node."""
        return self._ranker.credit(self._expansions[self.tree.parents[node]][0], self.tree.tokens[node])

    def credit_for_copy(self, path: Sequence[int]) -> None:
        """The 4-bit copy has checked this tree and followed `path`."""
        with LOCK:
            for node in path[1:]:
                self._throttles[self._credit(node)].own_tokens += _COPY_CREDIT

    def conclude(
        self,
        path: Sequence[int],
        last: int,
        top: Top | None,
        seconds: float | None,
        states: States | None = None,
    ) -> None:
        """Learn that the target followed `path` and then chose `last`. Without `seconds`, no source is paused."""
        tokens = [*(self.tree.tokens[node] for node in path[1:]), last]
        with LOCK:
            for node, token in zip(path, tokens, strict=True):
                if node in self._expansions:
                    self._ranker.learn(*self._expansions[node], token)
            for node in path[1:]:
                self._throttles[self._credits[node]].own_tokens += 1
            for throttle in self._throttles.values():
                if top is not None and throttle.source.top_k:
                    size = min(len(self._contexts), len(top[0]))
                    throttle.source.observe(Verified(self._contexts[:size], top[0][:size], top[1][:size], path[-1]))
                if states is not None and not throttle.is_idle:
                    throttle.source.read(states)
                throttle.source.extend(tokens)
                throttle.settle(seconds, len(tokens))
        self.proposers += [*(self._credits[node] for node in path[1:]), None]
        self._tail, self._is_prepared = (*self._tail, *tokens)[-CONTEXT:], False

    def close(self) -> None:
        for throttle in self._throttles.values():
            with nullcontext() if isinstance(throttle.source, NeuralSource) else LOCK:
                throttle.source.close()


def propose(wishes: Iterable[tuple[TreeBuilder, Path, float]]) -> None:
    """Let each neural drafter guess after these paths, in one batch for all rows. Each has a hoped-for gain.

    A proposer takes the roots apart from the other nodes.
    """
    batches: dict[tuple[Proposer, bool], list[tuple[Throttle, Node]]] = defaultdict(list)
    for row, path, gain in wishes:
        for throttle, source in row.awaiting(path, gain):
            batches[source.proposer, not path].append((throttle, Node(source, path)))
    for (proposer, are_roots), batch in batches.items():
        start = perf_counter()
        proposer.propose([node for _, node in batch])
        throttles = {id(throttle): throttle for throttle, _ in batch}.values()
        share = (perf_counter() - start) / len(throttles)
        for throttle in throttles:
            throttle.own_seconds += share
            if not are_roots:
                throttle.proposal_seconds = share
