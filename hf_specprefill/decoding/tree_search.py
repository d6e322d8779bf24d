"""Growing the trees of one pass, and choosing how large they should be."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from ..drafters.costs import MAX_NODES
from . import spec_tokens
from .tree_builder import TreeBuilder, propose

MAX_DRAFTS = 127  # for each row, when the size is chosen from cost
_HORIZONS = (1, 2, 3, 6, 16)  # cost curves have steps, so a node that does not pay alone may pay with the next few
_HOPE = 0.45  # a node's children are looked up only once a child this likely would be the next best node
_CONFIDENT = 0.7  # a network is asked about a node only if a child this likely would pay for the time
# A row's weight falls by a factor of e for every `_URGENCY_SCALE` tokens that it is ahead, down to `_MIN_WEIGHT`.
_URGENCY_SCALE, _MIN_WEIGHT = 2.0, 0.3
_MARGIN = 1.01  # drafting must promise this much more than plain decoding
_SATURATED = 0.85  # when one more node costs this share of what a row does, even a certain draft gains next to nothing


def urgencies(lengths: Sequence[int], place: float = 0.0) -> list[float]:
    """What a token is worth to each row of a batch, given how many they have, with a mean of 1.

    A batch lasts as long as its slowest row. A token for a row that is ahead saves only that row's place in one pass,
    and `place` is the `node_share` that this costs. The larger it is, the less is gained by saving whole passes.
    """
    behind = [math.exp((min(lengths) - length) / _URGENCY_SCALE) for length in lengths]
    mean = sum(behind) / len(behind)
    least = min(max(place, _MIN_WEIGHT), 1.0)
    return [least + (1 - least) * share / mean for share in behind]


def node_share(n_rows: int, costs: Sequence[float]) -> float:
    """What one more node costs, against what each row costs. It nears 1 once the rows alone keep the processor busy."""
    more = min(max(n_rows, 4), MAX_NODES - n_rows)
    return (costs[n_rows + more] - costs[n_rows]) / more / (costs[n_rows] / n_rows) if more > 0 else 1.0


def plan(
    rows: Sequence[TreeBuilder],
    depths: Sequence[int],
    costs: Sequence[float],
    *,
    weights: Sequence[float] | None = None,
    first_stage: Callable[[], float] | None = None,
) -> None:
    """Give the rows the trees that promise the most tokens for their time. `costs[n]` is the time of n nodes in all.

    `weights` weigh the rows' tokens, with a mean of 1. `first_stage` runs when the sources
    are ready to guess, and returns the time that it took, which the trees must pay for too.
    """
    is_full = len(rows) > 1 and node_share(len(rows), costs) > _SATURATED
    for row, depth in zip(rows, depths, strict=True):
        row.begin(0 if is_full else depth)
    if is_full:
        return
    if first_stage and (spent := first_stage()):
        costs = [cost + spent for cost in costs]
    for row, count in zip(rows, best_sizes(rows, costs, weights), strict=True):
        row.commit(count)
    spec_tokens.add(rows, costs, _limit(rows))


def _limit(rows: Sequence[TreeBuilder]) -> int:
    return min(MAX_NODES, len(rows) * (1 + MAX_DRAFTS))


def best_sizes(
    rows: Sequence[TreeBuilder], costs: Sequence[float], weights: Sequence[float] | None = None
) -> list[int]:
    """Grow the rows' trees from their roots, and return how many of each one's first nodes are worth checking.

    A node adds its path's probability to the expected number of tokens, so the best tree of each size is the
    likeliest nodes (as in OPT-Tree and EAGLE-2). They are taken in that order, across the rows.
    """
    size, limit = len(rows), _limit(rows)
    expected, sizes = float(size), [1] * size
    best, chosen = _MARGIN * expected / costs[size], list(sizes)
    frontier = _Frontier(rows, weights)
    while size < limit:
        floor = min([(best * costs[min(size + more, limit)] - expected) / more for more in _HORIZONS])
        if (probability := frontier.best_probability(floor)) <= max(floor, 0):
            break
        sizes[frontier.take()] += 1
        size, expected = size + 1, expected + probability
        if expected > best * costs[size]:
            best, chosen = expected / costs[size], list(sizes)
    return chosen


def plan_fixed(
    rows: Sequence[TreeBuilder], depths: Sequence[int], size: int, first_stage: Callable[[], float] | None = None
) -> None:
    """Give each row its `size` likeliest nodes, or as many as its sources offer."""
    for row, depth in zip(rows, depths, strict=True):
        row.begin(min(depth, size - 1))
    if first_stage:
        first_stage()
    frontier = _Frontier(rows, row_limit=size)
    while frontier.best_probability():
        frontier.take()
    for row in rows:
        row.commit(spec_tokens.nodes_to_keep(row, size))
        spec_tokens.add([row], None, size)


class _Frontier:
    """The nodes that could be added next: each node's likeliest child that is not in the tree yet."""

    def __init__(
        self,
        rows: Sequence[TreeBuilder],
        weights: Sequence[float] | None = None,
        row_limit: int = MAX_NODES,
    ) -> None:
        self._rows, self._weights, self._row_limit = rows, weights or [1.0] * len(rows), row_limit
        # (-probability, row, parent, rank of the child, the parent's probability, its children once asked for)
        self._heap: list[tuple[float, int, int, int, float, list[tuple[float, int]] | None]] = [
            (-weight, index, 0, 0, weight, None) for index, weight in enumerate(self._weights)
        ]
        heapq.heapify(self._heap)
        if roots := [(row, row.path_to(0), math.inf) for row in rows if row.neural]:
            propose(roots)

    def _offer(self, row: int, parent: int, rank: int, reach: float, children: list[tuple[float, int]]) -> None:
        while rank < len(children) and not 0 <= children[rank][1] < self._rows[row].vocab_size:
            rank += 1
        if rank < len(children):
            heapq.heappush(self._heap, (-reach * children[rank][0], row, parent, rank, reach, children))

    def best_probability(self, floor: float = 0.0) -> float:
        """The probability that the next node would be accepted, times its row's weight; 0 if there is none.

        A node whose probability is below `floor` would not be taken.
        """
        while self._heap:
            negative_probability, index, node, _, reach, children = self._heap[0]
            row = self._rows[index]
            if len(row.tree) >= self._row_limit:
                heapq.heappop(self._heap)
            elif children is not None:
                return -negative_probability
            else:
                if row.neural and (awaiting := row.awaiting(row.path_to(node), reach * _CONFIDENT - floor)):
                    self._propose(floor, max(source.proposer.width for _, source in awaiting))
                heapq.heappop(self._heap)
                self._offer(index, node, 0, reach, row.expand(node))
        return 0.0

    def _propose(self, floor: float, width: int) -> None:
        """Ask the networks about the next node, and about the likeliest others too, which cost them little more."""
        wishes = defaultdict(list)
        for negative_probability, index, node, rank, reach, children in self._heap:
            path = self._rows[index].path_to(node)
            if children is not None:
                reach, path = -negative_probability, (*path, children[rank][1])
            if self._rows[index].awaiting(path, gain := reach * _CONFIDENT - floor):
                wishes[index].append((gain, path))
        propose(
            (self._rows[index], path, gain)
            for index, of_row in wishes.items()
            for gain, path in heapq.nlargest(width, of_row)
        )

    def take(self) -> int:
        """Add that node to its tree, and return the index of its row."""
        negative_probability, row, parent, rank, reach, children = heapq.heappop(self._heap)
        assert children is not None
        self._offer(row, parent, rank + 1, reach, children)
        node = self._rows[row].add(parent, children[rank][1], -negative_probability / self._weights[row])
        hope = 1.0 if self._rows[row].is_overruled(node) else _HOPE
        heapq.heappush(self._heap, (negative_probability * hope, row, node, 0, -negative_probability, None))
        return row
