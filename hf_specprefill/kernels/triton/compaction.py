"""Moving the accepted path to the front of a sequence's new tokens, for all layers in one launch."""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..layout import upload


@triton.jit(do_not_specialize=["buffers", "moves", "capacity"])
def move_kernel(
    Table: tl.tensor, buffers: int, moves: int, capacity: int, WORDS: tl.constexpr, WIDTH: tl.constexpr
) -> None:  # fmt: skip
    """`Table` holds the buffers' addresses, then (source, target) pairs. A token's head is WORDS 32-bit words."""
    head, words = tl.program_id(1), tl.arange(0, WIDTH)
    start = tl.load(Table + tl.program_id(0)).to(tl.pointer_type(tl.int32))
    tokens = start + head.to(tl.int64) * capacity * WORDS
    for move in range(moves):
        pair = Table + buffers + 2 * move
        moved = tl.load(tokens + tl.load(pair) * WORDS + words, mask=words < WORDS)
        tl.debug_barrier()  # a later move may overwrite this source
        tl.store(tokens + tl.load(pair + 1) * WORDS + words, moved, mask=words < WORDS)


def move_tokens(buffers: Sequence[Tensor], pairs: Sequence[tuple[int, int]]) -> None:
    """`TorchBackend.move` for contiguous buffers of one shape and dtype, on one device."""
    heads, capacity, head_dim = buffers[0].shape
    table = upload(
        [*(buffer.data_ptr() for buffer in buffers), *(index for pair in pairs for index in pair)], buffers[0].device
    )
    words = head_dim * buffers[0].itemsize // 4
    move_kernel[len(buffers), heads](table, len(buffers), len(pairs), capacity, words, triton.next_power_of_2(words))
