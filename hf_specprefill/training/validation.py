"""Measuring a head on the held-out answers, by replaying them through the real planner. The target is not needed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..decoding.draft_config import DraftConfig
from ..decoding.stats import Stats
from ..decoding.tree_search import plan_fixed
from ..drafters import Context, Drafter, HybridDrafter, States, Target
from ..drafters.default import default_drafters
from ..drafters.heads.drafters import HeadDrafter
from ..drafters.neural import NeuralSource, Node
from ..drafters.weights import Weights
from ..kernels.dispatch import choose_backend
from ..kernels.reference import Top
from .spec_tokens import SpecTokenReader
from .stages import Materials

TREE_SIZE = 16


class Replayed(NamedTuple):
    prompt: list[int]
    answer: list[int]
    states: list[States]
    """Those before each answer token but the last."""
    top: Top
    """The target's likeliest tokens before each answer token."""


def held_out(drafter: HeadDrafter, materials: Materials) -> list[Replayed]:
    examples, layers = materials.examples, materials.layers(drafter.head)
    weights, rows = Weights(materials.model, choose_backend(materials.model, True)), []
    for row in examples.validation_rows:
        stored = examples.states(examples.places(row), layers)
        states = [States(dict(zip(layers, own, strict=True)), weights) for own in stored]
        rows.append(Replayed(*examples.answers[row][1:], states, examples.top(row)))
    return rows


@torch.no_grad()
def validate(drafter: HeadDrafter, materials: Materials, target: Target) -> dict[str, dict[str, Any]]:
    """Tokens per pass and acceptance by depth; for OWL, also when every pass is given a [SPEC] state at no cost."""
    variants = {"head": held_out(drafter, materials)}
    if (embedding := drafter.head.spec_token) is not None:
        reader, (layer,) = SpecTokenReader(materials.model), materials.layers(drafter.head)
        with_spec_tokens = variants["with a [SPEC] state"] = []
        for number, row in zip(materials.examples.validation_rows, variants["head"], strict=True):
            pairs = zip(row.states, materials.spec_token_states(reader, number, embedding), strict=True)
            states = [replace(own, spec_token=(embedding, {layer: spec_token[0]})) for own, spec_token in pairs]
            with_spec_tokens.append(row._replace(states=states))
    return {
        name: {"tokens_per_pass": tokens_per_pass([drafter], rows, target), "by_depth": by_depth(drafter, rows, target)}
        for name, rows in variants.items()
    }


@torch.no_grad()
def beside_default(drafter: HeadDrafter, materials: Materials, target: Target) -> dict[str, float]:
    """Tokens per pass of the default drafter, without the head and with it."""
    rows = held_out(drafter, materials)
    return {
        name: tokens_per_pass([*default_drafters(target), *heads], rows, target)
        for name, heads in (("without", []), ("with", [drafter]))
    }


def tokens_per_pass(drafters: Sequence[Drafter], rows: Sequence[Replayed], target: Target) -> float:
    """A replay cannot show the drafters what the target would have said after a rejected draft."""
    (drafter := HybridDrafter(*drafters)).bind(target)
    passes = 0
    for prompt, answer, states, top in rows:
        builder = DraftConfig(drafter, target).start(prompt, False, Stats())
        builder.positions_left = 0  # which leaves no room for spec tokens
        done, path = 0, [0]
        while (done := done + len(path)) < len(answer):
            passes += 1
            seen = _top_along(path, top, done - len(path), builder.top_k)
            builder.conclude(path, answer[done - 1], seen, None, states[done - 1])
            plan_fixed([builder], [len(answer) - done - 1], TREE_SIZE)
            path = [0]
            while (child := builder.tree.child(path[-1], answer[done + len(path) - 1])) is not None:
                path.append(child)
        builder.close()
    return round(sum(len(row.answer) for row in rows) / (passes + len(rows)), 3)


def _top_along(path: Sequence[int], top: Top, start: int, count: int) -> Top:
    """The `count` likeliest tokens at each node up to the end of a path, whose root is at `start` in the answer."""
    tokens: list[Sequence[int]] = [()] * (path[-1] + 1)
    shares: list[Sequence[float]] = [()] * len(tokens)
    for place, node in enumerate(path, start):
        tokens[node], probabilities = top[0][place][:count], top[1][place][:count]
        shares[node] = [p / sum(probabilities) for p in probabilities]
    return tokens, shares


def by_depth(drafter: HeadDrafter, rows: Sequence[Replayed], target: Target) -> list[float]:
    """How often the first guess is the answer's token, at each depth, given the true tokens before it."""
    right, asked = ([0] * drafter.head.trained_depth for _ in range(2))
    for prompt, answer, states, _ in rows:
        (source,) = drafter.start(prompt, target)
        for place, own in enumerate(states):
            source.read(own)
            source.extend(answer[place : place + 1])
            source.prepare(len(asked))
            for depth, actual in enumerate(answer[place + 1 :][: len(asked)]):
                context: Context = tuple(answer[place : place + 1 + depth])
                if isinstance(source, NeuralSource) and source.can_propose(context[1:]):
                    source.proposer.propose([Node(source, context[1:])])
                asked[depth] += 1
                right[depth] += any([*tokens[:1]] == [actual] for _, tokens, _ in source.guess(context, depth))
    return [round(hits / max(1, count), 4) for hits, count in zip(right, asked, strict=True)]
