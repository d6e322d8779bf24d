"""A checksum of every byte of a tensor. This file defines it, and `cpu/checksum.h` gives the same numbers faster.

The bytes are cut into blocks of 4 KB, of which the last is filled up with zeros. A block is hashed with NH (Black et
al., "UMAC: Fast and Secure Message Authentication", 1999): each 32-bit word has the key of its place added, neighbours
are multiplied as signed numbers, and the products are summed in 64 bits. Each block's sum is then scrambled together
with its number, and the results are added, so any division of the work gives the same checksum. An edit that does not
depend on the keys goes unnoticed with a chance of at most 2 ** -31. The keys are public, so this is no defence against
an edit that was designed to collide.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

BLOCK = 4096  # bytes

# The constants of SplitMix64, as the signed numbers that torch can hold.
_GOLDEN, _FIRST_FACTOR, _SECOND_FACTOR = (
    number - 2**64 for number in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
# The blocks that are hashed at once. On a CPU their temporaries stay in cache, and elsewhere launches are few.
_BLOCKS_ON_CPU, _BLOCKS_ON_DEVICE = 128, 8192


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """The checksum of each contiguous tensor, as a signed number. The host reads from each device once."""
    by_device, found = defaultdict[torch.device, list[int]](list), [0] * len(tensors)
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            by_device[tensor.device].append(index)
    for indices in by_device.values():
        sums = torch.cat([part for index in indices for part in _numbered_sums(tensors[index])])
        parts = _scramble(sums).split([-(-tensors[index].nbytes // BLOCK) for index in indices])
        for index, checksum in zip(indices, torch.stack([part.sum() for part in parts]).tolist(), strict=True):
            found[index] = checksum
    return found


def _numbered_sums(tensor: Tensor) -> Iterator[Tensor]:
    """For some blocks at a time, the NH sum of each plus a multiple of its number."""
    data = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    keys, step = _keys(data.device), _BLOCKS_ON_CPU if data.is_cpu else _BLOCKS_ON_DEVICE
    for index, part in enumerate(data.split(step * BLOCK)):
        if len(part) % BLOCK or part.storage_offset() % 4:
            part = torch.cat([part, part.new_zeros(-len(part) % BLOCK)])
        words = part.view(torch.int32).view(-1, BLOCK // 4) + keys
        sums = words[:, ::2].long().mul_(words[:, 1::2]).sum(1)
        yield sums.add_(torch.arange(index * step, index * step + len(sums), device=sums.device).mul_(_GOLDEN))


@functools.cache
def _keys(device: torch.device) -> Tensor:
    return (_scramble(torch.arange(1, BLOCK // 4 + 1, device=device) * _GOLDEN) >> 32).int()


def _scramble(x: Tensor) -> Tensor:
    x = _fold(x, 30) * _FIRST_FACTOR
    return _fold(_fold(x, 27) * _SECOND_FACTOR, 31)


def _fold(x: Tensor, shift: int) -> Tensor:
    """`x ^ (x >> shift)` for unsigned numbers."""
    return x ^ ((x >> shift) & ((1 << (64 - shift)) - 1))
