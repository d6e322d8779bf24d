"""Scoring a head's guesses against the target's."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ..drafters.heads.base import Head
from ..drafters.weights import Weights
from .examples import Batch
from .recipe import Recipe

_COMMON = 512  # tokens that every batch scores
_FAINT = 0.04  # a rarer label of less probability is left out


def labels_of(batch: Batch, temperature: float) -> Tensor:
    """The target's distribution over `top_tokens`, sharpened. At temperature 0 it is the argmax."""
    if not temperature:
        return one_hot(torch.zeros_like(batch.tokens), batch.top_tokens.shape[-1]).float()
    return (batch.top_probabilities.log() / temperature).softmax(-1)


@dataclass(frozen=True)
class Columns:
    """The tokens that one batch is scored on, since the whole vocabulary would cost many times the head itself.

    They are the commonest, the labels and the recent tokens, then a sample of the rest that stands in for it.
    """

    tokens: Tensor
    offsets: Tensor
    """Added to the logits: the log of how many tokens each one stands for."""
    places: Tensor
    """For each token of the vocabulary its column, or -1."""

    @classmethod
    def choose(cls, batch: Batch, frequencies: Tensor, recipe: Recipe, device: torch.device) -> Columns:
        chosen = torch.full((len(frequencies),), not recipe.sampled_tokens)
        chosen[frequencies.topk(min(_COMMON, len(frequencies))).indices] = True
        chosen[batch.top_tokens[labels_of(batch, recipe.label_temperature) > _FAINT]] = True
        chosen[batch.recent] = True
        tokens, rest = chosen.nonzero()[:, 0], (~chosen).nonzero()[:, 0]
        offsets, places = torch.zeros(len(tokens)), torch.where(chosen, chosen.cumsum(0) - 1, -1)
        if len(rest):
            chances = frequencies[rest].sqrt() / frequencies[rest].sqrt().sum()
            drawn = torch.multinomial(chances, recipe.sampled_tokens, replacement=True)
            tokens = torch.cat([tokens, rest[drawn]])
            offsets = pad(-(chances[drawn] * len(drawn)).log(), (len(offsets), 0))
        return cls(tokens.to(device), offsets.to(device), places.to(device))

    def log_probabilities(self, head: Head, queries: Tensor, batch: Batch, weights: Weights) -> Tensor:
        """[examples, depth, columns] for `queries` [examples, depth, size]."""
        rows, bias = head.output.rows(self.tokens, weights)
        seen = None
        if batch.recent.shape[1]:
            seen = bias.new_zeros(len(queries), len(rows)).scatter_(1, self.places[batch.recent], 1.0)[:, None]
        logits = head.output.finish(queries[..., : rows.shape[1]] @ rows.T, queries, bias, seen)
        return (logits + self.offsets).float().log_softmax(-1)


def against_target(guesses: Tensor, columns: Columns, batch: Batch, recipe: Recipe) -> Tensor:
    """Cross-entropy against the target's labels, plus the L1 distance to its distribution. [examples, depth]"""
    places = columns.places[batch.top_tokens]
    own, scored = guesses.gather(-1, places.clamp(min=0)), places >= 0
    loss = -(own * labels_of(batch, recipe.label_temperature) * scored).sum(-1)
    if recipe.l1_weight:  # the distance between two distributions is twice what they do not share
        loss = loss + recipe.l1_weight * 2 * (1 - (own.exp().minimum(batch.top_probabilities) * scored).sum(-1))
    return loss


def against_teacher(guesses: Tensor, teacher: Tensor) -> Tensor:
    """KL(teacher ‖ student). [examples, depth]"""
    return (teacher.exp() * (teacher - guesses)).sum(-1)


def total(losses: Tensor, batch: Batch, recipe: Recipe) -> Tensor:
    """The sum over examples, with deeper guesses counting less, as they are reached less often."""
    return (losses * batch.valid * recipe.depth_decay ** torch.arange(losses.shape[1], device=losses.device)).sum()
