"""Where a tree gets slots, such as OWL's [SPEC] token, and what comes of them.

A slot is a leaf that takes a node's room in the pass. It is of use only if the accepted path ends at its parent: its
hidden states then improve the drafts of the next pass by the `slot_gain` of a source.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from ..tree import SLOT
from .drafting import Drafting
from .row import Row


def add(rows: Sequence[Drafting], costs: Sequence[float] | None, limit: int) -> None:
    """Add the best slots to committed trees, up to `limit` nodes in all and for as long as they pay by `costs`."""
    offers = sorted(((*slot, index) for index, row in enumerate(rows) for slot in _values(row)), reverse=True)
    size, expected = sum(len(row.tree) for row in rows), sum(sum(row.chances) for row in rows)
    for value, node, index in offers[: limit - size]:
        if costs is not None and (expected + value) * costs[size] <= expected * costs[size + 1]:
            break
        rows[index].tree.add(node, SLOT)
        size, expected = size + 1, expected + (value if value < math.inf else 0.0)


def nodes_to_keep(row: Drafting, size: int) -> int:
    """How many nodes a tree of a fixed size keeps, when slots that are worth more take the place of the weakest."""
    count = len(row.tree)
    while size - count < count - 1 and (values := _values(row, count - 1)):
        if values[size - count][0] <= row.chances[count - 1]:
            break
        count -= 1
    return count


def _values(row: Drafting, size: int | None = None) -> list[tuple[float, int]]:
    """(expected tokens, node) for a slot after each of the first `size` nodes, the best first."""
    gain = max((source.slot_gain for source in row.sources), default=0.0)
    # A slot lies one position past its node, where a table of positions may have ended.
    if not gain or len(row.tree) > row.positions_left:
        return []
    ends = row.chances[:size]
    for node in range(1, len(ends)):
        ends[row.tree.parents[node]] -= row.chances[node]
    return [(gain * max(ends[node], 1e-9), node) for node in sorted(range(len(ends)), key=lambda node: -ends[node])]


def outcome(row: Row, embedding: Tensor | None) -> tuple[Tensor, Mapping[int, Tensor]] | None:
    """The embedding and the hidden states of the slot after the row's last accepted node, if that had one."""
    if embedding is None or (slot := row.checked.tree.child(row.path[-1], SLOT)) is None:
        return None
    return embedding, {layer: states[slot] for layer, states in row.checked.hidden_states.items()}
