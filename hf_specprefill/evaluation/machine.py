"""What a benchmark runs on: its name, its limits in reading and in multiplying, and timing that shares its noise."""

from __future__ import annotations

import functools
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..engine.cache.state import SequenceState
from ..kernels.blocks import BLOCK_FORMATS
from ..kernels.cpu.backend import NativeBackend
from ..kernels.dispatch import native_backend, runnable_variants
from ..kernels.matrix import has_block_layers
from ..kernels.operands import FORMATS, operand

_READ_BYTES = 1 << 30  # far larger than any processor's cache
_MATRIX_SIZE = 2048
_ROUNDS = 1 << 23  # of a dozen instructions, which take about 15 ms
_STREAMS = (1, 2, 4, 8)
_CPU_INFO = Path("/proc/cpuinfo")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    lines = _CPU_INFO.read_text().splitlines() if _CPU_INFO.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    # Virtual machines give several generations of a processor the same name.
    details = [f"{key} {fields[key]}" for key in ("cpu family", "model") if key in fields]
    details.append(torch.backends.cpu.get_cpu_capability())
    return f"{fields.get('model name', platform.machine())} ({', '.join(details)}), {torch.get_num_threads()} threads"


def expert_shares(model: Any) -> dict[nn.Module, float]:
    """Each stack of experts, and the share of it that one token reaches."""
    config = model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    stacks = [one for name, one in model.named_modules() if name.endswith(".experts") and hasattr(one, "num_experts")]
    return {stack: chosen / stack.num_experts for stack in stacks if chosen}


def weight_bytes(model: Any) -> int:
    """What a pass of one token has to read. That leaves out the other experts, and an embedding that is not tied."""
    embedding, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    unread = sum((1 - share) * p.nbytes for stack, share in expert_shares(model).items() for p in stack.parameters())
    return sum(p.nbytes for p in model.parameters()) - round(unread) - (0 if embedding is output else embedding.nbytes)


def token_operations(model: Any) -> float:
    """The floating-point operations of a model's linear layers and experts for one token."""
    return _operations([model.get_decoder(), model.get_output_embeddings()], expert_shares(model))


def prefill_operations(model: Any) -> float:
    """The same for a token of a prefill. That skips the output layer and most of the last layer, so neither counts."""
    return _operations(getattr(model.get_decoder(), "layers", ())[:-1], expert_shares(model))


def _operations(modules: Iterable[nn.Module], shares: Mapping[nn.Module, float]) -> float:
    total = 0.0
    for module in modules:
        weights = getattr(module, "in_features", 0) * getattr(module, "out_features", 0)
        if module in shares:
            weights += sum(p.numel() for p in module.parameters(recurse=False) if p.ndim == 3)
        total += shares.get(module, 1) * (2 * weights + _operations(module.children(), shares))
    return total


def state_bytes(state: SequenceState) -> int:
    """What a pass has to read of a sequence's keys and values."""
    return sum(tensor[:, : state.length].nbytes for layer in state.layers.values() for tensor in layer.tensors)


def timed(function: Callable[[], object], device: torch.device) -> float:
    wait = (lambda: None) if device.type == "cpu" else functools.partial(torch.accelerator.synchronize, device)
    wait()
    start = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - start


def interleaved(contenders: Mapping[str, Callable[[], object]], device: torch.device, repeats: int) -> dict[str, float]:
    """Median seconds of runs that take turns, after one that warms up. What runs out of GPU memory is left out."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + repeats):
        for name, run in contenders.items():
            with suppress(*([] if name == "ours" else [torch.OutOfMemoryError])):
                times[name].append(timed(run, device))
    return {name: statistics.median(runs[1:]) for name, runs in times.items() if len(runs) > 1}


class Arithmetic:
    """Multiplies two large fp32 matrices with torch, as a yardstick for passes that are limited by arithmetic."""

    def __init__(self, device: torch.device) -> None:
        self._matrix = torch.ones(_MATRIX_SIZE, _MATRIX_SIZE, device=device)

    def multiply(self) -> None:
        torch.mm(self._matrix, self._matrix)

    def rate(self, seconds: float) -> float:
        """Floating-point operations a second, if `multiply` takes this long."""
        return 2 * len(self._matrix) ** 3 / seconds


class Peak:
    """Runs nothing but the instructions with which the native kernels multiply a model's weights."""

    def __init__(self, model: Any, backend: NativeBackend) -> None:
        self._format = BLOCK_FORMATS["q8_0"].code if has_block_layers(model) else FORMATS[model.dtype]
        self._module, self._operations = backend.module, 0

    def multiply(self) -> None:
        self._operations = self._module.multiply_only(
            format=self._format, rounds=_ROUNDS, n_threads=torch.get_num_threads()
        )

    def rate(self, seconds: float) -> float:
        """Operations a second, if `multiply` takes this long. For block formats they are operations on bytes."""
        return self._operations / seconds


class Bandwidth:
    """Reads a large buffer and does nothing else, in whichever of several ways is the fastest here."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._buffer = device, torch.ones(_READ_BYTES // 4, device=device)
        ways: dict[str, Callable[[], object]] = {"torch": self._buffer.sum}
        if device.type == "cpu" and (variants := runnable_variants()):
            scan = native_backend(variants[0]).module.scan
            scan = functools.partial(scan, buffer=operand(self._buffer), n_threads=torch.get_num_threads())
            ways |= {f"{streams} streams": functools.partial(scan, streams=streams) for streams in _STREAMS}
        seconds = interleaved(ways, device, 3)
        self._read = ways[min(seconds, key=seconds.__getitem__)]

    def read(self) -> None:
        self._read()

    def rate(self, seconds: float) -> float:
        """Bytes a second, if `read` takes this long."""
        return self._buffer.nbytes / seconds

    def measure(self) -> float:
        return self.rate(interleaved({"read": self.read}, self._device, 5)["read"])
