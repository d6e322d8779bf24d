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
_SOFT_TEMPERATURE = 1.5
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
        chosen[batch.recent] = chosen[batch.followers[batch.followers >= 0]] = True
        tokens, rest = chosen.nonzero()[:, 0], (~chosen).nonzero()[:, 0]
        offsets, places = torch.zeros(len(tokens)), torch.where(chosen, chosen.cumsum(0) - 1, -1)
        if len(rest):
            chances = frequencies[rest].sqrt() / frequencies[rest].sqrt().sum()
            drawn = torch.multinomial(chances, recipe.sampled_tokens, replacement=True)
            tokens = torch.cat([tokens, rest[drawn]])
            offsets = pad(-(chances[drawn] * len(drawn)).log(), (len(offsets), 0))
        return cls(tokens.to(device), offsets.to(device), places.to(device))

    def log_probabilities(self, head: Head, queries: Tensor, batch: Batch, weights: Weights) -> Tensor:
        """[guesses, columns] for `queries` [examples, depth, size]. A guess is an example at one valid depth."""
        (rows, bias), queries = head.output.rows(self.tokens, weights), queries[batch.valid]
        seen = followers = None
        if batch.recent.shape[1]:
            seen = bias.new_zeros(len(batch.places), len(rows)).scatter_(1, self.places[batch.recent], 1.0)
            seen = seen[batch.valid.nonzero()[:, 0]]
        if batch.followers.shape[2]:
            followers = self.places[tokens := batch.followers[batch.valid]].where(tokens >= 0, -1)
        logits = head.output.finish(queries[:, : rows.shape[1]] @ rows.T, queries, bias, seen, followers)
        return (logits + self.offsets).float().log_softmax(-1)


def against_target(
    guesses: Tensor, columns: Columns, batch: Batch, recipe: Recipe, entropy_weight: float = 1
) -> Tensor:
    """For each guess, the cross-entropy against the target's labels plus the L1 distance to its distribution."""
    places, labels = columns.places[batch.top_tokens[batch.valid]], labels_of(batch, recipe.label_temperature)
    own, scored = guesses.gather(-1, places.clamp(min=0)), places >= 0
    loss = -entropy_weight * (own * labels[batch.valid] * scored).sum(-1)
    if recipe.l1_weight:  # the distance between two distributions is twice what they do not share
        shared = own.exp().minimum(batch.top_probabilities[batch.valid]) * scored
        loss = loss + recipe.l1_weight * 2 * (1 - shared.sum(-1))
    return loss


def logit_scale(batch: Batch, final_states: Tensor, weights: Weights) -> float:
    """The factor that the target applies to its output layer's products, as its stored probabilities show it."""
    products = (weights.output_rows(batch.top_tokens[:, 0, :2]) * final_states[:, None]).sum(-1).diff()
    ratios = batch.top_probabilities[:, 0, :2].log().diff()
    return float((ratios / products).where(ratios.isfinite(), torch.nan).nanmedian().nan_to_num(1.0))


def against_soft_labels(guesses: Tensor, columns: Columns, final_states: Tensor, weights: Weights) -> Tensor:
    """For each guess, the cross-entropy between the two whole distributions, both flattened as in distillation.

    The target's is made again from its scaled `final_states`. It says more than the labels, so less data will do.
    """
    with torch.no_grad():
        logits = final_states.float() @ weights.output_rows(columns.tokens).T
        labels = (logits / _SOFT_TEMPERATURE + columns.offsets).softmax(-1)
    flattened = ((guesses - columns.offsets) / _SOFT_TEMPERATURE + columns.offsets).log_softmax(-1)
    return -(labels * flattened).sum(-1)


def against_teacher(guesses: Tensor, teacher: Tensor) -> Tensor:
    """KL(teacher ‖ student) for each guess."""
    return (teacher.exp() * (teacher - guesses)).sum(-1)


def total(losses: Tensor, batch: Batch, decay: float) -> Tensor:
    """The sum over guesses. Each depth counts `decay` times the one before, since it is reached less often."""
    return (losses * decay ** batch.valid.nonzero()[:, 1]).sum()
