"""Keys and values, written in place."""

from __future__ import annotations

import torch

_GROWTH = 256


class KVCache:
    """For each layer, keys and values of shape [rows, kv_heads, capacity, head size], filled from the left.

    Rows hold no padding and have their own `lengths`. To drop a row's last tokens, lower its length.
    """

    def __init__(self, rows: int) -> None:
        self.lengths = [0] * rows
        self.layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.capacity = 0

    def reserve(self, slots: int) -> None:
        """Make room for `slots` tokens in every row."""
        if slots <= self.capacity:
            return
        # All slots are copied, since a row that sits out this pass may have a tree beyond its length.
        self.capacity, used = slots + max(_GROWTH, self.capacity // 8), self.capacity
        for index in list(self.layers):
            old = self.layers.pop(index)
            for grown, buffer in zip(self.layer(index, old[0][0, :, 0], old[1][0, :, 0]), old, strict=True):
                grown[:, :, :used] = buffer[:, :, :used]

    def used_bytes(self) -> int:
        buffers = [buffer for layer in self.layers.values() for buffer in layer]
        return sum(buffer[row, :, :length].nbytes for buffer in buffers for row, length in enumerate(self.lengths))

    def layer(self, index: int, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's buffers, made on first use for tokens like `key` and `value`, each [..., kv_heads, head size]."""
        if index not in self.layers:
            keys, values = (
                x.new_empty(len(self.lengths), x.shape[-2], self.capacity, x.shape[-1]) for x in (key, value)
            )
            self.layers[index] = keys, values
        return self.layers[index]
