"""What the native kernels can read, and how it is passed to them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layout import Layout
from ..reference import AttentionRule

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def is_readable(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether a tensor is plain contiguous memory of this dtype. Subclasses are quantised or sharded."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype == dtype
        and dtype in DTYPES
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and tensor.is_contiguous()
        and tensor.numel() > 0
    )


def is_plain_linear(module: nn.Module) -> bool:
    """Whether a module is exactly `nn.Linear`, with weights that stay where they are during a call."""
    if type(module) is not nn.Linear or "forward" in vars(module) or "weight" not in module._parameters:
        return False
    dtype = module.weight.dtype
    return is_readable(module.weight, dtype) and (module.bias is None or is_readable(module.bias, dtype))


def attention_arguments(
    buffers: Sequence[Tensor], layout: Layout, heads: int, rule: AttentionRule, sinks: Tensor | None = None
) -> tuple[float, ...]:
    """The fields of `AttentionArguments` in module.cpp. The caller keeps the tensors and the layout alive."""
    keys, values = buffers
    pointers = (keys.data_ptr(), values.data_ptr(), layout.table.buffer_info()[0], address(sinks))
    return (*pointers, heads, *keys.shape[1:], rule.window or 0, rule.scale, rule.softcap or 0.0)
