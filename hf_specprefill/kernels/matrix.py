"""The weights of a linear layer, in a form that the native kernels can multiply."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from .operands import FORMATS, is_readable, operand, optional_operand


@dataclass(frozen=True)
class Matrix:
    """`rows` outputs of `columns` inputs each. The shape is stated apart from `data`, whose layout `format` decides."""

    data: Tensor
    format: int
    rows: int
    columns: int
    bias: Tensor | None = None

    @classmethod
    def dense(cls, weight: Tensor, bias: Tensor | None = None) -> Matrix | None:
        """The matrix of a weight [rows, columns] and its bias, or None if the kernels cannot read them in place."""
        if weight.ndim != 2 or not is_readable(weight):
            return None
        if bias is not None and not (is_readable(bias) and (bias.dtype, *bias.shape) == (weight.dtype, len(weight))):
            return None
        return cls(weight, FORMATS[weight.dtype], weight.shape[0], weight.shape[1], bias)

    @classmethod
    def of(cls, module: nn.Module) -> Matrix | None:
        """The matrix that a module multiplies by, or None unless that is all it does and the kernels can read it."""
        if type(module) is not nn.Linear or "forward" in vars(module) or "weight" not in module._parameters:
            return None
        return cls.dense(module.weight, module.bias)

    def part(self, index: int, count: int) -> Matrix:
        """One of `count` equal ranges of rows, for a layer that holds several projections."""
        bias = None if self.bias is None else self.bias.chunk(count)[index]
        return replace(self, data=self.data.chunk(count)[index], rows=self.rows // count, bias=bias)

    def takes(self, x: Tensor) -> bool:
        """Whether the kernels can multiply these activations [..., columns] by this matrix."""
        return FORMATS.get(x.dtype) == self.format and x.shape[-1] == self.columns

    def operand(self) -> tuple[Any, ...]:
        return operand(self.data), self.format, self.rows, self.columns, optional_operand(self.bias)
