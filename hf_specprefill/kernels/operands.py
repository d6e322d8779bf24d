"""The one way for a tensor to reach the native kernels. `cpu/boundary.h` checks its dtype and shape again."""

from __future__ import annotations

import torch
from torch import Tensor, nn

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_BYTES = 3  # the format of the 8-bit integer tensors that hold quantised weights

Operand = tuple[int, int, torch.Size, torch.UntypedStorage]
"""The address, format and shape of a tensor, and its storage, which lives for as long as the operand does."""


def is_readable(tensor: Tensor) -> bool:
    """Whether a tensor is plain contiguous memory on the CPU, of a floating-point type that the kernels know."""
    return tensor.dtype in FORMATS and is_plain_memory(tensor)


def is_plain_memory(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)  # subclasses are quantised or sharded
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and tensor.is_contiguous()
        and not tensor.is_neg()
        # Offloading can leave a tensor its shape and take away its memory.
        and 0 < tensor.nbytes <= tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    )


def has_memory(tensor: Tensor) -> bool:
    """Whether the storage of a tensor with any strides reaches to its last value."""
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    # Offloading can leave a tensor its shape and take away its memory.
    end = (tensor.storage_offset() + span) * tensor.itemsize
    return not tensor.is_meta and bool(end <= tensor.untyped_storage().nbytes())


def operand(tensor: Tensor) -> Operand:
    """Describe a tensor for one native call. A tensor that others can reach may move before the next one."""
    code = _BYTES if tensor.dtype in (torch.uint8, torch.int8) else FORMATS.get(tensor.dtype)
    if code is None or not is_plain_memory(tensor):
        raise _unreadable(tensor)
    return tensor.data_ptr(), code, tensor.shape, tensor.untyped_storage()


def bytes_operand(tensor: Tensor) -> Operand:
    """The memory of a tensor of any dtype, as one row of bytes."""
    if not is_plain_memory(tensor):
        raise _unreadable(tensor)
    return tensor.data_ptr(), _BYTES, torch.Size([tensor.nbytes]), tensor.untyped_storage()


def _unreadable(tensor: Tensor) -> ValueError:
    return ValueError(
        f"the native kernels cannot read this {type(tensor).__name__} of {tensor.dtype} on {tensor.device}, with "
        f"shape {list(tensor.shape)}"
    )


def optional_operand(tensor: Tensor | None) -> Operand | None:
    return None if tensor is None else operand(tensor)
