"""The memory of one layer's keys and values, as they are or in 8 bits."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from .operands import Operand, operand

KvFormat = Literal["q8_0"]

_BLOCK, _BLOCK_BYTES = 32, 34  # GGUF's Q8_0 has an f16 scale, and then a signed byte for each value


@dataclass(frozen=True, eq=False)
class Buffers:
    """One sequence's keys and values in one layer, each [kv_heads, capacity, head_dim], filled from the left."""

    keys: Tensor
    values: Tensor

    @cached_property
    def operands(self) -> tuple[Operand, Operand]:
        """These can be kept, because the buffers belong to a sequence's state alone and never move."""
        return operand(self.keys), operand(self.values)

    @cached_property
    def addresses(self) -> tuple[int, int, int]:
        """For the GPU kernels: the addresses of the keys and of the values, and their capacity."""
        return self.keys.data_ptr(), self.values.data_ptr(), self.keys.shape[1]

    def new_values(self, *shape: int) -> Tensor:
        """An empty tensor [*shape, head_dim] like the values that `read` gives."""
        return self.values.new_empty(*shape, self.values.shape[-1])

    def read(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The keys and values [kv_heads, tokens, head_dim] of these tokens."""
        return self.keys[:, start:stop], self.values[:, start:stop]

    def write(self, start: int, keys: Tensor, values: Tensor) -> None:
        for buffer, new in ((self.keys, keys), (self.values, values)):
            buffer[:, start : start + new.shape[1]] = new


@dataclass(frozen=True, eq=False)
class QuantisedBuffers(Buffers):
    """In place of its values, each head of a token has the bytes of their blocks. `cpu/kv_cache.h` reads them too."""

    key_dim: int
    value_dim: int
    dtype: torch.dtype

    def new_values(self, *shape: int) -> Tensor:
        return self.values.new_empty(*shape, self.value_dim, dtype=self.dtype)

    def read(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        keys, values = (_dequantised(rows).to(self.dtype) for rows in super().read(start, stop))
        return keys[..., : self.key_dim], values[..., : self.value_dim]

    def write(self, start: int, keys: Tensor, values: Tensor) -> None:
        """Bytes are taken to be blocks already."""
        super().write(start, *(x if x.dtype == torch.uint8 else _quantised(x) for x in (keys, values)))


def quantised_size(head_dim: int) -> int:
    """The bytes of one head of one token. Its last block is padded with zeros."""
    return -(-head_dim // _BLOCK) * _BLOCK_BYTES


def _quantised(x: Tensor) -> Tensor:
    blocks = pad(x.float(), (0, -x.shape[-1] % _BLOCK)).unflatten(-1, (-1, _BLOCK))
    peaks = blocks.abs().amax(-1, keepdim=True)
    codes = (blocks * torch.where(peaks > 1e-30, peaks.new_tensor(127) / peaks, 0)).round().to(torch.int8)
    return torch.cat([(peaks / 127).half().view(torch.uint8), codes.view(torch.uint8)], -1).flatten(-2)


def _dequantised(rows: Tensor) -> Tensor:
    blocks = rows.unflatten(-1, (-1, _BLOCK_BYTES))
    return (blocks[..., 2:].view(torch.int8) * blocks[..., :2].view(torch.float16).float()).flatten(-2)
