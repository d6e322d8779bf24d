"""Growing the trees of one pass, and choosing how large they should be."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

from ..drafters.base import LOCK
from ..drafters.costs import MAX_NODES
from .drafting import Drafting

MAX_DRAFTS = 127  # for each row, when the size is chosen from cost
_HORIZONS = (1, 2, 3, 6, 16)  # cost curves have steps, so a node that does not pay alone may pay with the next few
_HOPE = 0.45  # a node's children are looked up only once a child this likely would be the next best node
# A row's weight falls by a factor of e for every `_URGENCY_SCALE` tokens that it is ahead, down to `_MIN_WEIGHT`.
_URGENCY_SCALE, _MIN_WEIGHT = 2.0, 0.3
_MARGIN = 1.01  # drafting must promise this much more than plain decoding


def urgencies(lengths: Sequence[int]) -> list[float]:
    """What a token is worth to each row of a batch, given how many they have, with a mean of 1.

    A batch lasts as long as its slowest row. A token for a row that is ahead saves only that row's place in one pass.
    """
    behind = [math.exp((min(lengths) - length) / _URGENCY_SCALE) for length in lengths]
    mean = sum(behind) / len(behind)
    return [_MIN_WEIGHT + (1 - _MIN_WEIGHT) * share / mean for share in behind]


def plan(
    rows: Sequence[Drafting],
    depths: Sequence[int],
    costs: Sequence[float],
    *,
    chain: bool = False,
    worth: Sequence[float] | None = None,
) -> None:
    """Give the rows the trees that promise the most tokens for their time. `costs[n]` is the time of n nodes in all.

    A node adds its path's probability to the expected number of tokens, so the best tree of each size is the
    likeliest nodes (as in OPT-Tree and EAGLE-2). They are taken in that order, across the rows.
    A `chain` has no branches. `worth` weighs the rows' tokens, with a mean of 1.
    """
    for row, depth in zip(rows, depths, strict=True):
        row.begin(depth)
    size, limit = len(rows), min(MAX_NODES, len(rows) * (1 + MAX_DRAFTS))
    if size >= limit:
        return
    expected, sizes = float(size), [1] * size
    best, best_sizes = _MARGIN * expected / costs[size], list(sizes)
    with LOCK:
        frontier = _Frontier(rows, chain, worth)
        while size < limit and (chance := frontier.best_chance()):
            if all(expected + more * chance <= best * costs[min(size + more, limit)] for more in _HORIZONS):
                break
            sizes[frontier.take()] += 1
            size, expected = size + 1, expected + chance
            if expected > best * costs[size]:
                best, best_sizes = expected / costs[size], list(sizes)
        for row, count in zip(rows, best_sizes, strict=True):
            row.commit(count)
    if not chain:
        _add_slots(rows, costs, limit)


def _add_slots(rows: Sequence[Drafting], costs: Sequence[float], limit: int) -> None:
    """Add the slots that pay. One takes a node's room, and is of use only if the accepted path ends at its node."""
    offers = sorted(((*slot, index) for index, row in enumerate(rows) for slot in _slot_values(row)), reverse=True)
    size, expected = sum(len(row.tree) for row in rows), sum(sum(row.chances) for row in rows)
    for value, node, index in offers[: limit - size]:
        if (expected + value) * costs[size] <= expected * costs[size + 1]:
            break
        rows[index].slots.append(node)
        size, expected = size + 1, expected + (value if value < math.inf else 0.0)


def _slot_values(row: Drafting, size: int | None = None) -> list[tuple[float, int]]:
    """(expected tokens, node) for a slot after each of the first `size` nodes, the best first."""
    if not (gain := row.slot_gain):
        return []
    ends = row.chances[:size]
    for node in range(1, len(ends)):
        ends[row.tree.parents[node]] -= row.chances[node]
    return [(gain * max(ends[node], 1e-9), node) for node in sorted(range(len(ends)), key=lambda node: -ends[node])]


def plan_fixed(row: Drafting, depth: int, size: int) -> None:
    """Give a row its `size` likeliest nodes, or as many as its sources offer. Slots take the place of the weakest."""
    row.begin(min(depth, size - 1))
    with LOCK:
        frontier = _Frontier([row])
        while len(row.tree) < size and frontier.best_chance():
            frontier.take()
        nodes = len(row.tree)
        while size - nodes < nodes - 1 and (values := _slot_values(row, nodes - 1)):
            if values[size - nodes][0] <= row.chances[nodes - 1]:
                break
            nodes -= 1
        row.commit(nodes)
    row.slots = [node for _, node in _slot_values(row)[: size - nodes]]


class _Frontier:
    """The nodes that could be added next: each node's likeliest child that is not in the tree yet."""

    def __init__(self, rows: Sequence[Drafting], chain: bool = False, worth: Sequence[float] | None = None) -> None:
        self._rows, self._chain, self._worth = rows, chain, worth or [1.0] * len(rows)
        # (-chance, row, parent, rank of the child, the parent's chance, its children or None if not asked for yet)
        self._heap: list[tuple[float, int, int, int, float, list[tuple[float, int]] | None]] = [
            (-weight, index, 0, 0, weight, None) for index, weight in enumerate(self._worth)
        ]
        heapq.heapify(self._heap)

    def _offer(self, row: int, parent: int, rank: int, reach: float, children: list[tuple[float, int]]) -> None:
        while rank < len(children) and not 0 <= children[rank][1] < self._rows[row].vocab_size:
            rank += 1
        if rank < len(children):
            heapq.heappush(self._heap, (-reach * children[rank][0], row, parent, rank, reach, children))

    def best_chance(self) -> float:
        """The probability that the next node would be accepted, times its row's worth; 0 if there is none."""
        while self._heap and self._heap[0][5] is None:
            _, row, node, _, reach, _ = heapq.heappop(self._heap)
            self._offer(row, node, 0, reach, self._rows[row].expand(node))
        return -self._heap[0][0] if self._heap else 0.0

    def take(self) -> int:
        """Add that node to its tree, and return the index of its row."""
        negative_chance, row, parent, rank, reach, children = heapq.heappop(self._heap)
        assert children is not None
        if not self._chain:
            self._offer(row, parent, rank + 1, reach, children)
        node = self._rows[row].add(parent, children[rank][1], -negative_chance / self._worth[row])
        heapq.heappush(self._heap, (negative_chance * _HOPE, row, node, 0, -negative_chance, None))
        return row
