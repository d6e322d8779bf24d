"""The weights of a linear layer, in a form that the native kernels can multiply."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from .blocks import PANEL_ROWS
from .foreign import Codes, codes_of
from .operands import FORMATS, is_readable, operand, optional_operand


@dataclass(frozen=True)
class Matrix:
    """`rows` outputs of `columns` inputs each. The shape is stated apart from `data`, whose layout `format` decides."""

    data: Tensor
    format: int
    rows: int
    columns: int
    bias: Tensor | None = None
    codes: Codes | None = None
    """Of a matrix that another library has quantised."""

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
        if "forward" in vars(module):
            return None
        if isinstance(module, BlockLayer):
            return module.matrix()
        if codes := codes_of(module):
            bias = module._parameters.get("bias")
            is_usable = bias is None or is_readable(bias)
            return cls(codes.data, codes.format, *codes.shape, bias, codes) if is_usable else None
        if type(module) is not nn.Linear or "weight" not in module._parameters:
            return None
        return cls.dense(module.weight, module.bias)

    @property
    def has_blocks(self) -> bool:
        return self.codes is None and self.format not in FORMATS.values()

    def part(self, rows: range) -> Matrix:
        """Some rows, for a layer that holds several projections."""
        if self.codes:
            raise ValueError("the projections of this layer may share scales")
        unit = PANEL_ROWS if self.has_blocks else 1
        if rows.start % unit:
            raise ValueError("the projections of this layer meet inside a panel")
        bias = None if self.bias is None else self.bias[rows.start : rows.stop]
        return replace(self, data=self.data[rows.start // unit : -(-rows.stop // unit)], rows=len(rows), bias=bias)

    def takes(self, x: Tensor) -> bool:
        """Whether the kernels can multiply these activations [..., columns] by this matrix."""
        is_like = self.codes.dtype == x.dtype if self.codes else self.has_blocks or FORMATS.get(x.dtype) == self.format
        return is_like and x.shape[-1] == self.columns and (self.bias is None or self.bias.dtype == x.dtype)

    def operand(self) -> tuple[Any, ...]:
        scales = self.codes and self.codes.scales_operand()
        return operand(self.data), self.format, self.rows, self.columns, optional_operand(self.bias), scales


class BlockLayer:
    """A linear layer or an embedding whose weights are in a block format."""

    def matrix(self) -> Matrix:
        raise NotImplementedError

    def rows(self, indices: Tensor) -> Tensor:
        """Some rows [..., columns] of the matrix, dequantised to fp32."""
        raise NotImplementedError


def has_block_layers(model: nn.Module) -> bool:
    return any(isinstance(module, BlockLayer) for module in model.modules())
