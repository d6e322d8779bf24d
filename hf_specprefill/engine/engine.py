"""The engine of a model: all that is worked out once about it, and the one place where passes are run."""

from __future__ import annotations

import sys
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import torch
from transformers import PreTrainedModel

from ..compat.quantisers import finish_loading
from ..errors import Unsupported
from ..kernels.buffers import KvFormat
from ..kernels.cpu.backend import NativeBackend
from ..kernels.dispatch import LONG_PREFILL, choose_backend, prefills_on_torch
from ..kernels.reference import TorchBackend
from ..models.families import check_parts, is_listed, is_sharded, narrow_cache_dtype
from ..models.layers import Layer, are_plain, describe_layers, text_config
from .cache.prefixes import WeightsVersion
from .cache.state import SequenceState
from .cache.windows import CAN_RELEASE, Windows
from .chunks import ChunkSizes
from .memory import free_bytes
from .passes import Pass, PassOptions, PassResult
from .probe import probe
from .runners.draft_copy import Q4DraftRunner, rounded_bytes
from .runners.forward import ModelForward
from .runners.native import NativeRunner, UnreadableWeights
from .runners.view import watcher_of
from .structure import Structure
from .weights import WeightsWatch

if TYPE_CHECKING:
    from .runners.captured import GraphRunner

_CPU_CHUNK, _DEVICE_CHUNK = 512, 8192  # tokens, where their number must not follow the clock


class Engine:
    """Runs passes of a model on its fastest backend. Threads may share an engine, and it keeps no model alive.

    It raises `Unsupported` for a model that it cannot run exactly, at the latest during the first pass.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        backend: TorchBackend | None = None,
        *,
        in_step: bool = False,
        kv_format: KvFormat | None = None,
    ) -> None:
        check_parts(model, in_step=in_step)
        finish_loading(model)
        self.backend = backend = backend or choose_backend(model)
        self.kv_format = kv_format if isinstance(backend, NativeBackend) else None
        """The lossy format of the keys and values of every sequence that this engine runs."""
        if not is_listed(model):
            probe(model, backend)
        self.config, self.layers = model.config, describe_layers(model)
        self.is_recurrent = any(layer.convolves for layer in self.layers)
        self.is_sharded = is_sharded(model)  # the hooks that shard a model are no surprise
        if (watcher := watcher_of(model)) and not self.is_sharded:
            warnings.warn(
                f"hf_specprefill reuses no prefix and runs no CUDA graph or single native call, because {watcher} "
                "may depend on seeing every token",
                stacklevel=2,
            )
        self.is_watched = watcher is not None
        """Whether the user's code runs inside a pass. It must then see every token, and may change any of them."""
        self._forward, stack = ModelForward(model, self.layers, backend), None
        if isinstance(backend, NativeBackend) and not self.is_watched:
            stack = NativeRunner.of(model, self.layers, backend, self._forward)
        is_eager = self.is_watched or self.is_sharded
        self._captured = None if is_eager else _captured_passes(model, self.layers, backend, self._forward)
        self._runner = stack or self._captured or self._forward
        self._prefill_runner = (
            ModelForward(model, self.layers, TorchBackend()) if prefills_on_torch(model, backend) else None
        )
        self.decodes_after: dict[frozenset[str], bool] = {}
        """For each set of media arguments that has been tried, whether our passes can follow stock's prefill."""
        self.is_exact = stack is not None and self._prefill_runner is None
        """Whether a token's bits are known not to depend on the rest of its pass."""
        self.reads_apart = self._prefill_runner is not None
        """Whether a chunk of a prompt needs a pass of its own, because the length of a pass decides what runs it."""
        fixed = sys.maxsize if self.is_watched else _CPU_CHUNK if self._forward.device.type == "cpu" else _DEVICE_CHUNK
        width = getattr(text_config(model.config), "hidden_size", 1024)
        self.chunks = ChunkSizes(len(self.layers), width, None if self.is_exact else fixed)
        self.narrow_cache_dtype = narrow_cache_dtype(model)
        """The type of the keys and values, where that is narrower than the model's."""
        self.structure, self.weights = Structure(model), WeightsWatch(model)
        self._copy: tuple[WeightsVersion, Q4DraftRunner] | None = None
        self._copy_lock = threading.Lock()

    @cached_property
    def setting(self) -> list[str]:
        """All that decides a state besides its tokens and the weights, as any process would write it."""
        config = {name: value for name, value in self.config.to_dict().items() if name != "_name_or_path"}
        device = self._forward.device
        how = self.backend.name, self.description, device, _autocast_dtype(device.type), sorted(self.windows.layers)
        versions = (sys.modules[name].__version__ for name in (__name__.partition(".")[0], "torch", "transformers"))
        return [*map(str, (config, self.structure.description, *how, *versions))]

    @cached_property
    def windows(self) -> Windows:
        """The layers whose keys expire, because all that attend to them slide."""
        sliding = {layer.source: layer.window for layer in self.layers if layer.source is not None and layer.window}
        own = frozenset(sliding) - {layer.source for layer in self.layers if not layer.window}
        can_drop = CAN_RELEASE and isinstance(self.backend, NativeBackend) and own
        return Windows(own, max(layer.window or 0 for layer in self.layers)) if can_drop else Windows()

    @property
    def captures(self) -> bool:
        """Whether small passes are replayed from CUDA graphs."""
        return self._captured is not None and self._captured.is_on

    def padded_sizes(self, most: int) -> Sequence[int] | None:
        """For each number of tokens up to `most`, the size of the pass that runs them, if passes are padded."""
        return self._captured.padded_sizes(most) if self._captured and self._captured.is_on else None

    @property
    def description(self) -> str:
        """What runs where, in a phrase."""
        if isinstance(self._runner, NativeRunner):
            text = f"all {len(self.layers)} decoder layers in one native call"
        elif isinstance(self.backend, NativeBackend):
            text = f"{self.backend.description} (only known families without adapters or hooks run in one call)"
        else:
            text = self.backend.description + ("; decoding passes are captured in CUDA graphs" if self.captures else "")
        return text + ("; long prefills run on torch, which is faster here" if self._prefill_runner else "")

    def rounded_copy(self, version: WeightsVersion | None = None) -> Q4DraftRunner:
        """The model in 4 bits. It is made on first use, and again when the weights have changed.

        A caller that has just asked for the weights' `version` passes it on, so that they are not read twice.
        """
        stack, version = self._native_stack(), version or self.weights.version()
        with self._copy_lock:
            if self._copy is None or self._copy[0] is not version:
                self._copy = None  # so that two are never held at once
                if (needed := self.rounded_bytes()) > free_bytes(torch.device("cpu")):
                    raise Unsupported(f"a 4-bit copy needs {needed / 1e6:,.0f} MB, and less memory is free")
                self._copy = version, Q4DraftRunner(stack.decoder, self.layers, stack.backend, self.narrow_cache_dtype)
            return self._copy[1]

    def rounded_bytes(self) -> int:
        """The memory that `rounded_copy` takes."""
        return rounded_bytes(self._native_stack().decoder)

    def _native_stack(self) -> NativeRunner:
        if not isinstance(self.backend, NativeBackend):
            raise Unsupported("a 4-bit copy needs the native CPU kernels, which this model is not using")
        if not isinstance(self._runner, NativeRunner):
            raise Unsupported("only a known family, without adapters or hooks, runs in the native layers")
        return self._runner

    @torch.no_grad()
    def run(self, batch: Pass) -> PassResult:
        """Run a pass. Its tokens are then pending in their sequences, until a path of them is committed."""
        if (batch.options.depth or batch.options.observed) and not are_plain(self.layers):
            raise Unsupported("the model has layers without keys of their own for each head")
        start = time.perf_counter()
        result = self._run(batch)
        if batch.is_prefill:
            self.chunks.record(batch.segments, time.perf_counter() - start)
        return result

    def _run(self, batch: Pass) -> PassResult:
        for state in batch.states if self.kv_format else ():
            state.quantise()
        is_long_prefill = batch.is_prefill and len(batch.tokens) >= LONG_PREFILL
        runner = (is_long_prefill and self._prefill_runner) or self._runner
        if not self.structure.has_new_hooks():
            with suppress(UnreadableWeights):  # bitsandbytes, for one, may have repacked them since the last pass
                return batch.run(runner.run, self.backend)
        self.weights.forget()
        return batch.run(self._forward.run, self.backend)

    def extend(self, state: SequenceState, tokens: Sequence[int], options: PassOptions | None = None) -> PassResult:
        """Run and commit tokens that follow each other. Only the last one is wanted."""
        batch = Pass(options or PassOptions(), is_prefill=True)
        batch.add_chain(state, tokens)
        result = self.run(batch)
        state.commit(range(len(tokens)))
        return result


def _autocast_dtype(device_type: str) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def _captured_passes(
    model: PreTrainedModel, layers: list[Layer], backend: TorchBackend, eager: ModelForward
) -> GraphRunner | None:
    if backend.name != "triton":
        return None
    from .runners.captured import GraphRunner  # which imports Triton

    return GraphRunner.of(model, layers, cast(Any, backend), eager)


class EngineHolder:
    """Keeps a model's engine from one call to the next, and builds a new one when the model has changed."""

    def __init__(self, in_step: bool = False, kv_format: KvFormat | None = None) -> None:
        self._lock, self._in_step, self.kv_format = threading.RLock(), in_step, kv_format
        self._engine: Engine | None = None
        self._setting: tuple[Any, ...] = ()
        self._refusal: tuple[Structure, str] | None = None  # so that a model which fails its probe is probed once

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return EngineHolder, (self._in_step, self.kv_format)

    def get(self, model: PreTrainedModel, kernels: bool = True) -> Engine:
        backend = choose_backend(model, kernels)
        setting = backend, _autocast_dtype(model.device.type), self.kv_format
        with self._lock:
            engine = self._engine
            if self._refusal and setting == self._setting and self._refusal[0].describes(model):
                raise Unsupported(self._refusal[1])
            if (
                not engine
                or setting != self._setting
                or not engine.structure.describes(model)
                or engine.weights.have_moved()
            ):
                self.clear()  # also if the model is no longer supported
                # Its refusals are not remembered, since `Structure` does not see all their causes.
                check_parts(model, in_step=self._in_step)
                self._setting = setting
                try:
                    engine = self._engine = Engine(model, backend, in_step=self._in_step, kv_format=self.kv_format)
                except Unsupported as reason:
                    self._refusal = Structure(model), str(reason)
                    raise
            return engine

    def clear(self) -> None:
        self._engine = self._refusal = None
