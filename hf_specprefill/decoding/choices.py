"""Choosing the token after every node of a pass on the device, so that the host reads from it once in a step.

Stateless processors give a node the scores that plain decoding would give it if its path were accepted. A sampled token
is the best one after noise has been added, and the noise depends only on the step and the row. So it is drawn ahead, a
table for each step as in plain decoding, and the generator is wound back at the end to the last step that was taken.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..engine.runners.graphs import CAPTURE_LOCK
from ..kernels.layout import upload
from ..tree import SPEC_TOKEN, DraftTree
from .processors import for_row, ignores_the_text
from .row import NOT_FINITE, UNCHOSEN
from .sampling import longest_lead, noise
from .transcript import Transcript

_NODES_AT_ONCE = 128  # top-p holds several copies of their scores


class RowTree(NamedTuple):
    row: int
    new: Sequence[int]
    """The row's new tokens, of which the last is the tree's root. After the prefill there are none."""
    tree: DraftTree


class _Node(NamedTuple):
    step: int
    """How many new tokens precede the one that is chosen here."""
    place: int
    """Its index in the pass."""
    row: int
    path: tuple[int, ...]


class Choices:
    def __init__(self, transcript: Transcript) -> None:
        self._transcript, self._device, self._prompts = transcript, transcript.device, transcript.sequences
        self._noise: dict[int, Tensor] = {}
        self._generator_states: list[Tensor] = []  # after each step's draw

    def choose(self, trees: Sequence[RowTree], logits: Tensor) -> Tensor:
        """A token for each row of `logits` [nodes of all trees, vocabulary], or `UNCHOSEN` or `NOT_FINITE`."""
        nodes, transcript = sorted(_nodes(trees)), self._transcript
        if transcript.sampled:
            stop = transcript.steps + longest_lead(len(self._prompts), logits.shape[1])
            nodes = [node for node in nodes if node.step < stop]
            self._draw_until(nodes[-1].step, logits.shape[1])
        choices = torch.full((len(logits),), UNCHOSEN, dtype=torch.int64, device=self._device)
        all_scores = logits.to(self._device)
        for first in range(0, len(nodes), _NODES_AT_ONCE):
            part = nodes[first : first + _NODES_AT_ONCE]
            places = upload([node.place for node in part], self._device)
            scores = self._processed(part, trees, all_scores[places].float())
            choices[places] = self._sample(part, scores) if transcript.sampled else scores.argmax(-1)
        return choices.to(logits.device)

    def close(self) -> None:
        """Leave the generator as plain decoding would have, unless something else has used it since our last draw."""
        states, n_steps = self._generator_states, self._transcript.steps
        with CAPTURE_LOCK:
            if 0 < n_steps < len(states) and self._generator_state().equal(states[-1]):
                torch.get_device_module(self._device).set_rng_state(states[n_steps - 1], self._device)

    def _generator_state(self) -> Tensor:
        return torch.get_device_module(self._device).get_rng_state(self._device)

    def _draw_until(self, last_step: int, vocab_size: int) -> None:
        self._noise = {step: table for step, table in self._noise.items() if step >= self._transcript.steps}
        for step in range(len(self._generator_states), last_step + 1):
            with CAPTURE_LOCK:
                self._noise[step] = noise((len(self._prompts), vocab_size), self._device)
                self._generator_states.append(self._generator_state())

    def _sample(self, nodes: Sequence[_Node], scores: Tensor) -> Tensor:
        drawn = torch.stack([self._noise[node.step][node.row] for node in nodes])
        best, tokens = (scores.softmax(-1) / drawn).max(-1)
        return tokens.masked_fill(best.isnan(), NOT_FINITE)

    def _processed(self, nodes: Sequence[_Node], trees: Sequence[RowTree], scores: Tensor) -> Tensor:
        """A processor that reads the text takes the nodes of one step at a time, since their texts are equally long."""
        processors = self._transcript.processors
        batches = [] if all(map(ignores_the_text, processors)) else self._texts_by_step(nodes, trees)
        for processor in processors:
            if ignores_the_text(processor):
                scores = processor(self._prompts, scores)
            else:
                parts = zip(batches, scores.split([len(rows) for rows, _ in batches]), strict=True)
                scores = torch.cat([for_row([processor], rows)[0](texts, part) for (rows, texts), part in parts])
        return scores

    def _texts_by_step(self, nodes: Sequence[_Node], trees: Sequence[RowTree]) -> list[tuple[Tensor, Tensor]]:
        """For the nodes of each step, their rows and their whole texts."""
        new = {one.row: np.array(one.new, np.int64) for one in trees}
        table = np.zeros((len(nodes), 1 + nodes[-1].step), np.int64)
        for line, node in zip(table, nodes, strict=True):
            line[: 1 + node.step] = np.concatenate([[node.row], new[node.row], node.path])
        steps, counts = zip(
            *((step, len([*group])) for step, group in groupby(node.step for node in nodes)), strict=True
        )
        return [
            (lines[:, 0], torch.cat([self._prompts[lines[:, 0]], lines[:, 1 : 1 + step]], 1))
            for step, lines in zip(steps, upload(table, self._device).split(list(counts)), strict=True)
        ]


def _nodes(trees: Sequence[RowTree]) -> list[_Node]:
    nodes, first = [], 0
    for row, new, tree in trees:
        paths: list[tuple[int, ...]] = [()]
        for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
            paths.append((*paths[parent], token))
        nodes += [
            _Node(len(new) + len(path), first + at, row, path)
            for at, path in enumerate(paths)
            if SPEC_TOKEN not in path
        ]
        first += len(tree)
    return nodes
