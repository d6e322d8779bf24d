"""The cost of a prefill and of one pass, by context length, for each engine and against the machine's limits."""

from __future__ import annotations

import copy
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from transformers import DynamicCache, PreTrainedModel

from ..compat.versions import CACHE
from ..engine.cache.state import SequenceState
from ..engine.engine import Engine
from ..engine.passes import Pass
from ..errors import Unsupported
from ..kernels.cpu.backend import NativeBackend
from ..models.families import max_positions
from .machine import (
    Arithmetic,
    Bandwidth,
    Peak,
    interleaved,
    prefill_operations,
    state_bytes,
    timed,
    token_operations,
    weight_bytes,
)
from .peer import LlamaCpp
from .speed_report import header, markdown, title

FORMAT, VERSION = "hf_specprefill.sweep", 1
ENGINES = ("stock", "stock-fp32", "llama.cpp", "llama.cpp-flash", "ours")

_PASSES = 11  # timings of each pass
_PEAKS = 3  # timings of the multiply instructions after each prefill


class Contender(Protocol):
    def prefill(self, tokens: Sequence[int]) -> None:
        """Forget everything, read a prompt, and compute its last logits."""

    def step(self, tokens: Sequence[int]) -> None:
        """Compute the logits of a chain of tokens after the prompt, and forget them."""


class _Stock:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def prefill(self, tokens: Sequence[int]) -> None:
        self._cache = DynamicCache()
        self._run(tokens, 1)

    def step(self, tokens: Sequence[int]) -> None:
        self._run(tokens, 0)
        self._cache.crop(-len(tokens))

    @torch.no_grad()
    def _run(self, tokens: Sequence[int], logits: int) -> None:
        self._model(torch.tensor([tokens], device=self._model.device), logits_to_keep=logits, **{CACHE: self._cache})


class _Peer:
    def __init__(self, peer: LlamaCpp) -> None:
        self._peer = peer

    def prefill(self, tokens: Sequence[int]) -> None:
        self._peer.rewind(0)
        self._peer.feed(tokens)

    def step(self, tokens: Sequence[int]) -> None:
        self._peer.feed(tokens, every_logit=True)
        self._peer.rewind(len(self._peer.tokens) - len(tokens))


class _Ours:
    def __init__(self, model: PreTrainedModel) -> None:
        self.engine = Engine(model)

    def prefill(self, tokens: Sequence[int]) -> None:
        self.state = SequenceState()
        self.engine.extend(self.state, tokens)

    def step(self, tokens: Sequence[int]) -> None:
        batch = Pass()
        batch.add_chain(self.state, tokens, n_wanted=len(tokens))
        self.engine.run(batch)


def sweep(
    model: PreTrainedModel,
    names: Sequence[str],
    contexts: Sequence[int],
    sizes: Sequence[int],
    repeats: int,
    others: Mapping[str, Contender] | None = None,
) -> Iterator[dict[str, Any]]:
    """The report, again after each context length. Each prefill is timed `repeats` times, on random tokens."""
    if unknown := set(names) - set(ENGINES):
        raise ValueError(f"--sweep times {', '.join(ENGINES)}, not {unknown.pop()}")
    try:
        ours, device = _Ours(model), model.device
    except Unsupported as reason:
        raise ValueError(f"this model runs stock generate, so there is nothing to sweep: {reason}") from None
    if ours.engine.is_recurrent:
        raise ValueError("--sweep takes tokens back out of stock's cache, which recurrent layers do not allow")
    longest = max(contexts) + max(sizes)
    if longest > (max_positions(model) or longest):
        raise ValueError(f"the sweep needs {longest:,} tokens, but the model's window is {max_positions(model):,}")
    makers: dict[str, Callable[[], Contender]] = {
        "stock": lambda: _Stock(model),
        "stock-fp32": lambda: _Stock(copy.deepcopy(model).float()),
        "llama.cpp": lambda: _Peer(LlamaCpp(model, longest)),
        "llama.cpp-flash": lambda: _Peer(LlamaCpp(model, longest, flash=True)),
    }
    contenders = {**{name: makers[name]() for name in names if name in makers}, **(others or {}), "ours": ours}
    tokens = torch.randint(
        model.config.get_text_config().vocab_size, (longest,), generator=torch.Generator().manual_seed(0)
    ).tolist()
    for contender in contenders.values():
        contender.prefill(tokens[:8])
    bandwidth, arithmetic = Bandwidth(device), Arithmetic(device)
    backend = ours.engine.backend
    peak = Peak(model, backend) if isinstance(backend, NativeBackend) else None
    report = {**header(FORMAT, VERSION, model), "repeats": repeats, "prefills": [], "passes": []}
    for context in contexts:
        prefills: dict[str, list[float]] = {name: [] for name in contenders}
        peaks = []
        for _ in range(repeats):
            for name, contender in contenders.items():
                prefills[name].append(timed(functools.partial(contender.prefill, tokens[:context]), device))
            peaks += [peak.rate(timed(peak.multiply, device)) for _ in range(_PEAKS)] if peak else []
        rates = {name: context / statistics.median(runs) for name, runs in prefills.items()}
        flops = {"ours": rates["ours"] * prefill_operations(model), "peak": max(peaks, default=None)}
        report["prefills"].append({"context": context, "tokens_per_second": rates, "flops": flops})
        for size in sizes:
            steps = {name: functools.partial(contender.step, tokens[-size:]) for name, contender in contenders.items()}
            seconds = interleaved({**steps, "read": bandwidth.read, "multiply": arithmetic.multiply}, device, _PASSES)
            rate = bandwidth.rate(seconds.pop("read"))
            flops = {"torch": arithmetic.rate(seconds.pop("multiply"))}
            flops["ours"] = size * token_operations(model) / seconds["ours"]
            limit = (weight_bytes(model) + state_bytes(ours.state)) / rate
            row = {"context": context, "tokens": size, "seconds": seconds, "bandwidth": rate, "least_seconds": limit}
            report["passes"].append({**row, "flops": flops})
        yield report


def render(report: dict[str, Any]) -> str:
    names = list(report["prefills"][0]["tokens_per_second"])
    has_peak = all(row.get("flops", {}).get("peak") for row in report["prefills"])
    prefills = [["Prefill, tokens/s", *names, *(["peak, GFLOPS", "ours, share of that"] if has_peak else [])]]
    for row in report["prefills"]:
        cells = [f"{x:.1f}" for x in row["tokens_per_second"].values()]
        if has_peak:
            cells += [f"{row['flops']['peak'] / 1e9:.0f}", f"{row['flops']['ours'] / row['flops']['peak']:.0%}"]
        prefills.append([f"{row['context']:,} tokens", *cells])
    passes = [["Pass, ms", *names, "memory, GB/s", "ours, share of that", "torch, GFLOPS", "ours, GFLOPS"]]
    for row in report["passes"]:
        seconds = row["seconds"]
        cells = [f"{1e3 * seconds[name]:.1f}" if name in seconds else "" for name in names]
        limit = [f"{row['bandwidth'] / 1e9:.1f}", f"{row['least_seconds'] / seconds['ours']:.0%}"]
        flops = [f"{row['flops'][name] / 1e9:.0f}" if "flops" in row else "" for name in ("torch", "ours")]
        passes.append([f"{row['tokens']} after {row['context']:,}", *cells, *limit, *flops])
    return "\n\n".join([title(report), markdown(prefills), markdown(passes)])
