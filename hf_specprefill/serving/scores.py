"""The logits processors for OpenAI's penalties, biases and log probabilities. Each serves one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .request import Logprob

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Penalties:
    """They count the tokens of the answer alone, which starts after `n_prompt` tokens."""

    def __init__(self, n_prompt: int, frequency: float, presence: float) -> None:
        self._n_prompt, self._frequency, self._presence = n_prompt, frequency, presence

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        answers = input_ids[:, self._n_prompt :]
        counts = torch.zeros_like(scores).scatter_add_(1, answers, scores.new_ones(answers.shape))
        return scores - self._frequency * counts - self._presence * counts.clamp(max=1)


class Biases:
    def __init__(self, biases: dict[int, float], device: torch.device) -> None:
        self._tokens = torch.tensor([*biases], device=device)
        self._values = torch.tensor([*biases.values()], dtype=torch.float32, device=device)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return scores.index_add(1, self._tokens, self._values.to(scores.dtype).expand(len(scores), -1))


class Logprobs:
    """As the first processor, it sees the model's own distribution. `spell` gives a token's bytes."""

    def __init__(self, n_top: int, spell: Callable[[int], bytes]) -> None:
        self._n_top, self._spell = n_top, spell

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._latest = scores.clone()
        return scores

    def of_chosen(self, token: int) -> Logprob:
        return self.of(self._latest, [token])[0]

    def of(self, logits: Tensor, tokens: Sequence[int]) -> list[Logprob]:
        """For the first rows of `logits`, those of the token that follows each."""
        values = logits[: len(tokens)].float().log_softmax(-1).nan_to_num(_LEAST_LOGPROB, 0.0, _LEAST_LOGPROB)
        chosen, (best, others) = values[range(len(tokens)), tokens].tolist(), values.topk(self._n_top)
        return [
            Logprob(self._spell(token), value, [*zip(map(self._spell, top_tokens), top_values, strict=True)])
            for token, value, top_tokens, top_values in zip(tokens, chosen, others.tolist(), best.tolist(), strict=True)
        ]
