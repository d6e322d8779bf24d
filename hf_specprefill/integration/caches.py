"""Copying between the caller's transformers cache and the loop's own.

The caller's is written only when a call has succeeded, and stays an ordinary cache that stock generation can resume.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers import cache_utils

from ..errors import Unsupported
from ..kernels.cache import KVCache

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


def import_cache(source: Any, mask: Tensor, target: KVCache) -> None:
    """Copy the real tokens of `source`, which `mask` [rows, columns] marks."""
    rows, columns = mask.shape
    target.reserve(columns)
    for index, layer in enumerate(source.layers):
        if len(layer.keys) != rows:
            raise Unsupported("the cache and the input have different numbers of rows")
        held = min(columns, layer.keys.shape[2])  # a sliding layer holds only the last ones
        buffers = target.layer(index, layer.keys[0, :, 0], layer.values[0, :, 0])
        for row, real in enumerate(mask):
            end, kept = int(real.sum()), real[columns - held :].nonzero()[:, 0].to(layer.keys.device)
            for buffer, stored in zip(buffers, (layer.keys, layer.values), strict=True):
                buffer[row, :, end - len(kept) : end] = stored[row].index_select(1, kept)
    target.lengths[:] = mask.sum(1).tolist()


def export_cache(source: KVCache, mask: Tensor, past: int, target: Any) -> None:
    """Append the columns of `mask` from `past` on to `target`, with zeros for padding. `source` is emptied."""
    for index in sorted(source.layers):
        padded = []
        for buffer in source.layers.pop(index):
            rows, heads, _, size = buffer.shape
            padded.append(buffer.new_zeros(rows, heads, mask.shape[1] - past, size))
            for row, end in enumerate(source.lengths):
                columns = mask[row, past:].nonzero()[:, 0].to(buffer.device)
                padded[-1][row].index_copy_(1, columns, buffer[row, :, end - len(columns) : end])
        target.update(*padded, index)
