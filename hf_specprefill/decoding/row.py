"""One sequence of a call, and its walk down the tree that the target has just checked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from ..drafters.base import States
from ..kernels.reference import Top
from ..tree import DraftTree
from .drafting import Drafting


@dataclass
class Row:
    index: int
    prompt: list[int]
    """The caller's prompt without padding, which is what drafters see."""
    unread: list[int]
    """What the prefill reads: the prompt less what is cached, or its compressed form."""
    positions: list[int]
    """The position ids of `unread`."""
    new: list[int] = field(default_factory=list)
    drafting: Drafting | None = None

    tree: DraftTree = field(init=False)
    logits: Tensor = field(init=False)
    """[nodes, vocabulary] of the last pass."""
    path: list[int] = field(init=False)
    """The accepted nodes of `tree`, whose keys are to stay in the cache."""
    walking: bool = False
    """Whether `logits[path[-1]]` predicts the next token. If not, the row needs a pass."""
    concluded: bool = True
    top: Top = ((), ())
    """The likeliest tokens at each node, on the host, and their probabilities."""
    states: Callable[[int], States] | None = None
    """The target's states at a node, if the drafter needs any."""
    seconds: float | None = None

    @property
    def position(self) -> int:
        """The position id of the newest token."""
        return self.positions[-1] + len(self.new)

    @property
    def likeliest(self) -> int:
        """The argmax of the logits that predict the next token."""
        return self.top[0][self.path[-1]][0]

    def receive(self, tree: DraftTree, logits: Tensor, top: Top) -> None:
        self.top = top
        self.tree, self.logits, self.path, self.walking, self.concluded = tree, logits, [0], True, False

    def take(self, token: int) -> None:
        """Append the token that the target chose, and descend if it was drafted.

        This is the whole acceptance rule: drafts never influence the choice, they only save the next pass.
        """
        self.new.append(token)
        child = self.tree.child(self.path[-1], token)
        if child is None:
            self.walking = False
        else:
            self.path.append(child)

    def stop(self) -> None:
        """End the row. As in plain decoding, its last token stays out of the cache even if it was drafted."""
        if self.walking and len(self.path) > 1:
            self.path.pop()
            self.walking = False
