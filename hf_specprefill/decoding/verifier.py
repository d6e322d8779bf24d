"""The target's side of a step: one pass over the trees of several rows, and each row's share of the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..engine.engine import Engine
from ..engine.passes import Pass, PassOptions
from ..engine.prefill import Prompt
from ..tree import SLOT, DraftTree
from .row import CheckedTree, Row
from .stats import Stats


class Proposal(NamedTuple):
    tree: DraftTree
    top_k: int = 1
    """How many of the target's likeliest tokens the drafters want to see at each node."""


class Verifier:
    def __init__(self, engine: Engine, options: PassOptions, stats: Stats) -> None:
        self._engine, self._options, self._stats = engine, options, stats

    def prefilled(self, prompts: Sequence[Prompt]) -> list[CheckedTree]:
        """The last token of each prompt, as the root of a tree that has been checked."""
        logits = [prompt.result.logits for prompt in prompts if prompt.result.logits is not None]
        tokens, probabilities = self._engine.backend.top(torch.stack([rows[0] for rows in logits]), 1)
        self._stats.target_passes += 1
        self._stats.slots += sum(prompt.slot for prompt in prompts)
        checked = []
        for index, prompt in enumerate(prompts):
            tree, top = DraftTree([prompt.tokens[-1]]), ([tokens[index]], [probabilities[index]])
            if prompt.slot:
                tree.add(0, SLOT)
            checked.append(CheckedTree(tree, logits[index], prompt.result.hidden_states, top))
        return checked

    def verify(self, rows: Sequence[Row], proposals: Sequence[Proposal]) -> None:
        """Run one pass, and give each row its checked tree. This is where the host waits for the device."""
        batch = Pass(self._options)
        shares = [batch.add_tree(row.state, one.tree, row.position) for row, one in zip(rows, proposals, strict=True)]
        result = self._engine.run(batch)
        assert result.logits is not None
        tokens, probabilities = self._engine.backend.top(result.logits, max(one.top_k for one in proposals))
        self._stats.target_passes += 1
        self._stats.slots += len(batch.slots)
        for row, (tree, top_k), share in zip(rows, proposals, shares, strict=True):
            top = tokens[share], probabilities[share]
            row.receive(CheckedTree(tree, result.logits[share], result.select(share).hidden_states, top))
            # Attention hides a node by giving it a weight of 0, which does not hide an infinite value. A draft that
            # overflows can thus spoil the logits of the others, and the row is then checked again without drafts.
            if len(tree) > 1 and not all(likeliest[0] for likeliest in probabilities[share]):
                tree.truncate(1)
                self.verify([row], [Proposal(tree, top_k)])
