"""How the time of a pass grows with its number of tokens, learned from the passes themselves.

Log time is a level plus a curve that is linear between fixed sizes, tracked by a Kalman filter. The level moves
freely, so a busy machine or a growing context does not bend the curve. The curve starts from a guess, so no pass is
spent on measuring, and drifts back towards it, so that a size that once looked slow is tried again.
"""

from __future__ import annotations

from collections import Counter, deque
from math import exp, log, sqrt

import numpy as np

MAX_NODES = 1024

_KNOTS = np.array([*range(1, 11), 12, 15, 18, 24, 32, 48, 64, 96, 128, 256, 512, MAX_NODES])
_WIDTHS = np.diff(np.log(_KNOTS))
# Row n holds a 1 for the level, then how much of each segment of the curve lies below n tokens.
_BASIS = np.column_stack(
    [np.ones(MAX_NODES + 1), np.clip((np.arange(MAX_NODES + 1)[:, None] - _KNOTS[:-1]) / np.diff(_KNOTS), 0, 1)]
)
_FIRST_NOISE, _LEAST_NOISE = 0.06**2, 0.05**2  # the variance of one timing's logarithm, which is learned too
_NOISE_RATE = 0.1
_LEVEL_RATE, _LARGEST_SURPRISE = 0.2, 0.3  # for following the level between bursts
_LEVEL_DRIFT, _FORGETTING = 0.03**2, 0.005
# A change of level can be mistaken for a steep curve, after which only one size is chosen and nothing corrects it. So
# once this many timings in a row had the same size, the curve drifts back to its guess faster.
_STUCK, _FORGETTING_WHEN_STUCK = 6, 0.04


class CostCurve:
    def __init__(self, free_tokens: float) -> None:
        """`free_tokens` is the guess: the number of tokens whose arithmetic takes as long as reading the weights."""
        self.free_tokens = free_tokens
        self._prior_mean = np.append(0.0, np.diff(np.log(np.hypot(1, _KNOTS / free_tokens))))
        self._prior_spread = np.zeros((len(_KNOTS), len(_KNOTS)))
        apart = np.subtract.outer(np.log(_KNOTS[1:]), np.log(_KNOTS[1:]))
        smooth = 0.3**2 * np.outer(_WIDTHS, _WIDTHS) * np.exp(-(apart**2) / 2)
        self._prior_spread[1:, 1:] = smooth + np.diag(0.1**2 * _WIDTHS)
        self.mean, self.spread = self._prior_mean.copy(), self._prior_spread.copy()
        self.passes = 0
        self._noise = _FIRST_NOISE
        self._measured: Counter[int] = Counter()
        self._latest: deque[int] = deque(maxlen=_STUCK)
        self._planned: list[float] | None = None
        self._relative: list[float] | None = None
        self._random = np.random.default_rng(0)

    def relative(self) -> list[float]:
        """The estimated time of a pass of n tokens at index n, in units of a one-token pass. It never falls."""
        if self._relative is None:
            self._relative = _curve(self.mean[1:])
        return self._relative

    def share_of(self, other: CostCurve) -> float | None:
        """The time of a one-token pass against the other curve's, or None until both have been measured."""
        return exp(self.mean[0] - other.mean[0]) if min(self.passes, other.passes) > 1 else None

    def for_planning(self) -> list[float]:
        """Like `relative`, but while passes are being timed, a draw from the curves that are still plausible.

        Sizes then vary as much as the curve is in doubt (Thompson sampling). Passes of one size teach nothing.
        """
        if self._planned is None:
            doubt = np.linalg.cholesky(self.spread[1:, 1:]) @ self._random.standard_normal(len(_WIDTHS))
            self._planned = _curve(self.mean[1:] + doubt * self._in_burst())
        return self._planned

    def _in_burst(self) -> bool:
        """An update costs as much as drafting a small tree, so a known curve is only kept up in bursts."""
        return self.passes < 32 or self.passes % 64 < 8

    def record(self, tokens: int, seconds: float) -> None:
        in_burst = self._in_burst()
        self.passes += 1
        if self.passes == 1 or seconds <= 0:  # the first pass of a process also pays for cold caches
            return
        self.spread[0, 0] += _LEVEL_DRIFT
        if self._measured[tokens] >= 6 and not (in_burst or self._in_burst()):
            surprise = log(seconds / self.relative()[min(tokens, MAX_NODES)]) - self.mean[0]
            self.mean[0] += _LEVEL_RATE * min(max(surprise, -_LARGEST_SURPRISE), _LARGEST_SURPRISE)
            return
        self._measured[tokens] += 1
        self._planned = self._relative = None
        row = _BASIS[min(tokens, MAX_NODES)]
        if self.passes == 2:
            self.spread[0, 0] = 100.0
        self._latest.append(tokens)
        forgetting = _FORGETTING_WHEN_STUCK if self._latest.count(tokens) == _STUCK else _FORGETTING
        keep = np.append(1.0, np.full(len(row) - 1, 1 - forgetting))
        self.mean = self._prior_mean + keep * (self.mean - self._prior_mean)
        self.spread = self._prior_spread + np.outer(keep, keep) * (self.spread - self._prior_spread)

        towards = self.spread @ row
        variance = row @ towards + self._noise
        bound = 2 * sqrt(variance)  # one stall must not count as much as it took
        surprise = min(max(log(seconds) - row @ self.mean, -2 * bound), bound)
        self.mean += towards * (surprise / variance)
        self.spread -= np.outer(towards, towards / variance)
        self._noise = max(_LEAST_NOISE, self._noise * (1 + _NOISE_RATE * (min(surprise**2 / variance, 4) - 1)))

    def state(self) -> dict[str, object]:
        return {"free_tokens": self.free_tokens, "mean": self.mean.tolist(), "spread": self.spread.tolist()}

    @classmethod
    def from_state(cls, state: dict) -> CostCurve:
        curve = cls(state["free_tokens"])
        curve.mean = np.array(state["mean"], float).reshape(curve.mean.shape)
        curve.spread = np.array(state["spread"], float).reshape(curve.spread.shape)
        return curve  # with no passes counted, the level is measured afresh


def _curve(rises: np.ndarray) -> list[float]:
    at_knots = np.append(0.0, np.maximum(rises, 0.002).cumsum())
    return np.exp(np.interp(np.arange(MAX_NODES + 1), _KNOTS, at_knots)).tolist()
