"""Finding the codes and scales of a layer that bitsandbytes or torchao has quantised, for the native kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.quantisers import is_4_bit, is_foreign, is_repacked, may_quantise_activations, quant_state, stored_tensors
from .operands import is_plain_memory, operand, optional_operand

TABLE_CODES, BYTE_CODES = 16, 17  # the numbers that the native kernels know these formats by

_RUN = 32  # the kernels dequantise this many weights at a time
_NESTED_GROUP = 256


@dataclass(frozen=True)
class Codes:
    """Quantised weights in row-major order, and a scale for each `group` consecutive ones (see `cpu/codes.h`)."""

    format: int
    shape: tuple[int, int]
    dtype: torch.dtype
    """Of the weights that the codes stand for."""
    data: Tensor
    group: int
    scales: Tensor
    zero_points: Tensor | None = None
    table: Tensor | None = None
    nested: tuple[Tensor, Tensor, Tensor] | None = None
    """Where the scales are themselves codes: their table, their scales and their offset."""

    def scales_operand(self) -> dict[str, Any]:
        return {
            "group": self.group,
            "scales": operand(self.scales.view(-1)),
            "zero_points": optional_operand(None if self.zero_points is None else self.zero_points.view(-1)),
            "table": optional_operand(self.table),
            "nested": self.nested and [operand(tensor.view(-1)) for tensor in self.nested],
        }


def codes_of(module: Any) -> Codes | None:
    """The codes that a linear layer multiplies by, or None unless that is all it does and the kernels can read them."""
    if not is_foreign(weight := module._parameters.get("weight")):
        return None
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    if owner is nn.Linear:
        codes = _torchao_codes(weight)
    elif is_4_bit(module):
        codes = _bitsandbytes_codes(weight, module.compute_dtype)
    else:
        return None
    if codes is None or codes.group % _RUN or codes.shape[1] % _RUN:
        return None
    return codes if all(map(is_plain_memory, stored_tensors(weight))) else None


def _bitsandbytes_codes(weight: Any, compute_dtype: torch.dtype | None) -> Codes | None:
    # A repack changes the state before the codes, so the codes are taken first. These checks reject its every step.
    data, state = weight.data, quant_state(weight)
    if is_repacked(state) or data.dtype != torch.uint8 or data.numel() not in data.shape:
        return None
    if compute_dtype not in (None, state.dtype, torch.float32) or not data.is_contiguous():
        return None
    if state.nested and state.absmax.dtype != torch.uint8:
        return None
    nested = (state.state2.code, state.state2.absmax, state.offset) if state.nested else None
    if nested and (state.state2.blocksize != _NESTED_GROUP or not isinstance(state.offset, Tensor)):
        return None
    floats = (state.code, *(nested or (state.absmax,)))
    if any(tensor.dtype != torch.float32 for tensor in floats):
        return None
    data, shape = data.view(-1), (state.shape[0], state.shape[1])
    return Codes(TABLE_CODES, shape, state.dtype, data, state.blocksize, state.absmax, table=state.code, nested=nested)


def _torchao_codes(weight: Any) -> Codes | None:
    if type(weight).__name__ not in ("Int8Tensor", "IntxUnpackedToInt8Tensor") or may_quantise_activations(weight):
        return None
    if weight.ndim != 2 or getattr(weight, "act_pre_scale", None) is not None or not weight.qdata.is_contiguous():
        return None
    (rows, columns), (group_rows, group_columns), zero_points = weight.shape, weight.block_size, weight.zero_point
    if (group_rows > 1 and group_columns < columns) or weight.scale.dtype not in (weight.dtype, torch.float32):
        return None
    if zero_points is not None and (zero_points.dtype, zero_points.numel()) != (torch.int8, weight.scale.numel()):
        return None
    group = group_rows * group_columns
    return Codes(BYTE_CODES, (rows, columns), weight.dtype, weight.qdata.view(-1), group, weight.scale, zero_points)
