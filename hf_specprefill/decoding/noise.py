"""The random numbers of sampling, with the results and the use of the generator of `torch.multinomial`.

The largest probability / noise is an exact sample, and the one that `torch.multinomial` takes. The noise depends only
on the step and the row, and not on the text. So it can be drawn before a step's logits are known.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import torch
from torch import Tensor

from ..engine.runners.graphs import CAPTURE_LOCK

LONGEST_LEAD = 64  # steps by which a row may be ahead of the slowest
NOT_SAMPLABLE = "cannot sample: the probability tensor contains either `inf`, `nan` or element < 0"

_NOISE_BYTES = 1 << 27


class Noise:
    """A table [rows, vocabulary] for each step of a batch. On a CPU it holds uniform numbers, which are quicker."""

    def __init__(self, n_rows: int, device: torch.device, generator: torch.Generator | None = None) -> None:
        self._generator = generator  # the call's own, or None for the one that all calls share
        self._n_rows, self._device, self._is_uniform = n_rows, device, device.type == "cpu" and _is_noise_known()
        self._tables: dict[int, Tensor] = {}
        self._n_drawn = self._n_taken = 0
        self._states: dict[int, Tensor] = {}  # of the generator before each step that was drawn ahead, and after them
        self._foreseen: list[Tensor] = []
        self._origin: tuple[int, bytes, torch.Generator] | None = None

    def horizon(self, vocab_size: int) -> int:
        """The first step whose table may not be held yet."""
        step_bytes = (8 if self._is_uniform else 4) * self._n_rows * vocab_size
        return self._n_taken + max(1, min(LONGEST_LEAD, _NOISE_BYTES // step_bytes))

    def advance(self) -> None:
        """All rows have taken another step."""
        self._tables.pop(self._n_taken, None)
        self._states.pop(self._n_taken, None)
        self._n_taken += 1
        self._n_drawn = max(self._n_drawn, self._n_taken)

    def at(self, step: int, vocab_size: int) -> Tensor:
        while (next_step := self._n_drawn) <= step:
            with CAPTURE_LOCK:
                if (is_ahead := next_step > self._n_taken and not self._generator) and not self._is_untouched():
                    self._states = {next_step: generator_state(self._device)}
                self._tables[next_step] = self._draw((self._n_rows, vocab_size), self._generator)
                if is_ahead:
                    self._states[next_step + 1] = generator_state(self._device)
            self._n_drawn += 1
        return self._tables[step]

    def _draw(self, shape: tuple[int, int], generator: torch.Generator | None) -> Tensor:
        if self._is_uniform:
            return _uniform(shape, generator)
        return torch.empty(shape, dtype=torch.float32, device=self._device).exponential_(generator=generator)

    def _is_untouched(self) -> bool:
        """Whether nothing else has used the generator since the last table was drawn ahead."""
        return self._n_drawn in self._states and generator_state(self._device).equal(self._states[self._n_drawn])

    def rewind(self) -> None:
        """Give back the draws of steps that were never taken, as far as nothing else has drawn since."""
        with CAPTURE_LOCK:
            if self._n_taken in self._states and self._is_untouched():
                set_generator_state(self._states[self._n_taken], self._device)

    def pick(self, probabilities: Tensor, step: int, rows: slice) -> Tensor:
        """A token for each of these rows. It can be asked again about other probabilities."""
        if probabilities.dtype != torch.float32 or probabilities.requires_grad:  # a custom processor has made these
            with CAPTURE_LOCK:
                return torch.multinomial(probabilities, 1, generator=self._generator)[:, 0]
        table = self.at(step, probabilities.shape[1])[rows]
        if not self._is_uniform:
            return _best(probabilities / table)
        # The generator must give a number for every token, but most tokens cannot win.
        possible = torch.from_numpy(np.flatnonzero((probabilities.numpy() != 0).any(0)))
        if not 0 < len(possible) < probabilities.shape[1] // 4:
            return _best(probabilities / _exponential(table))
        return possible[_best(probabilities[:, possible] / _exponential(table[:, possible]))]

    def foresee(self, step: int, row: int, vocab_size: int) -> Tensor:
        """A row's noise on a CPU, if nothing else uses the generator until then. The generator is left as it is."""
        if step < self._n_drawn:
            table = self._tables[step]
        else:
            state = (self._generator or torch.default_generator).get_state()
            if self._origin is None or self._origin[:2] != (self._n_drawn, state.numpy().tobytes()):
                self._origin = self._n_drawn, state.numpy().tobytes(), torch.Generator().set_state(state)
                self._foreseen = []
            while len(self._foreseen) <= step - self._n_drawn:
                self._foreseen.append(self._draw((self._n_rows, vocab_size), self._origin[2]))
            table = self._foreseen[step - self._n_drawn]
        return _exponential(table[row]) if self._is_uniform else table[row]


def generator_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def set_generator_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def _best(scores: Tensor) -> Tensor:
    best, tokens = scores.max(-1)
    if best.isnan().any():
        raise RuntimeError(NOT_SAMPLABLE)
    return tokens


def _uniform(shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")


def _exponential(uniform: Tensor) -> Tensor:
    """torch's `exponential_` on a CPU does this one value at a time."""
    return uniform.neg().log1p_().neg_().float()


@functools.cache
def _is_noise_known() -> bool:
    """Whether this build of torch makes its noise from uniform numbers as `_exponential` does."""
    shape = (16, 300)
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    weights = torch.linspace(1, 2, math.prod(shape), dtype=torch.float32, device="cpu").view(shape)
    tokens = _best(weights / _exponential(_uniform(shape, ours)))
    return tokens.equal(weights.multinomial(1, generator=theirs)[:, 0]) and ours.get_state().equal(theirs.get_state())
