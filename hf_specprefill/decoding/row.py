"""One sequence of a call, and its walk down the tree that the target has just checked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..engine.cache.state import SequenceState
from ..kernels.reference import Top
from ..tree import DraftTree
from .sampling import NOT_SAMPLABLE

UNCHOSEN, NOT_FINITE = -1, -2  # in place of a choice: the node lies too far ahead, or its scores allow no draw


@dataclass(frozen=True)
class CheckedTree:
    """What one pass made of a row's tree. The tensors have a row for each node."""

    tree: DraftTree
    logits: Tensor
    hidden_states: Mapping[int, Tensor]
    top: Top
    """The likeliest tokens at each node, on the host, and their probabilities."""
    choices: Sequence[int] | None = None
    """The token that follows each node, if the device has chosen it and it may not be the likeliest."""


@dataclass
class Row:
    index: int
    prompt: list[int]
    """The caller's prompt without padding, which is what drafters see."""
    state: SequenceState
    prompt_position: int
    """The position id of the last token that the prefill read."""
    checked: CheckedTree
    new: list[int] = field(default_factory=list)
    path: list[int] = field(default_factory=lambda: [0])
    """The accepted nodes of the checked tree."""
    walking: bool = True
    """Whether the logits of the path's last node predict the next token. If not, the row needs a pass."""

    @property
    def position(self) -> int:
        """The position id of the newest token."""
        return self.prompt_position + len(self.new)

    @property
    def logits(self) -> Tensor:
        """The logits [vocabulary] that predict the next token."""
        return self.checked.logits[self.path[-1]]

    @property
    def chosen(self) -> int:
        """The next token, where checked trees come with it."""
        node, choices = self.path[-1], self.checked.choices
        if choices is not None and choices[node] == NOT_FINITE:
            raise RuntimeError(NOT_SAMPLABLE)
        return self.checked.top[0][node][0] if choices is None else choices[node]

    def receive(self, checked: CheckedTree) -> None:
        self.checked, self.path, self.walking = checked, [0], True

    def take(self, token: int) -> None:
        """Append the token that the target chose, and descend if it was drafted.

        This is the whole acceptance rule: drafts never influence the choice, they only save the next pass.
        """
        self.new.append(token)
        child, choices = self.checked.tree.child(self.path[-1], token), self.checked.choices
        if child is None or (choices is not None and choices[child] == UNCHOSEN):
            self.walking = False
        else:
            self.path.append(child)

    def commit(self) -> None:
        """Keep the accepted path in the row's state. The prefill has already done so for the prompt."""
        if self.state.has_pending:
            self.state.commit(self.path)

    def stop(self) -> None:
        """End the row. As in plain decoding, its last token stays out of its state even if it was drafted."""
        if self.walking and len(self.path) > 1:
            self.path.pop()
            self.walking = False
