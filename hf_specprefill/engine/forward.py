"""Running a pass through the model's own `forward`, on a view whose attention and linear layers are the backend's."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Unsupported
from ..kernels.layout import Layout, upload
from ..kernels.reference import AttentionRule, TorchBackend
from ..models.families import layer_windows, narrow_cache_dtype
from .passes import Pass, PassResult
from .state import KeyValueForm
from .view import View, may_get_kernels

# Arguments that models pass through to their attention function and that do not change its result.
_INERT = frozenset(
    {"cache_position", "output_attentions", "output_hidden_states", "output_router_logits", "position_ids", "use_cache"}
)


@dataclass
class _Running:
    """A pass on its way through the model, and what it has collected so far."""

    batch: Pass
    layout: Layout
    attended: list[int] = field(default_factory=list)
    hidden_states: dict[int, Tensor] = field(default_factory=dict)
    queries: dict[int, tuple[Tensor, AttentionRule]] = field(default_factory=dict)


# The model's code stands between `run` and the functions below. Threads share a view, so the pass cannot be kept there.
_RUNNING: ContextVar[_Running] = ContextVar("running pass")


class _PassEnded(Exception):
    """All that the pass was asked for has been computed."""


class ModelForward:
    """It raises `Unsupported` for a model that it cannot run exactly, at the latest during the first pass."""

    def __init__(self, model: Any, backend: TorchBackend) -> None:
        windows = layer_windows(model.config)
        self._n_layers = len(windows)
        self._device = torch.device("cpu") if model.device.type == "meta" else model.device
        # Stock SDPA attention drops the soft cap where it accepts it at all, and stock is what we have to equal.
        applies_softcap = model.config._attn_implementation != "sdpa"
        view = View(model, partial(_attend, backend, windows, applies_softcap, narrow_cache_dtype(model)))
        for module in view.copies:
            if may_get_kernels(module) and (forward := backend.linear_forward(module)):
                view.replace_forward(module, forward)
        self._root = root = view.root
        stacks = (module for module in root.modules() if isinstance(module, nn.ModuleList))
        for index, layer in enumerate(list(next(stacks, ()))[: self._n_layers - 1]):
            view.with_own_hooks(layer).register_forward_hook(partial(_tap_layer, index))
        output = view.with_own_hooks(root.get_output_embeddings())
        output.register_forward_pre_hook(partial(_tap_final_states, self._n_layers - 1))
        view.with_own_hooks(root.get_input_embeddings()).register_forward_hook(_fill_slots)

    def run(self, batch: Pass) -> PassResult:
        running, logits = _Running(batch, Layout(batch.segments)), None
        inputs = upload([batch.tokens, batch.positions], self._device)
        token = _RUNNING.set(running)
        try:
            logits = self._root(
                input_ids=inputs[:1],
                position_ids=inputs[1:],
                use_cache=False,
                return_dict=True,
                logits_to_keep=0
                if len(batch.wanted) == len(batch.tokens)
                else torch.tensor(batch.wanted, device="cpu"),
            ).logits[0]
        except _PassEnded:
            pass
        finally:
            _RUNNING.reset(token)
        if running.attended != list(range(batch.options.depth or self._n_layers)):
            raise Unsupported("some of the model's layers bypass transformers' attention interface")
        if len(running.hidden_states) != len(batch.options.tapped):
            raise Unsupported("the model's decoder layers could not be found")
        return PassResult(logits, running.hidden_states, running.queries)


def _attend(
    backend: TorchBackend,
    windows: list[int | None],
    applies_softcap: bool,
    cache_dtype: torch.dtype | None,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """`query`, `key` and `value` are [1, heads, tokens, head_dim], and hold the new tokens only."""
    running, layer = _RUNNING.get(), module.layer_idx
    unknown = [name for name, given in others.items() if name not in _INERT and given is not None]
    if unknown or dropout or attention_mask is not None:
        raise Unsupported(f"the model's attention takes {', '.join(unknown) or 'dropout or its own mask'}")
    if layer >= len(windows):
        raise Unsupported("the model runs more layers than its config has")
    if sliding_window != windows[layer]:
        raise Unsupported("the model's attention and its cache disagree about the sliding window")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    rule = AttentionRule(scale, sliding_window, softcap if applies_softcap else None, s_aux)
    dtype = value.dtype
    if cache_dtype is not None:
        query, key, value = (x.to(cache_dtype) for x in (query, key, value))
    form = KeyValueForm.of(key[0], value[0])
    caches = [state.buffers(layer, form) for state in running.batch.states]
    queries, keys, values = (x[0].transpose(0, 1) for x in (query, key, value))
    out = backend.attend(queries, keys, values, caches, running.layout, rule)
    running.attended.append(layer)
    if layer in running.batch.options.observed:
        running.queries[layer] = query[0], rule
    if layer + 1 == running.batch.options.depth:
        raise _PassEnded
    return out[None].to(dtype), None


def _tap_layer(layer: int, module: nn.Module, inputs: Any, output: Any) -> None:
    running = _RUNNING.get()
    if layer in running.batch.options.tapped:
        states = (output if isinstance(output, Tensor) else output[0])[0]
        running.hidden_states[layer] = states[upload(running.batch.wanted, states.device)]


def _tap_final_states(layer: int, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    running = _RUNNING.get()
    if layer in running.batch.options.tapped:
        running.hidden_states[layer] = inputs[0][0]
    if not running.batch.options.logits:
        raise _PassEnded


def _fill_slots(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return with_slots(output[0], _RUNNING.get().batch)[None]


def with_slots(embeddings: Tensor, batch: Pass) -> Tensor:
    """The input embeddings [tokens, hidden size] of a pass, with those of its slots put in."""
    if not batch.slots or (vector := batch.options.slot_embedding) is None:
        return embeddings
    places = upload(batch.slots, embeddings.device)
    return embeddings.index_copy(0, places, vector.to(embeddings).expand(len(places), -1))
