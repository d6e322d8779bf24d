"""The speed benchmark fitted to a budget of time, with the set-ups that matter to someone who has one model."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ..engine.memory import free_bytes
from ..integration.self_draft import self_draft_pays
from ..quantisation.quantize import can_quantize
from .setups import STOCK
from .speed import Benchmark, Run, Settings
from .workloads import Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PROBE_TOKENS = 4
_FEWEST_TOKENS = 24  # in a shorter answer, drafters hardly get going
_WANTED_PROMPTS = 6
_CLEARLY, _SHORT_PROMPT = 1.25, 256


def setups_for(model: PreTrainedModel) -> list[str]:
    """Stock and ours, and whichever other set-ups this model allows and the free memory holds."""
    setups = ["stock", "ours"]
    if model.device.type != "cpu":
        return setups
    size, room = sum(parameter.nbytes for parameter in model.parameters()), free_bytes(model.device) / 2
    if self_draft_pays(model):
        setups.append("ours-self")
    if can_quantize(model) and size / 2 <= room:
        setups.append("ours-q4_0")
    # Many CPUs run fp32 faster than 16 bits, and the verdict is against the faster of the two.
    is_plain = all(type(one) is torch.nn.Parameter and one.is_floating_point() for one in model.parameters())
    if is_plain and model.dtype != torch.float32 and 3 * size <= room:
        setups.insert(1, "stock-fp32")
    return setups


class QuickBenchmark(Benchmark):
    def __init__(
        self, model: PreTrainedModel, tokenizer: Any, temperature: float, drafters: Sequence[str] | None
    ) -> None:
        super().__init__(model, tokenizer, setups_for(model), Settings(temperature=temperature), drafters)

    def within(self, seconds: float, prompts: Sequence[Prompt]) -> Iterator[list[Run]]:
        """The runs on the first prompt, and on each later one that is likely to end in time."""
        deadline = time.monotonic() + seconds
        self.expect([[prompt] for prompt in prompts])
        share = seconds / min(len(prompts), _WANTED_PROMPTS)
        seconds_of = {name: self._seconds_per_token(name) for name in self._setups if name in STOCK}
        # Where fp32 is the slower stock, it would only use up the time. After a long prompt it can be the faster again.
        is_short = all(self._encode([prompt])["input_ids"].shape[1] <= _SHORT_PROMPT for prompt in prompts)
        if is_short and seconds_of.get("stock-fp32", 0) > _CLEARLY * seconds_of["stock"]:
            self._setups.remove("stock-fp32")
            del seconds_of["stock-fp32"]
        # Our set-ups together are taken to need half of stock's time, and half of the share is for reading the prompt.
        affordable = int(share / 2 / (sum(seconds_of.values()) + seconds_of["stock"] / 2))
        most = min(self.settings.max_new_tokens, max(_FEWEST_TOKENS, affordable))
        self.settings = replace(self.settings, max_new_tokens=most)
        runs: list[Run] = []
        for prompt in prompts:
            if runs and time.monotonic() + self._expected_seconds(prompt, runs) > deadline:
                continue  # a shorter one may still fit
            runs += (new := self.measure([prompt]))
            yield new

    def _seconds_per_token(self, setup: str) -> float:
        model = self._models[setup]
        inputs = self._encode([Prompt("", [{"role": "user", "content": "Hello"}])])
        inputs = {name: tensor[:, -1:] for name, tensor in inputs.items()}
        start = time.monotonic()
        type(model).generate(model, **inputs, max_new_tokens=_PROBE_TOKENS, min_new_tokens=_PROBE_TOKENS)
        return (time.monotonic() - start) / _PROBE_TOKENS

    def _expected_seconds(self, prompt: Prompt, runs: Sequence[Run]) -> float:
        n_read = sum(run.prompt_tokens for run in runs) / len(self._setups)
        reading = sum(run.first_token_seconds for run in runs) / n_read * self._encode([prompt])["input_ids"].shape[1]
        return reading + sum(run.decode_seconds for run in runs) / self._measured
