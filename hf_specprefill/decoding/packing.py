"""The tokens of one pass: each row's chain or tree, followed by its slots."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..kernels.layout import Segment
from ..tree import DraftTree


@dataclass
class Pass:
    """A slot is a leaf under its node, so no real token attends to it, and no accepted path keeps it in the cache."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    wanted: list[int] = field(default_factory=list)
    """The tokens whose logits are needed."""
    slot_places: list[int] = field(default_factory=list)
    trees: list[tuple[DraftTree, Sequence[int]]] = field(default_factory=list)
    """For each row, the tree of its wanted tokens, and the nodes whose slots come after those."""

    def add_chain(self, row: int, past: int, tokens: Sequence[int], positions: Sequence[int], slot: bool) -> None:
        """Prompt tokens, of which the last is the root of a tree of one."""
        self.segments.append(Segment(row, past, len(tokens) + slot))
        self.positions += [*positions, positions[-1] + 1] if slot else positions
        self._add(tokens, DraftTree([tokens[-1]]), [0] if slot else [])

    def add_tree(self, row: int, past: int, tree: DraftTree, position: int, slots: Sequence[int]) -> None:
        self.segments.append(Segment(row, past, len(tree) + len(slots), [*tree.parents, *slots]))
        self.positions += [position + depth for depth in self.segments[-1].depths]
        self._add(tree.tokens, tree, slots)

    def _add(self, tokens: Sequence[int], tree: DraftTree, slots: Sequence[int]) -> None:
        self.tokens += tokens
        end = len(self.tokens)
        self.tokens += [tokens[-1]] * len(slots)  # any token will do, since its embedding is replaced
        self.wanted += range(end - len(tree), len(self.tokens))
        self.slot_places += range(end, len(self.tokens))
        self.trees.append((tree, slots))
