"""Training examples from a store. An example is one answer token, the states before it, and the tokens after it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..drafters.heads.followers import as_text, followers
from ..kernels.reference import Top
from .store import StateStore

_MOST_HELD_OUT = 64


@dataclass(frozen=True)
class Batch:
    """Every tensor has a row for each example. Depth 0 is the example's own token, and the label that follows it."""

    places: Tensor
    tokens: Tensor
    """[examples, depth]"""
    valid: Tensor
    """[examples, depth]: whether the answer goes on so far, and the example is trained so deep."""
    top_tokens: Tensor
    top_probabilities: Tensor
    """[examples, depth, labels]: the target's likeliest tokens after each of `tokens`."""
    recent: Tensor
    """[examples, window]: the text up to the example's token, the newest first. Its first token fills the rest."""
    followers: Tensor
    """[examples, depth, match lengths]: those of the text up to each of `tokens`, or -1. Without them, no columns."""

    def share(self, rows: slice, device: torch.device) -> Batch:
        return Batch(*(getattr(self, field.name)[rows].to(device) for field in fields(self)))


class History(NamedTuple):
    """What a teacher sees of one answer and its prompt."""

    members: Tensor
    """The examples of the batch that belong to this answer."""
    states: Tensor
    """[positions, layers, hidden size], up to the last of those examples."""
    positions: Tensor
    """Each example's own position, counted from the first of `states`."""


class Examples:
    """An example is known by its place among all answer tokens. Validation takes whole answers, so whole prompts."""

    def __init__(self, store: StateStore, validation_share: float) -> None:
        self._store, self.answers, self.layers = store, store.answers(), store.layers
        usable = [row for row, (_, _, answer) in enumerate(self.answers) if len(answer) > 1]
        if len(usable) < 2:
            raise ValueError("training needs at least two prompts that fit and whose answers have two tokens or more")
        usable.sort(key=lambda row: hashlib.sha256(str(self.answers[row][0]).encode()).digest())
        held_out = min(max(1, round(validation_share * len(usable))), _MOST_HELD_OUT, len(usable) - 1)
        self.validation_rows, self.training_rows = usable[:held_out], usable[held_out:]

        def joined(name: str) -> Tensor:
            return torch.cat([getattr(shard, name) for shard in store.shards])

        self.tokens, self._top_tokens = joined("tokens").long(), joined("top_tokens")
        self._top_probabilities, lengths = joined("top_probabilities"), joined("lengths")
        self._ends, self._rows = lengths.cumsum(0), torch.repeat_interleave(lengths)
        self._starts = self._ends - lengths
        self._shard_ends = torch.tensor([len(shard.tokens) for shard in store.shards]).cumsum(0)
        # All prompts and answers in a line: a row's text begins at `_text_starts`, and its answer `_shifts` later.
        self._text = torch.tensor([token for _, prompt, answer in self.answers for token in prompt + answer])
        self._shifts = joined("prompt_lengths").cumsum(0)
        self._text_starts = self._starts + self._shifts - joined("prompt_lengths")
        self.training = torch.cat([self.places(row) for row in self.training_rows])

    def places(self, row: int) -> Tensor:
        """The examples of one answer. Its last token has no label."""
        return torch.arange(int(self._starts[row]), int(self._ends[row]) - 1)

    def top(self, row: int) -> Top:
        """The target's likeliest tokens before each token of one answer, and their probabilities."""
        own = slice(int(self._starts[row]), int(self._ends[row]))
        return self._top_tokens[own].tolist(), self._top_probabilities[own].tolist()

    def shuffled(self, seed: int, group: int = 8) -> Tensor:
        """The training examples in the order of one epoch.

        A `group` of them from one answer stays together, so that a batch has few recent tokens and histories.
        """
        generator, count = torch.Generator().manual_seed(seed), len(self.training)
        _, answers = self._rows[self.training].unique_consecutive(return_inverse=True)
        by_answer = (answers + torch.rand(count, generator=generator, dtype=torch.float64)).argsort()
        groups = torch.randperm(count // group + 1, generator=generator)[torch.arange(count) // group]
        return self.training[by_answer[groups.argsort(stable=True)]]

    def batch(self, places: Tensor, depth: int, window: int, *, has_followers: bool = False, share: float = 1) -> Batch:
        """`share` of the examples that are trained at one depth are also trained at the next."""
        rows = self._rows[places]
        last = self._ends[rows, None] - 1
        ahead = places[:, None] + torch.arange(depth)
        labelled = (ahead + 1).minimum(last)
        newest, first = places + self._shifts[rows], self._text_starts[rows]
        back = torch.arange(min(window, int((newest - first).max()) + 1))
        return Batch(
            places,
            self.tokens[ahead.minimum(last)],
            (ahead < last) & (torch.arange(len(places))[:, None] < len(places) * share ** torch.arange(depth)),
            self._top_tokens[labelled].long(),
            self._top_probabilities[labelled].float(),
            self._text[(newest[:, None] - back).maximum(first[:, None])],
            self._followers[ahead.minimum(last)].long() if has_followers else ahead[..., None][..., :0],
        )

    @cached_property
    def _followers(self) -> Tensor:
        found = []
        for _, prompt, answer in self.answers:
            text = as_text(prompt + answer)
            found.append(torch.tensor([followers(text, len(prompt) + n + 1) for n in range(len(answer))]).int())
        return torch.cat(found)

    def states(self, places: Tensor, layers: list[int]) -> Tensor:
        """[examples, layers, hidden size], read from the shards."""
        shards, columns = self._store.shards, torch.tensor([self._store.layers.index(layer) for layer in layers])
        owners = torch.bucketize(places := places.cpu(), self._shard_ends, right=True)
        out = torch.empty(len(places), len(layers), shards[0].states.shape[2], dtype=torch.bfloat16)
        for owner in owners.unique().tolist():
            in_shard, states = owners == owner, shards[owner].states
            out[in_shard] = states.read(places[in_shard] - self._shard_ends[owner] + states.shape[0])[:, columns]
        return out

    def histories(self, places: Tensor, layers: list[int], window: int) -> list[History]:
        """For each answer among these examples, the states of the `window` positions before each of its examples."""
        rows, histories = self._rows[places := places.cpu()], []
        for row in rows.unique().tolist():
            members, start = (rows == row).nonzero()[:, 0], int(self._starts[row])
            offsets = places[members] - start
            first = int(offsets.min()) - window
            of_prompt = self._prompt_states(row, max(0, -first))[:, [*map(self._store.layers.index, layers)]]
            of_answer = self.states(start + torch.arange(max(0, first), int(offsets.max())), layers)
            positions = offsets - max(0, first) + len(of_prompt)
            histories.append(History(members, torch.cat([of_prompt, of_answer]), positions))
        return histories

    def _prompt_states(self, row: int, count: int) -> Tensor:
        """The last `count` states within a row's prompt, as far as the store has them."""
        number = int(torch.bucketize(self._starts[row], self._shard_ends, right=True))
        shard, row = self._store.shards[number], row - sum(len(one.lengths) for one in self._store.shards[:number])
        lengths = (shard.prompt_lengths - 1) * (shard.prompt_states is not None)
        end = int(lengths[: row + 1].sum())
        return (shard.prompt_states or shard.states).read(torch.arange(end - min(count, int(lengths[row])), end))

    def frequencies(self, vocab_size: int) -> Tensor:
        """How likely each token is in the training answers, smoothed by its id, which roughly follows frequency."""
        tokens, probabilities = self._top_tokens[self.training].flatten(), self._top_probabilities[self.training]
        counts = (900 / (torch.arange(vocab_size) + 300.0)).index_add(0, tokens, probabilities.flatten().float())
        return counts / counts.sum()
