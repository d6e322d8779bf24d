"""HOWL (Lee et al., 2025): a suffix chain where its score is high, and otherwise OWL's tree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..checks import check_number
from .base import CONTEXT, LOCK, Context, Guess, Source
from .heads.drafters import OwlDrafter
from .hybrid import HybridDrafter
from .neural import NeuralSource
from .stored import Arrays
from .suffix import DEFAULT_MEMORY, SuffixDrafter, matched_length
from .target import Target

_MIN_PROBABILITY = 0.1  # a chain ends where its probability falls below this


class HowlDrafter(HybridDrafter):
    """The published switch. `HybridDrafter(SuffixDrafter(), owl)` merges the two into one tree instead.

    A chain is at most as long as its match, and scores the sum of its nodes' probabilities. It is chosen from a score
    of `threshold`, by default the depth that the head was trained for.
    """

    drafter_type = "howl"

    def __init__(self, owl: OwlDrafter, *, threshold: float | None = None, memory: int = DEFAULT_MEMORY) -> None:
        if not isinstance(owl, OwlDrafter):
            raise ValueError(f"HowlDrafter takes an OwlDrafter, not {type(owl).__name__}")
        self.threshold = owl.head.trained_depth if threshold is None else check_number("threshold", threshold)
        super().__init__(SuffixDrafter(memory=memory), owl)

    def start(self, prompt: Sequence[int], target: Target) -> list[Source]:
        suffix, owl = super().start(prompt, target)
        assert isinstance(owl, NeuralSource)
        owl.exclusive = True
        return [_SuffixChain(suffix, owl, prompt, self.threshold), owl]

    def state(self) -> tuple[dict[str, Any], Arrays]:
        config, arrays = super().state()
        return {**config, "threshold": self.threshold}, arrays

    @classmethod
    def from_state(cls, config: dict[str, Any], arrays: Arrays) -> HowlDrafter:
        parts: Any = HybridDrafter.from_state(config, arrays).drafters
        drafter = cls(parts[1], threshold=config["threshold"])
        drafter.drafters = parts
        return drafter

    @classmethod
    def adopt(cls, drafter: Any) -> Any:
        return cls(drafter) if isinstance(drafter, OwlDrafter) else drafter


class _SuffixChain(Source):
    name = "suffix"
    exclusive = True

    def __init__(self, suffix: Source, owl: NeuralSource, prompt: Sequence[int], threshold: float) -> None:
        self._suffix, self._owl, self._tail, self._threshold = suffix, owl, tuple(prompt[-CONTEXT:]), threshold
        self.guesses: list[Guess] = []

    def prepare(self, max_depth: int) -> None:
        context, chain_probability, score, max_length = self._tail, 1.0, 0.0, None
        with LOCK:
            while matches := self._suffix.guess(context, len(self.guesses)):
                kind, tokens, probabilities = max(matches, key=lambda guess: matched_length(guess[0]))
                max_length, chain_probability = max_length or matched_length(kind), chain_probability * probabilities[0]
                if len(self.guesses) >= max_length or chain_probability < _MIN_PROBABILITY:
                    break
                self.guesses.append((kind, tokens[:1], probabilities[:1]))
                context, score = (*context, tokens[0]), score + chain_probability
        if score < self._threshold:
            self.guesses = []
        if self.guesses:
            self._owl.sit_out()

    def guess(self, context: Context, depth: int) -> Sequence[Guess]:
        return self.guesses[depth : depth + 1]

    def extend(self, tokens: Sequence[int]) -> None:
        self._suffix.extend(tokens)
        self._tail, self.guesses = (*self._tail, *tokens)[-CONTEXT:], []

    def close(self) -> None:
        self._suffix.close()
