"""Where a tree gets spec tokens, such as OWL's [SPEC] token.

A spec token is a leaf that takes a node's room in the pass. It is of use only if the accepted path ends at its parent:
its hidden states then improve the drafts of the next pass by the `spec_token_gain` of a source.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..tree import SPEC_TOKEN
from .tree_builder import TreeBuilder


def add(rows: Sequence[TreeBuilder], costs: Sequence[float] | None, limit: int) -> None:
    """Add the best spec tokens to committed trees, up to `limit` nodes in all and while they pay by `costs`."""
    offers = sorted(
        ((*spec_token, index) for index, row in enumerate(rows) for spec_token in _values(row)), reverse=True
    )
    size, expected = sum(len(row.tree) for row in rows), sum(sum(row.probabilities) for row in rows)
    for value, node, index in offers[: limit - size]:
        if costs is not None and (expected + value) * costs[size] <= expected * costs[size + 1]:
            break
        rows[index].tree.add(node, SPEC_TOKEN)
        size, expected = size + 1, expected + (value if value < math.inf else 0.0)


def nodes_to_keep(row: TreeBuilder, size: int) -> int:
    """How many nodes a tree of a fixed size keeps, when spec tokens that are worth more replace the weakest."""
    count = len(row.tree)
    while size - count < count - 1 and (values := _values(row, count - 1)):
        if values[size - count][0] <= row.probabilities[count - 1]:
            break
        count -= 1
    return count


def _values(row: TreeBuilder, size: int | None = None) -> list[tuple[float, int]]:
    """(expected tokens, node) for a spec token after each of the first `size` nodes, the best first."""
    gain = max((source.spec_token_gain for source in row.sources), default=0.0)
    # A spec token lies one position past its node, where a table of positions may have ended.
    if not gain or len(row.tree) > row.positions_left:
        return []
    ends = row.probabilities[:size]
    for node in range(1, len(ends)):
        ends[row.tree.parents[node]] -= row.probabilities[node]
    return [(gain * max(ends[node], 1e-9), node) for node in sorted(range(len(ends)), key=lambda node: -ends[node])]
