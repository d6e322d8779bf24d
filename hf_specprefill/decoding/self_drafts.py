"""Drafting in two stages: the drafters draft for a 4-bit copy of the target, and the copy drafts for the target.

Before each pass of the target, the copy decodes on from the newest token for as long as that pays, checking small trees
as the target does. Its chain, the runners-up beside it and the other drafters' guesses beyond it then compete for the
target's tree. The copy reads the target's own keys and values, so it needs no prefill, and its errors do not add up
from one pass of the target to the next.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

from torch import Tensor

from ..drafters.base import LOCK
from ..drafters.costs import MAX_NODES, CostCurve
from ..drafters.neural import Path
from ..drafters.self_draft import SelfSource
from ..engine.cache.state import SequenceState
from ..engine.passes import Pass
from ..engine.runners.draft_copy import Q4DraftRunner
from ..kernels.reference import Top
from .request import Request
from .sampler import N_CANDIDATES, as_scores
from .throttle import Throttle
from .tree_builder import TreeBuilder
from .tree_search import best_sizes

_LONGEST_CHAIN = 32
_AGREEMENT = 0.94  # how often the copy's next token is expected to be the target's
_UNLIKELY = 0.03  # a node beside the copy's chain is ranked only if it has this probability of being reached
_MEMORY = 0.85  # of the running means, from one step to the next

# Starting values of what is learned while requests run.
_COST_SHARE = 0.32  # the time of the copy's one-token pass against the target's
_TOKENS_PER_PASS = 1.4  # what one pass of the copy adds to its chain
_SPEED = 2.0  # the tokens that are gained in the time of the target's one-token pass


@dataclass(eq=False)
class _Chain:
    """What the copy has decoded for one row since the target's last pass."""

    request: Request
    builder: TreeBuilder
    throttle: Throttle
    source: SelfSource
    weight: float
    path: Path = ()
    reach: float = 1.0
    """The probability that the target accepts the whole path."""
    state: SequenceState | None = None


class SelfDrafts:
    """The copy's part in planning. Times are in units of the target's one-token pass."""

    def __init__(self, copy: Q4DraftRunner) -> None:
        self._copy = copy
        self._cost_share, self._tokens_per_pass = _COST_SHARE, _TOKENS_PER_PASS
        self._n_planned = 3  # the passes over which `_tokens_per_pass` is a mean; its starting value counts for three
        self._tokens = self._time = 0.0
        self._spent = 0.0  # by the copy in this step, according to its cost curve
        self._seconds = 0.0  # the same on the clock

    def draft(
        self,
        builders: Mapping[Request, TreeBuilder],
        weights: Sequence[float],
        target_curve: CostCurve,
        copy_curve: CostCurve,
    ) -> float:
        """Run the copy for rows whose trees have just begun, and leave them at their roots. Returns the time spent."""
        start = perf_counter()
        chains = [
            _Chain(request, builder, *found, weight)
            for (request, builder), weight in zip(builders.items(), weights, strict=True)
            if (found := builder.asked(SelfSource))
        ]
        self._cost_share += 0.02 * (_COST_SHARE - self._cost_share)  # so that a copy that seemed slow is tried again
        while going := self._worth_a_pass(chains, len(builders), target_curve, copy_curve):
            self._run(going, target_curve, copy_curve)
        for chain in chains:
            chain.builder.restart(())
        self._seconds = perf_counter() - start
        for chain in chains:
            chain.throttle.own_seconds += self._seconds / len(chains)
        return self._spent

    def record(self, builders: Sequence[TreeBuilder], target_curve: CostCurve) -> None:
        """The target is about to check these trees. What they promise sets the price of time in the next steps."""
        with LOCK:
            cost = target_curve.relative()[min(sum(len(builder.tree) for builder in builders), MAX_NODES)]
        self._tokens = _MEMORY * self._tokens + sum(sum(builder.probabilities) for builder in builders)
        self._time = _MEMORY * self._time + cost + self._spent
        self._spent = 0.0

    def take_seconds(self) -> float:
        """The time on the clock that the copy has taken since this was last asked."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _worth_a_pass(
        self, chains: Sequence[_Chain], n_rows: int, target_curve: CostCurve, copy_curve: CostCurve
    ) -> list[_Chain]:
        """The chains for which one more pass of the copy pays, each with a tree at its end.

        A pass is credited with the mean number of tokens that a pass adds, and not with what its own tree promises,
        because the target could check that tree without the copy. What is new is the copy's next token, and the guesses
        that will follow it. Those tokens count as far as the target is likely to reach them. They must outweigh what
        decoding at its mean speed would gain in the time of the copy's pass, and of their nodes in the target's.
        """
        with LOCK:
            target_costs, copy_costs = target_curve.relative(), copy_curve.relative()
            planned_costs = copy_curve.for_planning()
        speed = (self._tokens + _SPEED) / (self._time + 1)
        n_certain = n_rows + sum(len(chain.path) for chain in chains)

        def gain(chain: _Chain, n_guesses: int) -> float:
            size = min(n_certain + n_guesses, MAX_NODES - 4)
            node_cost = (target_costs[size + 4] - target_costs[size]) / 4
            return self._tokens_per_pass * (chain.weight * chain.reach * _AGREEMENT - speed * node_cost)

        def pays(going: Sequence[_Chain], n_nodes: int) -> bool:
            gains = sum(gain(chain, n_nodes - len(going)) for chain in going)
            return n_nodes < MAX_NODES and gains > speed * self._cost_share * copy_costs[n_nodes]

        going = [chain for chain in chains if gain(chain, 0) > 0 and self._can_grow(chain)]
        if not pays(going, len(going)):
            return []
        for chain in going:
            chain.builder.restart(chain.path)
        sizes = best_sizes([chain.builder for chain in going], planned_costs)
        for chain, size in zip(going, sizes, strict=True):
            chain.builder.cut(size)
        expected = sum(sum(chain.builder.probabilities) for chain in going)
        speed = max(speed, expected / target_costs[sum(sizes)])  # the target could check these trees itself
        self._n_planned = min(self._n_planned + 1, 20)
        self._tokens_per_pass += (expected / len(going) - self._tokens_per_pass) / self._n_planned
        return going if pays(going, sum(sizes)) else []

    def _can_grow(self, chain: _Chain) -> bool:
        has_ended = bool(chain.path) and chain.path[-1] in chain.request.ends
        return not has_ended and len(chain.path) < min(_LONGEST_CHAIN, chain.builder.max_depth)

    def _run(self, chains: Sequence[_Chain], target_curve: CostCurve, copy_curve: CostCurve) -> None:
        start, batch, shares = perf_counter(), Pass(), []
        for chain in chains:
            if chain.state is None:
                chain.state = chain.request.state.borrow(_LONGEST_CHAIN + len(chain.builder.tree))
            shares.append(batch.add_tree(chain.state, chain.builder.tree, chain.request.position + len(chain.path)))
        logits = self._copy.logits(batch)
        tokens, probabilities = self._copy.backend.top(logits, min(N_CANDIDATES, logits.shape[1]))
        with LOCK:
            copy_curve.record(len(batch.tokens), perf_counter() - start)
            self._cost_share = copy_curve.share_of(target_curve) or self._cost_share
            self._spent += self._cost_share * copy_curve.relative()[len(batch.tokens)]
        for chain, share in zip(chains, shares, strict=True):
            self._walk(chain, logits[share], (tokens[share], probabilities[share]))

    def _walk(self, chain: _Chain, logits: Tensor, top: Top) -> None:
        """Rank the children of the nodes that the target may reach, and follow the copy's choices down its tree."""
        request, builder, tree, accepted = chain.request, chain.builder, chain.builder.tree, list[int]()
        probabilities, next_node = {0: chain.reach}, 0
        for node in range(len(tree)):
            if node != next_node and probabilities.get(node, 0.0) < _UNLIKELY:
                continue
            path = builder.path_to(node)
            if request.sampler.is_plain:
                scores = as_scores(top[0][node], top[1][node])
            else:
                scores = request.sampler.preview(request.row, [*request.new, *path], logits[node], self._copy.backend)
            if not scores[0]:  # the copy has overflowed
                chain.reach = 0.0
                break
            ranked = chain.source.rank(path, *scores)
            builder.overrule(path, ranked, chain.throttle.name)
            # A token that is not in the tree leads to the root, which has been visited already.
            probabilities |= {tree.child(node, token) or 0: probabilities[node] * p for p, token in ranked}
            if node == next_node:
                accepted.append(node)
                chain.path, chain.reach = (*path, ranked[0][1]), chain.reach * ranked[0][0]
                next_node = tree.child(node, ranked[0][1]) or 0
        if accepted and chain.state is not None:
            chain.state.commit(accepted)
            builder.credit_for_copy(accepted)
