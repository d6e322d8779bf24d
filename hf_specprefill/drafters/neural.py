"""The protocol for drafters whose guesses come from a network.

A table is asked about one node at a time, under a lock. A network costs about as much for many nodes as for one, so
the planner collects the nodes of all rows and gives them to a `Proposer` together, outside the lock. Each row's
`NeuralSource` keeps the answers, and hands them to the ranker as any source does.
"""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..kernels.reference import Top
from .base import Context, Guess, Source, States
from .weights import Weights

Path = tuple[int, ...]
"""The drafted tokens that lead to a node. The root, which is the newest real token, has none."""

# The ranker is linear in the root of what it is given, so it is given (1 + log(p) / LOG_RANGE)², and works on log(p).
_LOG_RANGE = 8.0
_DOUBTS = (0.04, 0.12, 0.25, 0.45)  # bounds on the probability of all other tokens, which tell kinds of guess apart


class Node(NamedTuple):
    source: Any
    """The `NeuralSource` of its row."""
    path: Path


class Proposer:
    """A network that is ready to draft. Rows, calls and threads share it, so a row's state belongs in its source."""

    width = 4
    """How many nodes of one row it is worth asking about at once."""

    def top(self, nodes: Sequence[Node]) -> Top:
        """The likeliest tokens after each node, with their probabilities.

        Either all the nodes are roots, or none is. A node's parent has been asked about earlier in the same tree.
        """
        raise NotImplementedError

    def propose(self, nodes: Sequence[Node]) -> None:
        for (source, path), tokens, probabilities in zip(nodes, *self.top(nodes), strict=True):
            likely = [p for p in probabilities if p > math.exp(-_LOG_RANGE)]
            kind = 10 * min(len(path), 3) + bisect(_DOUBTS, 1 - sum(likely))
            scaled = [(1 + math.log(p) / _LOG_RANGE) ** 2 for p in likely]
            source.guesses[path] = kind, tokens[: len(likely)], scaled


class NeuralSource(Source):
    """One row of a neural drafter, which drafts up to `depth` tokens and can read those below `vocab_size`.

    `proposer_for` is called without the lock. It gives every row the same proposer, or None if the network cannot run.
    """

    ranker_prior = "head"
    proposer: Proposer
    states: States
    """What the latest pass has shown it of the target."""
    newest: int

    def __init__(self, name: str, proposer_for: Callable[[Weights], Any], depth: int, vocab_size: int) -> None:
        self.name, self._proposer_for, self._depth, self._vocab_size = name, proposer_for, depth, vocab_size
        self.guesses: dict[Path, Guess] = {}
        self._has_states = self.is_ready = False

    def read(self, states: States) -> None:
        self.states, self._has_states = states, True

    def extend(self, tokens: Sequence[int]) -> None:
        self.newest, self.guesses, self.is_ready = tokens[-1], {}, False

    def sit_out(self) -> None:
        """Make no guesses for the next tree. Another source may call this from its own `prepare`."""
        self._has_states = False

    def prepare(self, max_depth: int) -> None:
        self.is_ready, self._has_states = self._has_states, False
        if self.is_ready and not hasattr(self, "proposer"):
            if (proposer := self._proposer_for(self.states.weights)) is None:
                self.is_ready = False
            else:
                self.proposer = proposer

    def can_propose(self, path: Path) -> bool:
        """Whether it has yet to guess after this path, and could do so now."""
        if not self.is_ready or path in self.guesses or len(path) >= self._depth:
            return False
        # A fine-tune may have added tokens.
        return (not path or path[:-1] in self.guesses) and (path[-1] if path else self.newest) < self._vocab_size

    def guess(self, context: Context, depth: int) -> Sequence[Guess]:
        path = context[len(context) - depth :]
        return [self.guesses[path]] if path in self.guesses else []
