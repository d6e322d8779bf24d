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
from math import exp, inf, sqrt
from typing import Any

from . import native

Evidence = Sequence[tuple[str, Sequence[tuple[Hashable, Sequence[int], Sequence[float]]]]]
"""The guesses about one context, under the names of their sources."""
Ranked = list[tuple[float, int]]

MAX_KINDS = 1024  # for each source; a source that invents more shares one set of weights among the rest

_UNKNOWN = (-2.0, 3.0, 0.0)  # a new kind of guess is believed at about three quarters of its word
_RATE, _RATE_UNKNOWN, _RATE_DOUBT = 0.02, 0.3, 0.03
_RATE_DECAY = 0.99  # native.cpp has a copy
_LIMIT = 12.0


@functools.cache
def _prior(beside_head: bool) -> dict[str, dict[str, list[float]]]:
    """Starting weights for the built-in drafters, fitted by benchmarks/fit_mixture.py.

    A head knows much of what the others know, so in its company they have other weights.
    """
    stored = json.loads(resources.files(__package__).joinpath("data/mixture.json").read_text())
    return stored["beside_head" if beside_head else "weights"]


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


class _Weights(dict[str, _SourceWeights]):
    beside_head = False

    def __missing__(self, name: str) -> _SourceWeights:
        weights = self[name] = _SourceWeights(_prior(self.beside_head).get(name))
        return weights


class DraftRanker:
    def __init__(self, state: dict[str, Any] | None = None, *, beside_head: bool = False) -> None:
        state = state or {"doubt": 0.0, "sources": {}, "beside_head": beside_head}
        self._doubt = float(state["doubt"])  # shared by all guesses, so that a hard text is noticed quickly
        self._weights = _Weights({name: _SourceWeights(kinds) for name, kinds in state["sources"].items()})
        self._weights.beside_head = bool(state.get("beside_head"))

    def introduce(self, name: str, prior: str) -> None:
        """Give a source that is new to this ranker the starting weights of a built-in one."""
        self._weights.setdefault(name, _SourceWeights(_prior(self._weights.beside_head).get(prior)))

    def state(self) -> dict[str, Any]:
        sources = {
            name: {**weights.known, **{str(kind): list(values) for kind, values in weights.items()}}
            for name, weights in self._weights.items()
        }
        return {"doubt": self._doubt, "sources": sources, "beside_head": self._weights.beside_head}

    def rank(self, evidence: Evidence) -> Ranked:
        """(probability, token) of every guessed token, most likely first."""
        return (native.compiled.rank if native.compiled else _rank)(evidence, self._weights, self._doubt)

    def learn(self, evidence: Evidence, ranked: Ranked, actual: int) -> None:
        """Learn that `actual` came next. `ranked` is what `rank` made of the evidence."""
        learn = native.compiled.learn if native.compiled else _learn
        error = learn(evidence, self._weights, ranked, actual, _RATE, _LIMIT)
        self._doubt = min(max(self._doubt + _RATE_DOUBT * error, -_LIMIT), _LIMIT)

    def credit(self, evidence: Evidence, token: int) -> str:
        """The source whose guess raised `token` most."""
        best, winner = -inf, ""
        for name, guesses in evidence:
            for kind, tokens, probabilities in guesses:
                if token in tokens:
                    weights = self._weights[name][kind]
                    gain = weights[0] + weights[1] * sqrt(probabilities[tokens.index(token)])
                    if gain > best:
                        best, winner = gain, name
        return winner


def _rank(evidence: Evidence, weights: _Weights, none_score: float) -> Ranked:
    scores: dict[int, float] = {}
    for name, guesses in evidence:
        for kind, tokens, probabilities in guesses:
            presence, slope, doubt, _ = weights[name][kind]
            none_score += doubt
            for token, probability in zip(tokens, probabilities, strict=False):
                if not 0 <= probability <= 1.001:
                    raise ValueError("a guess has a probability outside 0 to 1")
                scores[token] = scores.get(token, 0.0) + (presence + slope * sqrt(probability))
    peak = max(none_score, max(scores.values(), default=none_score))
    odds = [exp(score - peak) for score in scores.values()]
    total = sum(odds) + exp(none_score - peak)
    return sorted(zip([odd / total for odd in odds], scores, strict=True), reverse=True)


def _learn(evidence: Evidence, weights: _Weights, ranked: Ranked, actual: int, min_rate: float, limit: float) -> float:
    """Step the weights along the gradient, and return how far "none of these" was underrated."""
    errors = {token: (token == actual) - probability for probability, token in ranked}
    none_error = -sum(errors.values())
    for name, guesses in evidence:
        for kind, tokens, probabilities in guesses:
            presence, slope, doubt, rate = kind_weights = weights[name][kind]
            for token, probability in zip(tokens, probabilities, strict=False):
                presence += rate * errors[token]
                slope += rate * errors[token] * sqrt(probability)
            stepped = (presence, slope, doubt + rate * none_error, max(min_rate, rate * _RATE_DECAY))
            kind_weights[:] = [min(max(weight, -limit), limit) for weight in stepped]
    return none_error
