"""The target's side of a step: one pass over the trees of several rows, and each row's share of the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.engine import Engine
from ..engine.passes import Pass, PassOptions
from ..engine.prefill import Prompt
from ..kernels.reference import Top, as_top, top_on_device
from ..tree import SPEC_TOKEN, DraftTree
from .choices import Choices, RowTree
from .row import CheckedTree, Row
from .stats import Stats
from .tensor_parallel import TensorParallel


class Proposal(NamedTuple):
    tree: DraftTree
    top_k: int = 1
    """How many of the target's likeliest tokens the drafters want to see at each node."""


class Verifier:
    def __init__(
        self, engine: Engine, options: PassOptions, stats: Stats, choices: Choices | None, ranks: TensorParallel | None
    ) -> None:
        self._engine, self._options, self._stats, self._choices, self._ranks = engine, options, stats, choices, ranks

    def prefilled(self, prompts: Sequence[Prompt]) -> list[CheckedTree]:
        """The last token of each prompt, as the root of a tree that has been checked."""
        logits = [prompt.result.logits for prompt in prompts if prompt.result.logits is not None]
        roots = [RowTree(index, [], DraftTree([prompt.tokens[-1]])) for index, prompt in enumerate(prompts)]
        (tokens, probabilities), choices = self._read(roots, torch.stack([rows[0] for rows in logits]), 1)
        self._stats.target_passes += 1
        self._stats.slots += sum(prompt.spec_token for prompt in prompts)
        checked = []
        for index, prompt in enumerate(prompts):
            tree, top = roots[index].tree, ([tokens[index]], [probabilities[index]])
            if prompt.spec_token:
                tree.add(0, SPEC_TOKEN)
            choice = None if choices is None else [choices[index]]
            checked.append(CheckedTree(tree, logits[index], prompt.result.hidden_states, top, choice))
        return checked

    def verify(self, rows: Sequence[Row], proposals: Sequence[Proposal]) -> None:
        """Run one pass, and give each row its checked tree. This is where the host waits for the device."""
        if self._ranks:
            self._ranks.share([one.tree for one in proposals])
        batch = Pass(self._options)
        shares = [batch.add_tree(row.state, one.tree, row.position) for row, one in zip(rows, proposals, strict=True)]
        result = self._engine.run(batch)
        assert result.logits is not None
        trees = [RowTree(row.index, row.new, one.tree) for row, one in zip(rows, proposals, strict=True)]
        (tokens, probabilities), choices = self._read(trees, result.logits, max(one.top_k for one in proposals))
        self._stats.target_passes += 1
        self._stats.captured_passes += result.is_replayed
        self._stats.slots += len(batch.spec_tokens)
        for row, (tree, top_k), share in zip(rows, proposals, shares, strict=True):
            top, own_choices = (tokens[share], probabilities[share]), None if choices is None else choices[share]
            row.receive(CheckedTree(tree, result.logits[share], result.select(share).hidden_states, top, own_choices))
            # Attention hides a node by giving it a weight of 0, which does not hide an infinite value. A draft that
            # overflows can thus spoil the logits of the others, and the row is then checked again without drafts.
            has_others = len(tree) > 1 or (result.is_replayed and len(rows) > 1)  # a captured pass has padding
            if has_others and not all(likeliest[0] for likeliest in probabilities[share]):
                tree.truncate(1)
                self.verify([row], [Proposal(tree, top_k)])

    def _read(self, trees: Sequence[RowTree], logits: Tensor, k: int) -> tuple[Top, list[int] | None]:
        """All that the host needs of a pass, in one read: each node's likeliest tokens, and its chosen one."""
        if self._choices is None:
            return self._engine.backend.top(logits, k), None
        choices = self._choices.choose(trees, logits)
        rows = torch.cat([top_on_device(logits, k), choices[:, None].float()], 1).tolist()
        return as_top(rows, k), [int(row[-1]) for row in rows]
