"""Self-drafting: a 4-bit copy of the target drafts, and the target as loaded decides.

The copy belongs to the model's engine, and `decoding/self_drafts.py` runs it. This drafter asks for it, and learns how
far its logits can be trusted.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .base import LOCK, Context, Guess, Needs, Source
from .ranker import Ranked
from .stored import Arrays, StoredDrafter
from .target import Target

_SHARPNESS, _MISS_RATE = 3.5, 0.005
_SHARPNESS_RATE, _MISS_LEARNING_RATE = 0.03, 0.02
_LEAST_MISS_RATE = 0.002


class Calibration:
    """Turns the copy's scores into the probability that the target chooses each token.

    The copy's scores are the target's plus an error, so only the gaps between them matter: the probabilities are a
    softmax of the scores times `sharpness`. A share `miss_rate` is left for a token that the copy did not consider.
    """

    def __init__(self) -> None:
        self.sharpness, self.miss_rate = _SHARPNESS, _MISS_RATE

    def rank(self, tokens: Sequence[int], gaps: Sequence[float]) -> Ranked:
        """`gaps` says how far each token's score lies below that of the first."""
        odds = [math.exp(-self.sharpness * gap) for gap in gaps]
        scale = (1 - self.miss_rate) / sum(odds)
        return [(odd * scale, token) for odd, token in zip(odds, tokens, strict=True)]

    def learn(self, tokens: Sequence[int], gaps: Sequence[float], actual: int) -> None:
        """Take one step of gradient ascent on the likelihood of the target's choice."""
        is_missed = actual not in tokens
        self.miss_rate = max(_LEAST_MISS_RATE, self.miss_rate + _MISS_LEARNING_RATE * (is_missed - self.miss_rate))
        if not is_missed:
            odds = [math.exp(-self.sharpness * gap) for gap in gaps]
            expected = sum(odd * gap for odd, gap in zip(odds, gaps, strict=True)) / sum(odds)
            slope = self.sharpness * (expected - gaps[tokens.index(actual)])
            self.sharpness = min(max(self.sharpness * math.exp(_SHARPNESS_RATE * max(slope, -3.0)), 0.3), 30.0)


class SelfDrafter(StoredDrafter):
    """Drafts with a 4-bit copy of the target, for which the drafters beside it draft in turn.

    It needs a model that is not quantised and whose layers run natively on a CPU. Elsewhere it drafts nothing.
    """

    drafter_type = "self"

    def __init__(self) -> None:
        self.calibration = Calibration()

    @property
    def needs(self) -> Needs:
        return Needs(rounded_copy=True)

    def reset(self) -> None:
        with LOCK:
            super().reset()
            self.calibration = Calibration()

    def start(self, prompt: Sequence[int], target: Target) -> list[Source]:
        return [SelfSource(self.calibration)]

    def state(self) -> tuple[dict[str, Any], Arrays]:
        return {}, {}

    @classmethod
    def from_state(cls, config: dict[str, Any], arrays: Arrays) -> SelfDrafter:
        return cls()


class SelfSource(Source):
    """It gives the ranker nothing. Where the copy has run, its ranking replaces the ranker's."""

    name = "self"
    exclusive = True

    def __init__(self, calibration: Calibration) -> None:
        self.calibration = calibration
        self._scores: dict[tuple[int, ...], tuple[Sequence[int], Sequence[float]]] = {}

    def guess(self, context: Context, depth: int) -> Sequence[Guess]:
        return ()

    def rank(self, path: tuple[int, ...], tokens: Sequence[int], gaps: Sequence[float]) -> Ranked:
        """The probabilities of the copy's best tokens after a drafted path, remembered until the pass has ended."""
        self._scores[path] = tokens, gaps
        return self.calibration.rank(tokens, gaps)

    def extend(self, tokens: Sequence[int]) -> None:
        for depth, token in enumerate(tokens):
            if scores := self._scores.get(tuple(tokens[:depth])):
                self.calibration.learn(*scores, token)
        self._scores = {}
