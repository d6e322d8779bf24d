"""Copying between a transformers cache and the states of our sequences.

The caller's is written only when a call has succeeded, and stays an ordinary cache that stock generation can resume.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import cache_utils

from ...errors import Unsupported
from ...models.layers import CONVOLUTION, DELTA_RULE, Layer
from .recurrent import RecurrentState
from .state import KeyValueForm, KeyValues, SequenceState

_CACHES = (cache_utils.DynamicCache, cache_utils.StaticCache)
_LAYERS = frozenset(
    getattr(cache_utils, name, None)  # older releases lack some
    for name in """
    DummyLayer DynamicLayer DynamicSlidingWindowLayer LinearAttentionAndFullAttentionLayer LinearAttentionLayer
    StaticLayer StaticSlidingWindowLayer
    """.split()  # noqa: SIM905
)


def cached_length(cache: Any, layers: Sequence[Layer]) -> int:
    """How many columns a cache holds. Raises `Unsupported` for a kind that we cannot read and write."""
    if cache is None:
        return 0
    if type(cache) not in _CACHES or cache.offloading or any(type(layer) not in _LAYERS for layer in cache.layers):
        raise Unsupported(f"this {type(cache).__name__} is not a plain dynamic or static cache")
    for index in (index for index, layer in enumerate(layers) if layer.convolves):
        held = cache.layers[index] if index < len(cache.layers) else None
        if held is None or getattr(held, "number_of_states", 0) != 1 or held.record_past:
            raise Unsupported("the cache does not have one plain state for each of the model's recurrent layers")
    return int(cache.get_seq_length())


def import_cache(
    source: Any, mask: Tensor, layers: Sequence[Layer], narrow_dtype: torch.dtype | None
) -> list[SequenceState]:
    """A state for each row, with the real tokens of `source`, which `mask` [rows, columns] marks.

    The first pass raises `Unsupported` if the states do not have the model's shape, dtype and device.
    """
    if len(source.layers) != len(layers):
        raise Unsupported("the cache and the model have different numbers of layers")
    # Which tokens a cache holds is not known, so these states can never serve as a prefix.
    states = [SequenceState(np.zeros(length, np.int64), capacity=length) for length in mask.sum(1).tolist()]
    for index, (held, layer) in enumerate(zip(source.layers, layers, strict=True)):
        if layer.source == index:
            for state, key_values in zip(states, _key_values(held, mask, layer, narrow_dtype), strict=True):
                state.layers[index] = key_values
        if layer.convolves:
            stored = {CONVOLUTION: held.conv_states[0]}
            stored |= {layer.recurrence: held.recurrent_states[0]} if layer.recurrence else {}
            _check_size(held, list(stored.values()), mask)
            for row, state in enumerate(states):
                recurrent = state.recurrent = state.recurrent or RecurrentState(length=state.length)
                for function, tensor in stored.items():
                    own = _in_other_layout(tensor[row], function).clone(memory_format=torch.contiguous_format)
                    recurrent.tensors[index, function] = own if function == CONVOLUTION else own.float()
    return states


def _in_other_layout(state: Tensor, function: str) -> Tensor:
    """Only DeltaNet's states lie in a transformers cache as they do in ours."""
    return state if function == DELTA_RULE else state.mT


def _check_size(held: Any, tensors: Sequence[Tensor | None], mask: Tensor) -> None:
    if any(tensor is None or (len(tensor), int(held.get_seq_length())) != mask.shape for tensor in tensors):
        raise Unsupported("the cache and the input have different numbers of rows or tokens")


def _key_values(held: Any, mask: Tensor, layer: Layer, narrow_dtype: torch.dtype | None) -> list[KeyValues]:
    _check_size(held, [held.keys], mask)
    columns, imported = mask.shape[1], []
    n_held = min(columns, held.keys.shape[2])  # a sliding layer holds only the last ones
    if n_held < min(columns, layer.window - 1 if layer.window else columns):
        raise Unsupported("the cache has dropped tokens that the model attends to")
    for keys, values, real in zip(held.keys, held.values, mask, strict=True):
        if layer.latent_dim:  # transformers keeps the latent as the key, and the rotated part as the value
            keys = values = torch.cat([keys, values], -1)
        if narrow_dtype is not None and keys.dtype == torch.float32:
            keys, values = keys.to(narrow_dtype), values.to(narrow_dtype)
        kept, length = real[columns - n_held :].nonzero()[:, 0].to(keys.device), int(real.sum())
        imported.append(KeyValues(KeyValueForm.of(keys, values), length))
        for buffer, stored in zip(imported[-1].tensors, (keys, values), strict=True):
            buffer[:, length - len(kept) :] = stored.index_select(1, kept)
    return imported


def export_cache(
    states: Sequence[SequenceState],
    mask: Tensor,
    past: int,
    target: Any,
    layers: Sequence[Layer],
    narrow_dtype: torch.dtype | None,
    *,
    consume: bool = False,
) -> None:
    """Append the columns of `mask` from `past` on to `target`, with zeros for padding.

    With `consume`, each layer's keys and values are freed as soon as they have been copied.
    """
    for index in sorted(states[0].layers):
        held = [state.layers.pop(index) if consume else state.layers[index] for state in states]
        padded = []
        new = [
            layer.buffers.read(state.length - int(real[past:].sum()), state.length)
            for layer, state, real in zip(held, states, mask, strict=True)
        ]
        for buffers in zip(*new, strict=True):
            heads, _, head_dim = buffers[0].shape
            padded.append(buffers[0].new_zeros(len(states), heads, mask.shape[1] - past, head_dim))
            for row, buffer in enumerate(buffers):
                columns = mask[row, past:].nonzero()[:, 0].to(buffer.device)
                padded[-1][row].index_copy_(1, columns, buffer)
        if latent_dim := layers[index].latent_dim:
            padded = list(padded[0].tensor_split([latent_dim], -1))
        target.update(*(x if narrow_dtype is None else x.float() for x in padded), index)
    rows = [state.recurrent.tensors for state in states if state.recurrent]
    for index, function in rows[0] if rows else ():
        stacked = torch.stack([_in_other_layout(tensors[index, function], function) for tensors in rows])
        if function == CONVOLUTION:
            target.update_conv_state(stacked, index)
            target.layers[index].cumulative_length_linear.fill_(mask.shape[1])
        else:
            target.update_recurrent_state(stacked, index)
