"""Copying between the caller's transformers cache and the states of our sequences.

The caller's is written only when a call has succeeded, and stays an ordinary cache that stock generation can resume.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import cache_utils

from ..engine.engine import Engine
from ..engine.state import KeyValueForm, KeyValues, SequenceState
from ..errors import Unsupported

_CACHES = (cache_utils.DynamicCache, cache_utils.StaticCache)
_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)


def cached_length(cache: Any) -> int:
    """How many columns a cache holds. Raises `Unsupported` for a kind that we cannot read and write."""
    if cache is None:
        return 0
    if type(cache) not in _CACHES or cache.offloading or any(type(layer) not in _LAYERS for layer in cache.layers):
        raise Unsupported(f"this {type(cache).__name__} is not a plain dynamic or static cache")
    return int(cache.get_seq_length())


def import_cache(source: Any, mask: Tensor, engine: Engine) -> list[SequenceState]:
    """A state for each row, with the real tokens of `source`, which `mask` [rows, columns] marks.

    The first pass raises `Unsupported` if the states do not have the model's shape, dtype and device.
    """
    (rows, columns), windows = mask.shape, engine.windows
    if len(source.layers) != len(windows):
        raise Unsupported("the cache and the model have different numbers of layers")
    # Which tokens a cache holds is not known, so these states can never serve as a prefix.
    states = [SequenceState(np.zeros(length, np.int64), capacity=length) for length in mask.sum(1).tolist()]
    for index, (layer, window) in enumerate(zip(source.layers, windows, strict=True)):
        if int(layer.get_seq_length()) != columns or len(layer.keys) != rows:
            raise Unsupported("the cache and the input have different numbers of rows or tokens")
        held = min(columns, layer.keys.shape[2])  # a sliding layer holds only the last ones
        if held < min(columns, window - 1 if window else columns):
            raise Unsupported("the cache has dropped tokens that the model attends to")
        for row, (state, real) in enumerate(zip(states, mask, strict=True)):
            keys, values = layer.keys[row], layer.values[row]
            if engine.narrow_cache_dtype is not None and keys.dtype == torch.float32:
                keys, values = keys.to(engine.narrow_cache_dtype), values.to(engine.narrow_cache_dtype)
            kept = real[columns - held :].nonzero()[:, 0].to(keys.device)
            state.layers[index] = KeyValues(KeyValueForm.of(keys, values), state.length)
            for buffer, stored in zip(state.layers[index].tensors, (keys, values), strict=True):
                buffer[:, state.length - len(kept) :] = stored.index_select(1, kept)
    return states


def export_cache(
    states: Sequence[SequenceState], mask: Tensor, past: int, target: Any, engine: Engine, *, consume: bool
) -> None:
    """Append the columns of `mask` from `past` on to `target`, with zeros for padding.

    With `consume`, each layer of the states is freed as soon as it has been copied.
    """
    for index in sorted(states[0].layers):
        layers = [state.layers.pop(index) if consume else state.layers[index] for state in states]
        padded = []
        for buffers in zip(*(layer.tensors for layer in layers), strict=True):
            heads, _, head_dim = buffers[0].shape
            padded.append(buffers[0].new_zeros(len(states), heads, mask.shape[1] - past, head_dim))
            for row, (state, buffer) in enumerate(zip(states, buffers, strict=True)):
                columns = mask[row, past:].nonzero()[:, 0].to(buffer.device)
                padded[-1][row].index_copy_(1, columns, buffer[:, state.length - len(columns) : state.length])
        target.update(*(x if engine.narrow_cache_dtype is None else x.float() for x in padded), index)
