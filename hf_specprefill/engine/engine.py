"""The engine of a model: all that is worked out once about it, and the one place where passes are run."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

from ..kernels.cpu.backend import NativeBackend
from ..kernels.dispatch import choose_backend, prefills_on_torch
from ..kernels.reference import TorchBackend
from ..models.families import check_model, layer_windows, narrow_cache_dtype
from .changes import Structure, WeightsWatch
from .forward import ModelForward
from .passes import Pass, PassOptions, PassResult
from .stack import NativeStack
from .state import SequenceState, token_codes
from .view import has_foreign_forward, has_global_hooks, has_hooks

_LONG_PREFILL = 128  # tokens


class Engine:
    """Runs passes of a model on its fastest backend. Threads may share an engine, and it keeps no model alive.

    It raises `Unsupported` for a model that it cannot run exactly, at the latest during the first pass.
    """

    def __init__(self, model: Any, backend: TorchBackend | None = None) -> None:
        check_model(model)
        self.backend = backend = backend or choose_backend(model)
        self.config, self.windows = model.config, layer_windows(model.config)
        self.is_watched = has_global_hooks() or any(has_hooks(m) or has_foreign_forward(m) for m in model.modules())
        """Whether the user's code runs inside a pass. It must then see every token, and may change any of them."""
        stack = NativeStack.of(model, backend) if isinstance(backend, NativeBackend) and not self.is_watched else None
        self._forward = ModelForward(model, backend)
        self._runner = stack or self._forward
        self._prefill_runner = ModelForward(model, TorchBackend()) if prefills_on_torch(model, backend) else None
        self.is_exact = stack is not None and self._prefill_runner is None
        """Whether a token's bits are known not to depend on the rest of its pass."""
        self.narrow_cache_dtype = narrow_cache_dtype(model)
        """The type of the keys and values, where that is narrower than the model's."""
        self.structure, self.weights = Structure(model), WeightsWatch(model)

    @property
    def description(self) -> str:
        """What runs where, in a phrase."""
        if isinstance(self._runner, NativeStack):
            text = f"all {len(self.windows)} decoder layers in one native call"
        elif isinstance(self.backend, NativeBackend):
            text = f"{self.backend.description} (only Llama-style models without adapters or hooks run in one call)"
        else:
            text = self.backend.description
        return text + ("; long prefills run on torch, which is faster here" if self._prefill_runner else "")

    @torch.no_grad()
    def run(self, batch: Pass) -> PassResult:
        """Run a pass. Its tokens are then pending in their sequences, until a path of them is committed."""
        for state, segment in zip(batch.states, batch.segments, strict=True):
            state.reserve(segment.past + segment.count)
        is_long_prefill = batch.is_prefill and len(batch.tokens) >= _LONG_PREFILL
        runner = (is_long_prefill and self._prefill_runner) or self._runner
        if self.structure.has_new_hooks():
            self.weights.forget()
            runner = self._forward
        result = runner.run(batch)
        codes, first = token_codes(batch.tokens, batch.positions), 0
        for state, segment in zip(batch.states, batch.segments, strict=True):
            state.set_pending(codes[first : first + segment.count], self.backend)
            first += segment.count
        return result

    def extend(self, state: SequenceState, tokens: Sequence[int], options: PassOptions | None = None) -> PassResult:
        """Run and commit tokens that follow each other. Only the last one is wanted."""
        batch = Pass(options or PassOptions(), is_prefill=True)
        batch.add_chain(state, tokens)
        result = self.run(batch)
        state.commit(range(len(tokens)))
        return result


class EngineHolder:
    """Keeps a model's engine from one call to the next, and builds a new one when the model has changed."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._engine: Engine | None = None
        self._setting: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return EngineHolder, ()

    def get(self, model: Any, kernels: bool = True) -> Engine:
        backend, device = choose_backend(model, kernels), model.device.type
        is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        setting = backend, is_autocast and torch.get_autocast_dtype(device)
        with self._lock:
            engine = self._engine
            if (
                not engine
                or setting != self._setting
                or not engine.structure.describes(model)
                or engine.weights.have_moved()
            ):
                self.clear()  # also if the model is no longer supported
                engine = self._engine = Engine(model, backend)
                self._setting = setting
            return engine

    def clear(self) -> None:
        self._engine = None
