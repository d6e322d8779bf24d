"""Choosing tokens as plain decoding would: the logits processors, and then the best score or a draw."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper

from ..kernels.layout import upload
from ..kernels.reference import TorchBackend
from ..tree import SPEC_TOKEN, DraftTree
from .noise import Noise
from .processors import QuickTopP, are_stateless, for_row, ignores_the_text, quickened

UNCHOSEN, NOT_FINITE = -1, -2  # in place of a choice: the node lies too far ahead, or its scores allow no draw
N_CANDIDATES = 6

_NODES_AT_ONCE = 128  # top-p holds several copies of their scores

Scores = tuple[Sequence[int], Sequence[float]]
"""The best tokens, and how far each lies below the first, in the units of the logits."""


class Node(NamedTuple):
    step: int
    """How many new tokens precede the one that is chosen here."""
    place: int
    """Its index among the logits of its pass."""
    row: int
    new: Sequence[int]
    path: tuple[int, ...]


class Sampler:
    """Serves the requests of one batch, whose processors see the padded `prompts` [rows, columns] before new tokens."""

    def __init__(self, processors: Any, prompts: Tensor, noise: Noise | None) -> None:
        self.processors, self._prompts, self.noise = quickened(processors), prompts, noise
        self.is_plain = not noise and not processors
        """Whether the likeliest token is the chosen one."""
        self.chooses_nodes = False
        """Whether `choose_nodes` is to run on each pass, so that the host reads from the device once in a step."""

    def choose(self, texts: Tensor, logits: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """The next token of every row, and the scores that it was chosen from."""
        scores = self.processors(texts, logits)
        return self.noise.pick(scores.softmax(-1), step, slice(None)) if self.noise else scores.argmax(-1), scores

    def choose_quickly(self, texts: Tensor, logits: Tensor, step: int, row: int | None = None) -> Tensor:
        """The same tokens for a caller who does not see the scores. Stateless processors can serve one `row` alone.

        Which of the scores that are tied at top-p's cut are dropped matters only if one of them would win.
        """
        processors = self.processors if row is None else for_row(self.processors, row)
        if self.noise is None:
            return processors(texts, logits).argmax(-1)
        rows = slice(None) if row is None else slice(row, row + 1)
        top_p = processors[-1] if type(processors) is LogitsProcessorList and processors else None
        if not isinstance(top_p, QuickTopP):
            return self.noise.pick(processors(texts, logits).softmax(-1), step, rows)
        scores = LogitsProcessorList(processors[:-1])(texts, logits)
        filtered, tied = top_p.keeping_ties(texts, scores)
        tokens = self.noise.pick(filtered.softmax(-1), step, rows)
        if tied is None or not (scores.gather(1, tokens[:, None])[:, 0] == tied).any():
            return tokens
        return self.noise.pick(top_p.stock(texts, scores).softmax(-1), step, rows)

    def choose_for_row(self, row: int, new: Sequence[int], logits: Tensor) -> int:
        """The token after a row's `new` ones, from its `logits` [vocabulary]."""
        return int(self.choose_quickly(*self._inputs(row, new, logits), len(new), row))

    def preview(self, row: int, new: Sequence[int], logits: Tensor, backend: TorchBackend) -> Scores:
        """What `choose_for_row` is likely to choose from, noise included. This has no effect on any real choice.

        A processor that is not known may keep a state, so it is never shown a draft.
        """
        known = [one for one in self.processors if are_stateless([one])]
        scores = for_row(known, row)(*self._inputs(row, new, logits))
        if self.noise:
            scores = scores - self.noise.foresee(len(new), row, len(logits)).log()
        (tokens,), (probabilities,) = backend.top(scores, min(N_CANDIDATES, len(logits)))
        temperature = math.prod(one.temperature for one in known if type(one) is TemperatureLogitsWarper)
        return as_scores(tokens, probabilities, temperature)

    def _inputs(self, row: int, new: Sequence[int], logits: Tensor) -> tuple[Tensor, Tensor]:
        text = torch.cat([self._prompts[row], self._prompts.new_tensor(new)])
        return text[None], logits[None].to(text.device, torch.float32, copy=True)

    def choose_nodes(self, nodes: Sequence[Node], logits: Tensor, choices: Tensor) -> None:
        """Write into `choices` the token that would follow each node if its path were accepted, or `NOT_FINITE`."""
        device, vocab_size = self._prompts.device, logits.shape[1]
        nodes = sorted(node for node in nodes if not self.noise or node.step < self.noise.horizon(vocab_size))
        logits = logits.to(device)
        for first in range(0, len(nodes), _NODES_AT_ONCE):
            part = nodes[first : first + _NODES_AT_ONCE]
            places = upload([node.place for node in part], device)
            scores = self._processed(part, logits[places].float())
            if self.noise:
                drawn = torch.stack([self.noise.at(node.step, vocab_size)[node.row] for node in part])
                best, tokens = (scores.softmax(-1) / drawn).max(-1)
            tokens = tokens.masked_fill(best.isnan(), NOT_FINITE) if self.noise else scores.argmax(-1)
            choices[places.to(choices.device)] = tokens.to(choices.device)

    def _processed(self, nodes: Sequence[Node], scores: Tensor) -> Tensor:
        """A processor that reads the text takes the nodes of one step at a time, since their texts are equally long."""
        batches = [] if all(map(ignores_the_text, self.processors)) else self._texts_by_step(nodes)
        for processor in self.processors:
            if ignores_the_text(processor):
                scores = processor(self._prompts, scores)
            else:
                parts = zip(batches, scores.split([len(rows) for rows, _ in batches]), strict=True)
                scores = torch.cat([for_row([processor], rows)[0](texts, part) for (rows, texts), part in parts])
        return scores

    def _texts_by_step(self, nodes: Sequence[Node]) -> list[tuple[Tensor, Tensor]]:
        """For the nodes of each step, their rows and their whole texts."""
        new = {row: np.array(tokens, np.int64) for row, tokens in {node.row: node.new for node in nodes}.items()}
        table = np.zeros((len(nodes), 1 + nodes[-1].step), np.int64)
        for line, node in zip(table, nodes, strict=True):
            line[: 1 + node.step] = np.concatenate([[node.row], new[node.row], node.path])
        counts = {step: len([*group]) for step, group in groupby(node.step for node in nodes)}
        return [
            (lines[:, 0], torch.cat([self._prompts[lines[:, 0]], lines[:, 1 : 1 + step]], 1))
            for step, lines in zip(counts, upload(table, self._prompts.device).split([*counts.values()]), strict=True)
        ]


def nodes_of(tree: DraftTree, first: int, row: int, new: Sequence[int]) -> list[Node]:
    """The nodes that a token can follow, of a tree whose logits start at `first`. Its root is the last of `new`."""
    paths: list[tuple[int, ...]] = [()]
    for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
        paths.append((*paths[parent], token))
    return [
        Node(len(new) + len(path), at, row, new, path) for at, path in enumerate(paths, first) if SPEC_TOKEN not in path
    ]


def as_scores(tokens: Sequence[int], probabilities: Sequence[float], temperature: float = 1.0) -> Scores:
    """The result of a backend's `top` as scores. There are none if the logits were not finite."""
    gaps = [temperature * math.log(probabilities[0] / p) for p in probabilities if p > 0]
    return tokens[: len(gaps)], gaps
