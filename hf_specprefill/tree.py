"""The draft tree."""

from __future__ import annotations

from dataclasses import dataclass, field

SPEC_TOKEN = -(2**31)
"""In place of a token, a leaf that is given the drafter's own input embedding, as OWL's [SPEC]. None is accepted."""


@dataclass
class DraftTree:
    """Tokens to check in one pass. Node 0 is the newest real token, and every parent comes before its children."""

    tokens: list[int]
    parents: list[int] = field(default_factory=lambda: [-1])
    _children: dict[tuple[int, int], int] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int) -> int:
        node = self._children[parent, token] = len(self.tokens)
        self.tokens.append(token)
        self.parents.append(parent)
        return node

    def child(self, node: int, token: int) -> int | None:
        return self._children.get((node, token))

    def truncate(self, size: int) -> None:
        """Keep the first `size` nodes."""
        while len(self.tokens) > size:
            del self._children[self.parents.pop(), self.tokens.pop()]
