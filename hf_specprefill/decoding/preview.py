"""Foreseeing which token the caller's options would choose from some logits, without any effect on the real choice.

A sampled token is the one with the best score after noise has been added. The noise comes from torch's generator and
does not depend on the text, so a copy of the generator tells it in advance. A drafter whose logits are close to the
target's is then right about as often as in greedy decoding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import TemperatureLogitsWarper

from ..drafters.neural import Path
from ..kernels.reference import TorchBackend
from .processors import are_stateless, end_tokens, for_row
from .row import Row
from .sampling import foreseen_noise
from .transcript import Transcript

Scores = tuple[Sequence[int], Sequence[float]]
"""The best tokens, and how far each lies below the first, in the units of the logits."""

N_CANDIDATES = 6


class Preview:
    """A processor that is not known may keep a state, so it is never shown a draft."""

    def __init__(self, transcript: Transcript, backend: TorchBackend) -> None:
        self._transcript, self._backend, self._prompts = transcript, backend, transcript.input_ids
        known = [one for one in transcript.processors if are_stateless([one])]
        self._processors = [for_row(known, row) for row in range(len(self._prompts))]
        self._temperature = math.prod(one.temperature for one in known if type(one) is TemperatureLogitsWarper)
        self.is_plain = not known and not transcript.sampled
        """Whether the logits are the scores."""
        self.ends = end_tokens(transcript.criteria)
        self._generator = torch.Generator()
        self._noise: dict[int, Tensor] = {}
        self._next_step = 0

    def restart(self) -> None:
        """Look at the generator again, which anything may have used since the last pass."""
        if self._transcript.sampled:
            self._generator.set_state(torch.get_rng_state())
            self._noise = dict(self._transcript.noise)
            self._next_step = max(self._transcript.steps, 1 + max(self._noise, default=-1))

    def scores(self, row: Row, path: Path, logits: Tensor) -> Scores:
        """The scores for the token that follows a row's drafted `path`, from its `logits` [vocabulary]."""
        input_ids = torch.cat([self._prompts[row.index], self._prompts.new_tensor([*row.new, *path])])[None]
        scores = self._processors[row.index](input_ids, logits[None].to(torch.float32, copy=True))
        if self._transcript.sampled:
            scores = scores - self._noise_at(len(row.new) + len(path), len(logits))[row.index].log()
        (tokens,), (probabilities,) = self._backend.top(scores, min(N_CANDIDATES, len(logits)))
        return as_scores(tokens, probabilities, self._temperature)

    def _noise_at(self, step: int, vocab_size: int) -> Tensor:
        while self._next_step <= step:
            self._noise[self._next_step] = foreseen_noise((len(self._prompts), vocab_size), self._generator)
            self._next_step += 1
        return self._noise[step]


def as_scores(tokens: Sequence[int], probabilities: Sequence[float], temperature: float = 1.0) -> Scores:
    """The result of a backend's `top` as scores. There are none if the logits were not finite."""
    gaps = [temperature * math.log(probabilities[0] / p) for p in probabilities if p > 0]
    return tokens[: len(gaps)], gaps
