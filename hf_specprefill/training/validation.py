"""Measuring a head on the held-out answers, by replaying them through the real planner. The target is not needed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..decoding.drafting import Drafting
from ..decoding.planner import plan_fixed
from ..decoding.stats import Stats
from ..drafters.base import Context, States
from ..drafters.heads.drafters import HeadDrafter
from ..drafters.mixture import Mixture
from ..drafters.target import Target
from ..drafters.weights import Weights
from ..kernels.dispatch import choose_backend
from .slots import SlotReader
from .stages import Materials

TREE_SIZE = 16

Replayed = tuple[list[int], list[int], list[States]]
"""A prompt, its answer, and the states before each answer token but the last."""


@torch.no_grad()
def validate(drafter: HeadDrafter, materials: Materials, target: Target) -> dict[str, dict[str, Any]]:
    """Tokens per pass and acceptance by depth; for OWL, also when every pass is given a [SPEC] state at no cost."""
    head, examples = drafter.head, materials.examples
    weights, layers = Weights(materials.model, choose_backend(materials.model, True)), materials.layers(head)
    reader = None if head.slot is None else SlotReader(materials.model)
    variants: dict[str, list[Replayed]] = {}
    for row in examples.validation_rows:
        _, prompt, answer = examples.answers[row]
        stored = [dict(zip(layers, own, strict=True)) for own in examples.states(examples.places(row), layers)]
        variants.setdefault("head", []).append((prompt, answer, [States(own, weights) for own in stored]))
        if reader is not None and head.slot is not None:
            slots: Tensor = materials.slot_states(reader, row, head.slot)
            pairs = zip(stored, slots, strict=True)
            with_slots = [States(own, weights, (head.slot, {layers[0]: slot[0]})) for own, slot in pairs]
            variants.setdefault("with a [SPEC] state", []).append((prompt, answer, with_slots))
    return {
        name: {"tokens_per_pass": tokens_per_pass(drafter, rows, target), "by_depth": by_depth(drafter, rows, target)}
        for name, rows in variants.items()
    }


def tokens_per_pass(drafter: HeadDrafter, rows: Sequence[Replayed], target: Target) -> float:
    passes = 0
    for prompt, answer, states in rows:
        (source,) = drafter.start(prompt, target)
        source.slot_gain = 0.0
        drafting = Drafting([source], Mixture(), prompt, target.vocab_size, Stats())
        done, path = 0, [0]
        while (done := done + len(path)) < len(answer):
            passes += 1
            drafting.conclude(path, answer[done - 1], None, None, states[done - 1])
            plan_fixed(drafting, len(answer) - done - 1, TREE_SIZE)
            path = [0]
            while (child := drafting.tree.child(path[-1], answer[done + len(path) - 1])) is not None:
                path.append(child)
    return round(sum(len(answer) for _, answer, _ in rows) / (passes + len(rows)), 3)


def by_depth(drafter: HeadDrafter, rows: Sequence[Replayed], target: Target) -> list[float]:
    """How often the first guess is the answer's token, at each depth, given the true tokens before it."""
    right, asked = ([0] * drafter.head.trained_depth for _ in range(2))
    for prompt, answer, states in rows:
        (source,) = drafter.start(prompt, target)
        for place, own in enumerate(states):
            source.read(own)
            source.extend(answer[place : place + 1])
            source.prepare(len(asked))
            for depth, actual in enumerate(answer[place + 1 :][: len(asked)]):
                context: Context = tuple(answer[place : place + 1 + depth])
                asked[depth] += 1
                right[depth] += any([*tokens[:1]] == [actual] for _, tokens, _ in source.guess(context, depth))
    return [round(hits / max(1, count), 4) for hits, count in zip(right, asked, strict=True)]
