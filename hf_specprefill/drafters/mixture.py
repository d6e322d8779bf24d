"""One calibrated distribution from all drafters' guesses, learned as it runs.

The model is log-linear. Every kind of guess has three weights: a guessed token with probability p gains
`presence + slope * sqrt(p)`, and the outcome "none of these" gains `doubt`. Tokens that several sources agree on
add up their gains. After each real token, one step of gradient ascent raises its likelihood.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Hashable, Sequence
from importlib import resources
from math import exp, sqrt

Evidence = Sequence[tuple[str, Sequence[tuple[Hashable, Sequence[int], Sequence[float]]]]]
"""The guesses about one context, under the names of their sources."""

MAX_KINDS = 1024  # for each source; a source that invents more shares one set of weights among the rest

_UNKNOWN = (-2.0, 3.0, 0.0)  # a new kind of guess is believed at about three quarters of its word
_RATE, _RATE_UNKNOWN, _RATE_DOUBT = 0.02, 0.3, 0.03
_LIMIT = 12.0


@functools.cache
def _prior() -> dict[str, dict[str, list[float]]]:
    """Starting weights for the built-in drafters, fitted by benchmarks/fit_mixture.py."""
    return json.loads(resources.files(__package__).joinpath("data/mixture.json").read_text())["weights"]


class _SourceWeights(dict[Hashable, list[float]]):
    """Kind -> [presence, slope, doubt, learning rate]."""

    def __init__(self, known: dict[str, list[float]] | None = None) -> None:
        self.known = known or {}

    def __missing__(self, kind: Hashable) -> list[float]:
        if len(self) >= MAX_KINDS:
            return self.setdefault("", [*_UNKNOWN, _RATE])
        start = self.known.get(str(kind))
        weights = self[kind] = [*_UNKNOWN, _RATE_UNKNOWN] if start is None else [*start, _RATE][:4]
        return weights


class Mixture:
    def __init__(self, state: dict[str, dict[str, list[float]]] | None = None) -> None:
        self._sources = {name: _SourceWeights(kinds) for name, kinds in (state or {}).items()}

    def state(self) -> dict[str, dict[str, list[float]]]:
        return {
            name: {**weights.known, **{str(kind): list(values) for kind, values in weights.items()}}
            for name, weights in self._sources.items()
        }

    def _weights(self, name: str) -> _SourceWeights:
        if name not in self._sources:
            self._sources[name] = _SourceWeights(_prior().get(name.partition("#")[0]))
        return self._sources[name]

    def odds(self, evidence: Evidence) -> tuple[dict[int, float], float]:
        """Each guessed token's log weight, and the log weight of every other outcome together."""
        scores: dict[int, float] = {}
        score, none = scores.get, self._weights("")["doubt"][2]
        for name, guesses in evidence:
            weights = self._weights(name)
            for kind, tokens, probabilities in guesses:
                presence, slope, doubt, _ = weights[kind]
                none += doubt
                for token, root in zip(tokens, map(sqrt, probabilities), strict=False):
                    scores[token] = score(token, 0.0) + presence + slope * root
        return scores, none

    def rank(self, evidence: Evidence) -> list[tuple[float, int]]:
        """(probability, token) of every guessed token, most likely first."""
        scores, none = self.odds(evidence)
        peak = max(none, max(scores.values(), default=none))
        weights = [exp(score - peak) for score in scores.values()]
        scale = 1 / (sum(weights) + exp(none - peak))
        return sorted(zip([weight * scale for weight in weights], scores, strict=True), reverse=True)

    def credit(self, evidence: Evidence, token: int) -> str:
        """The source whose guesses raised `token` most."""
        best, winner = -float("inf"), ""
        for name, guesses in evidence:
            gains = [
                (weights := self._weights(name)[kind])[0] + weights[1] * sqrt(probabilities[tokens.index(token)])
                for kind, tokens, probabilities in guesses
                if token in tokens
            ]
            if gains and sum(gains) > best:
                best, winner = sum(gains), name
        return winner

    def learn(self, evidence: Evidence, ranked: Sequence[tuple[float, int]], actual: int) -> None:
        """Learn that `actual` came next. `ranked` is what `rank` made of the evidence."""
        errors = {token: (token == actual) - probability for probability, token in ranked}
        none = -sum(errors.values())
        shared = self._weights("")["doubt"]
        shared[2] = _clip(shared[2] + _RATE_DOUBT * none)
        for name, guesses in evidence:
            for kind, tokens, probabilities in guesses:
                weights = self._weights(name)[kind]
                presence, slope, doubt, rate = weights
                for token, probability in zip(tokens, probabilities, strict=False):
                    step = rate * errors[token]
                    presence += step
                    slope += step * sqrt(probability)
                weights[:] = _clip(presence), _clip(slope), _clip(doubt + rate * none), max(_RATE, rate * 0.99)


def _clip(weight: float) -> float:
    return -_LIMIT if weight < -_LIMIT else _LIMIT if weight > _LIMIT else weight
