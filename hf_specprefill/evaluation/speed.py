"""The speed benchmark: every set-up answers a prompt before any moves on, so that they share the machine's noise."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from ..compat.options import end_token_ids
from ..compat.versions import CACHE
from ..drafters import SelfDrafter
from ..drafters.suffix import common_prefix
from ..integration.api import enable, last_stats
from ..integration.install import attachment_of
from ..quantisation.quantize import quantize
from .parity import Difference, first_differences
from .peer import PEERS, Q4_LOOKUPS, LlamaCpp
from .setups import STOCK, make_drafter
from .workloads import Prompt, encode, sampling_options

_STOCK_DRAFTING = ("lookup", "assistant")  # its loop reads the whole prompt again on top of a filled cache
_UNBATCHED = (*_STOCK_DRAFTING, *PEERS)


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int = 128
    temperature: float = 0.0
    tree_size: int | None = None
    fresh: bool = False
    share_prefill: bool = False
    top_p: float | None = None
    min_new_tokens: int = 0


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
    prefilled_tokens: int | None = None


class Clock:
    """A streamer that notes when tokens arrive. The first to arrive are the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _copy_to_convert(model: PreTrainedModel) -> Any:
    """A copy whose parameters share the model's memory until a conversion replaces them, which saves many seconds."""
    plain = [parameter for parameter in model.parameters() if type(parameter) is torch.nn.Parameter]
    return copy.deepcopy(model, {id(one): torch.nn.Parameter(one.data, one.requires_grad) for one in plain})


class Benchmark:
    """`assistant` is the small model of the set-up of that name, and `compressor` that of `compressed`."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Any,
        setups: Sequence[str],
        settings: Settings,
        drafter: str | Sequence[str] | None = None,
        *,
        assistant: Any = None,
        compressor: Any = None,
    ) -> None:
        if "compressed" in setups and (compressor is None or settings.share_prefill):
            raise ValueError("the set-up compressed needs --keep, and cannot share a prefill")
        if "assistant" in setups and (
            assistant is None
            or assistant.config.get_text_config().vocab_size != model.config.get_text_config().vocab_size
        ):
            raise ValueError("the set-up assistant needs an --assistant with the model's vocabulary")
        self.model, self._tokenizer, self.settings, self._compressor = model, tokenizer, settings, compressor
        narrow = model.dtype != torch.float32
        self._setups = [name for name in setups if narrow or name != "stock-fp32" or "stock" not in setups]
        # A CPU runs several tokens at once faster in fp32, so stock's own drafting gets that.
        self._in_fp32 = {"stock-fp32", *_STOCK_DRAFTING} if model.device.type == "cpu" else {"stock-fp32"}
        self._wide = _copy_to_convert(model).float() if narrow and self._in_fp32 & set(setups) else model
        self._assistant = assistant
        if not set(setups) <= set(STOCK) or settings.share_prefill:
            enable(model, None, prefix_cache=0)  # every set-up has to read the prompt
        self._models = dict.fromkeys(setups, model) | dict.fromkeys(self._in_fp32, self._wide)
        if "ours-q4_0" in setups:
            self._models["ours-q4_0"] = quantize(_copy_to_convert(model), "q4_0")
        sources = [drafter] if isinstance(drafter, str) else drafter or []
        drafting = [name for name in setups if name not in (*STOCK, *PEERS, "kernels")]
        self._drafters = {name: make_drafter(name, self._models[name], tokenizer, sources) for name in drafting}
        self._peers: dict[bool, LlamaCpp] = {}  # by whether it is in Q4_0
        self._peer_window = 0
        self._prefix: list[int] = []
        self._cache = DynamicCache()
        self._ends = end_token_ids(model.generation_config)
        # Reads the weights from disk, with no drafter watching.
        inputs = encode([[{"role": "user", "content": "Hello"}]], tokenizer, model)
        for used in {model, *self._models.values(), assistant or model}:
            used.generate(**inputs, max_new_tokens=2, do_sample=False)
        if (attachment := attachment_of(model)) and any(one.needs.rounded_copy for one in self._drafters.values()):
            attachment.rounded_copy(attachment.engine.get(model), SelfDrafter())  # so that no timed call makes it
        self._measured = 0

    def expect(self, batches: Sequence[Sequence[Prompt]]) -> None:
        """Check that every prompt fits, and give llama.cpp a cache that is large enough for all."""
        needed = max(self._encode(batch)["input_ids"].shape[1] for batch in batches) + self.settings.max_new_tokens
        if len(batches[0]) == 1 and needed > self._peer_window:
            kinds = {name in Q4_LOOKUPS for name in self._setups if name in PEERS}
            self._peers = {in_q4: LlamaCpp(self.model, needed, in_q4=in_q4) for in_q4 in kinds}
            self._peer_window = needed

    def _encode(self, batch: Sequence[Prompt]) -> dict[str, Tensor]:
        return encode([prompt.messages for prompt in batch], self._tokenizer, self.model)

    def measure(self, batch: Sequence[Prompt]) -> list[Run]:
        """One run of each set-up on a batch of prompts. The order rotates from one batch to the next."""
        self.expect([batch])
        inputs = self._encode(batch)
        group = batch[0].group if len(batch) == 1 else f"batch of {len(batch)}"
        setups = [name for name in self._setups if name not in _UNBATCHED or len(batch) == 1]
        if self.settings.share_prefill:
            self._prefill(inputs["input_ids"])
        shift = self._measured % max(1, len(setups))
        self._measured += 1
        results = {
            name: (self._run_peer(name, group, inputs), None) if name in PEERS else self._run(name, group, inputs)
            for name in setups[shift:] + setups[:shift]
        }
        for name, (run, _) in results.items():
            run.compared_with = next((other for other in self._references(name) if other in results), None)
            if run.compared_with == name:
                run.compared_with = None
            if run.compared_with is not None:
                reference, logits = results[run.compared_with]
                run.differences = first_differences(reference.tokens, run.tokens, logits)
        return [results[name][0] for name in setups]

    def _references(self, name: str) -> list[str]:
        """The set-ups whose tokens this one should give."""
        if name in ("compressed", "ours-q4_0"):
            return []
        if name in PEERS:
            return ["llama.cpp-q4_0" if name in Q4_LOOKUPS else "llama.cpp"]
        return ["stock-fp32"] if name in self._in_fp32 and self._wide is not self.model else ["stock", "kernels"]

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

    def _options(self) -> dict[str, Any]:
        settings = self.settings
        options = {**sampling_options(settings.temperature), "max_new_tokens": settings.max_new_tokens}
        if settings.temperature and settings.top_p is not None:
            options["top_p"] = settings.top_p
        if settings.min_new_tokens:
            options["min_new_tokens"] = settings.min_new_tokens
        return options

    def _run_peer(self, name: str, group: str, inputs: dict[str, Tensor]) -> Run:
        peer = self._peers[name in Q4_LOOKUPS]
        prompt, config = inputs["input_ids"][0].tolist(), self.model.generation_config
        peer.hold(prompt[:-1] if self.settings.share_prefill else [])
        options = {"top_k": 50 if config.top_k is None else config.top_k, "top_p": config.top_p or 1, **self._options()}
        times, tokens = [time.perf_counter()], []
        for new in peer.generate(prompt, PEERS[name], self._ends, options, self._measured):
            times.append(time.perf_counter())
            tokens += new
        seconds = times[1] - times[0], time.perf_counter() - times[1]
        return Run(name, group, len(prompt), [tokens], *seconds, len(times) - 1, backend="llama.cpp")

    def _run(self, name: str, group: str, inputs: dict[str, Tensor]) -> tuple[Run, Sequence[Tensor] | None]:
        settings, clock, options = self.settings, Clock(), self._options()
        model = self._models[name]
        if name == "lookup":
            options["prompt_lookup_num_tokens"] = 10
        elif name == "assistant":
            options["assistant_model"] = self._assistant
        elif name in STOCK and len(self._setups) > 1:  # its logits explain where another set-up parts from it
            options.update(return_dict_in_generate=True, output_logits=not settings.temperature)
        elif name in self._drafters:
            options.update(assistant_model=self._drafters[name], tree_size=settings.tree_size)
            if settings.fresh:
                self._drafters[name].reset()
        if name == "compressed":
            self._compressor.reset()
            options["prompt_compressor"] = self._compressor
        if settings.share_prefill and name not in _STOCK_DRAFTING:
            options[CACHE] = cache = DynamicCache()
            for index, layer in enumerate(self._cache.layers):
                cache.update(layer.keys.to(model.dtype), layer.values.to(model.dtype), index)
        torch.manual_seed(self._measured)
        start = time.perf_counter()
        if name in STOCK:
            output = type(model).generate(model, **inputs, **options, streamer=clock)
        else:
            output = model.generate(**inputs, **options, streamer=clock)
        end = time.perf_counter()

        rows = getattr(output, "sequences", output)[:, inputs["input_ids"].shape[1] :].tolist()
        tokens = [row[: next((i + 1 for i, token in enumerate(row) if token in self._ends), None)] for row in rows]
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
                run.prefilled_tokens = stats.prefilled_tokens
        return run, getattr(output, "logits", None)
