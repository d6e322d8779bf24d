"""Rounding a matrix of weights to a block format."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from .blocks import BlockFormat
from .cpu.backend import NativeBackend
from .cpu.threads import n_threads
from .operands import operand


def empty_panels(block_format: BlockFormat, shape: tuple[int, int]) -> nn.Parameter:
    """The memory is numpy's, which unlike torch asks Linux for huge pages. It starts at a cache line."""
    n_panels, panel_bytes = block_format.panel_shape(*shape)
    memory = np.empty(n_panels * panel_bytes + 64, np.uint8)
    panels = memory[-memory.ctypes.data % 64 :][: n_panels * panel_bytes].reshape(n_panels, panel_bytes)
    with torch.inference_mode(False):
        return nn.Parameter(torch.from_numpy(panels), False)


def round_matrix(weight: Tensor, block_format: BlockFormat, backend: NativeBackend) -> nn.Parameter:
    """The panels of a matrix of finite weights. For Q4_0, each block's scale is found by a search."""
    panels = empty_panels(block_format, (weight.shape[0], weight.shape[1]))
    backend.module.quantise(
        weight=operand(weight.detach().contiguous()),
        out=operand(panels),
        format=block_format.code,
        n_threads=n_threads(),
    )
    return panels
