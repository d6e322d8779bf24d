"""The speed benchmark: every set-up answers a prompt before any moves on, so that they share the machine's noise."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ..compat.versions import CACHE
from ..drafters.suffix import common_prefix
from ..integration.api import enable, last_stats
from .parity import Difference, first_differences
from .setups import STOCK, make_drafter
from .workloads import Prompt, encode, sampling_options


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int = 128
    temperature: float = 0.0
    tree_size: int | None = None
    fresh: bool = False
    share_prefill: bool = False


@dataclass
class Run:
    setup: str
    group: str
    prompt_tokens: int
    tokens: list[list[int]]
    first_token_seconds: float
    decode_seconds: float
    passes: int
    draft_seconds: float | None = None
    backend: str = "stock"
    fallback: str | None = None
    compared_with: str | None = None
    differences: list[Difference] | None = None


class _Clock:
    """A streamer that notes when tokens arrive. The first to arrive are the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Benchmark:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        setups: Sequence[str],
        settings: Settings,
        drafter: str | Sequence[str] | None = None,
    ) -> None:
        self.model, self._tokenizer, self.settings = model, tokenizer, settings
        narrow = model.dtype != torch.float32
        self._setups = [name for name in setups if narrow or name != "stock-fp32" or "stock" not in setups]
        # A CPU runs several tokens at once faster in fp32, so prompt lookup gets that.
        self._in_fp32 = {"stock-fp32", "lookup"} if model.device.type == "cpu" else {"stock-fp32"}
        self._wide = copy.deepcopy(model).float() if narrow and self._in_fp32 & set(setups) else model
        enable(model, None)
        sources = [drafter] if isinstance(drafter, str) else drafter or []
        drafting = [name for name in setups if name not in (*STOCK, "kernels")]
        self._drafters = {name: make_drafter(name, model, tokenizer, sources) for name in drafting}
        if settings.share_prefill and set(setups) & set(STOCK):
            raise ValueError("--share-prefill is for our own set-ups only")
        self._prefix: list[int] = []
        self._cache = DynamicCache()
        # Reads the weights from disk, with no drafter watching.
        inputs = encode([[{"role": "user", "content": "Hello"}]], tokenizer, model)
        for used in {model, self._wide}:
            used.generate(**inputs, max_new_tokens=2, do_sample=False)
        self._measured = 0

    def measure(self, batch: Sequence[Prompt]) -> list[Run]:
        """One run of each set-up on a batch of prompts. The order rotates from one batch to the next."""
        inputs = encode([prompt.messages for prompt in batch], self._tokenizer, self.model)
        group = batch[0].group if len(batch) == 1 else f"batch of {len(batch)}"
        setups = [name for name in self._setups if name != "lookup" or len(batch) == 1]  # it takes no batches
        if self.settings.share_prefill:
            self._prefill(inputs["input_ids"])
        shift = self._measured % max(1, len(setups))
        self._measured += 1
        results = {name: self._run(name, group, inputs) for name in setups[shift:] + setups[:shift]}
        for name, (run, _) in results.items():
            references = (
                ["stock-fp32"] if name in self._in_fp32 and self._wide is not self.model else ["stock", "kernels"]
            )
            run.compared_with = next((other for other in references if other in results), None)
            if run.compared_with == name:
                run.compared_with = None
            if run.compared_with is not None:
                reference, logits = results[run.compared_with]
                run.differences = first_differences(reference.tokens, run.tokens, logits)
        return [results[name][0] for name in setups]

    def _prefill(self, input_ids: Tensor) -> None:
        """Cache all of a prompt but its last token, keeping what it shares with the prompt before."""
        if len(input_ids) > 1:
            raise ValueError("--share-prefill takes no batches")
        prefix = input_ids[0, :-1].tolist()
        shared = common_prefix(self._prefix, prefix[:-1])
        if not shared:
            self._cache = DynamicCache()
        elif shared < len(self._prefix):
            self._cache.crop(shared - len(self._prefix))
        if prefix:
            ids = input_ids[:, :-1]
            self.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, **{CACHE: self._cache})
        self._prefix = prefix

    def _run(self, name: str, group: str, inputs: dict[str, Tensor]) -> tuple[Run, Sequence[Tensor] | None]:
        settings, clock = self.settings, _Clock()
        model = self._wide if name in self._in_fp32 else self.model
        options = {**sampling_options(settings.temperature), "max_new_tokens": settings.max_new_tokens}
        if name == "lookup":
            options["prompt_lookup_num_tokens"] = 10
        elif name in STOCK:
            options.update(return_dict_in_generate=True, output_logits=not settings.temperature)
        elif name in self._drafters:
            options.update(assistant_model=self._drafters[name], tree_size=settings.tree_size)
            if settings.fresh:
                self._drafters[name].reset()
        if settings.share_prefill:
            options[CACHE] = copy.deepcopy(self._cache)
        torch.manual_seed(self._measured)
        start = time.perf_counter()
        if name in STOCK:
            output = type(model).generate(model, **inputs, **options, streamer=clock)
        else:
            output = model.generate(**inputs, **options, streamer=clock)
        end = time.perf_counter()

        ends = torch.tensor(model.generation_config.eos_token_id or []).flatten().tolist()
        rows = getattr(output, "sequences", output)[:, inputs["input_ids"].shape[1] :].tolist()
        tokens = [row[: next((i + 1 for i, token in enumerate(row) if token in ends), None)] for row in rows]
        run = Run(
            name,
            group,
            int(inputs["attention_mask"].sum()),
            tokens,
            clock.times[1] - start,
            end - clock.times[1],
            len(clock.times) - 1,
        )
        if name not in STOCK and (stats := last_stats(model)) is not None:
            run.backend, run.fallback = stats.backend, stats.fallback
            if stats.fallback is None:
                run.passes, run.draft_seconds = stats.target_passes, stats.seconds.get("draft")
        return run, getattr(output, "logits", None)
