"""Linear layers and embeddings whose weights stay in a block format. They work with or without `enable`."""

from __future__ import annotations

from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor, nn

from .blocks import BLOCK_FORMATS, BlockFormat
from .cpu.backend import NativeBackend
from .dispatch import cpu_backend
from .matrix import BlockLayer, Matrix
from .operands import is_readable

_VALUES_AT_ONCE = 1 << 22  # that are dequantised together, which bounds the memory beside the packed weights


class Packed(BlockLayer):
    """`weight` holds the bytes of the panels of a matrix whose shape is `matrix_shape`."""

    weight: Any

    def _hold(self, weight: nn.Parameter, block_format: BlockFormat, shape: tuple[int, int]) -> None:
        self.weight, self.format_name, self.matrix_shape = weight, block_format.name, shape

    @property
    def block_format(self) -> BlockFormat:
        return BLOCK_FORMATS[self.format_name]

    def matrix(self) -> Matrix:
        return Matrix(self.weight, self.block_format.code, *self.matrix_shape, getattr(self, "bias", None))

    def file_rows(self, indices: np.ndarray) -> np.ndarray:
        """The bytes that a GGUF file has for these rows."""
        return self.block_format.unpack(self.weight.detach().cpu().numpy(), indices)

    def rows(self, indices: Tensor) -> Tensor:
        wanted = indices.flatten().tolist()
        if wanted and not 0 <= min(wanted) <= max(wanted) < self.matrix_shape[0]:
            raise IndexError(f"an index is outside this table of {self.matrix_shape[0]:,} rows")
        if not wanted:
            values = torch.empty(0, dtype=torch.float32, device="cpu")
        elif self.weight.is_cpu and isinstance(backend := cpu_backend(), NativeBackend):
            values = backend.dequantise(self.matrix(), wanted)
        else:
            stored = self.file_rows(np.array(wanted))
            values = torch.from_numpy(gguf.dequantize(stored, gguf.GGMLQuantizationType[self.format_name.upper()]))
        return values.view(*indices.shape, self.matrix_shape[1]).to(self.weight.device)

    def row_ranges(self) -> tuple[Tensor, ...]:
        """The indices of all rows, in ranges that are small enough to dequantise."""
        return torch.arange(self.matrix_shape[0], device="cpu").split(max(1, _VALUES_AT_ONCE // self.matrix_shape[1]))


class QuantizedLinear(Packed, nn.Linear):
    """On a CPU it rounds each token's activations to int8. Elsewhere it dequantises its weights at every call."""

    def __init__(self, weight: nn.Parameter, block_format: BlockFormat, shape: tuple[int, int], bias: Any) -> None:
        nn.Module.__init__(self)
        self._hold(weight, block_format, shape)
        self.out_features, self.in_features = shape
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() and (input.requires_grad or (self.bias is not None and self.bias.requires_grad)):
            return _Differentiable.apply(input, self.bias, self)
        return self.multiply(input)

    @torch.compiler.disable
    def multiply(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise RuntimeError(f"this layer takes {self.in_features} features, not {x.shape[-1]}")
        if not x.is_floating_point():
            raise RuntimeError(f"this layer takes floating-point activations, not {x.dtype}")
        x, matrix = x.contiguous(), self.matrix()
        if (
            self.weight.is_cpu
            and is_readable(x)
            and matrix.takes(x)
            and isinstance(backend := cpu_backend(), NativeBackend)
        ):
            return backend.multiply(self._for_matrix(x), matrix)
        product = torch.cat([x.float() @ self.rows(indices).T for indices in self.row_ranges()], -1)
        return (product if self.bias is None else product + self.bias).to(x.dtype)

    def _for_matrix(self, x: Tensor) -> Tensor:
        return x

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format_name}"


class TiledLinear(QuantizedLinear):
    """Gated DeltaNet's output projection, with its columns in llama.cpp's order of the heads.

    A block can span two heads, so the inputs are reordered and not the weights. `matrix` expects them reordered.
    """

    file_columns: np.ndarray
    """Where the weights have the column of each input."""

    def rows(self, indices: Tensor) -> Tensor:
        return super().rows(indices)[..., self.file_columns]

    def _for_matrix(self, x: Tensor) -> Tensor:
        return torch.empty_like(x).index_copy_(-1, torch.from_numpy(self.file_columns), x)


class _Differentiable(torch.autograd.Function):
    """The gradients of a frozen quantised layer, as if its activations had not been rounded. Adapters train on them."""

    @staticmethod
    def forward(context: Any, x: Tensor, bias: Tensor | None, layer: QuantizedLinear) -> Tensor:
        context.layer = layer
        return layer.multiply(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Any, Tensor | None, None]:
        layer, (gradient,) = context.layer, gradients
        of_input: Any = sum(gradient[..., indices].float() @ layer.rows(indices) for indices in layer.row_ranges())
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if context.needs_input_grad[1] else None
        return of_input.to(gradient.dtype), of_bias, None


class QuantizedEmbedding(Packed, nn.Embedding):
    like: Tensor

    def __init__(
        self,
        weight: nn.Parameter,
        block_format: BlockFormat,
        shape: tuple[int, int],
        dtype: torch.dtype,
        scale: float = 1.0,
    ) -> None:
        nn.Module.__init__(self)
        self._hold(weight, block_format, shape)
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx, self.max_norm, self.norm_type = None, None, 2.0
        self.scale = scale
        self.scale_grad_by_freq = self.sparse = False
        self.register_buffer("like", torch.zeros(1, dtype=dtype, device="cpu"), persistent=False)  # follows `model.to`

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        rows = self.rows(input).to(self.like.dtype)
        return rows if self.scale == 1 else rows * self.scale

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, format={self.format_name}"


def is_replaceable(module: nn.Module) -> bool:
    """Whether a quantised layer can stand in for this one. Gemma's embeddings multiply their rows by a constant."""
    cls = type(module)
    is_scaled = cls.__module__.startswith("transformers.models.gemma") and cls.__name__.endswith("ScaledWordEmbedding")
    is_table = (cls is nn.Embedding or is_scaled) and module.max_norm is None
    return (is_table or cls is nn.Linear) and "forward" not in vars(module)


def replace_layer(
    model: Any,
    name: str,
    weight: nn.Parameter,
    block_format: BlockFormat,
    dtype: torch.dtype,
    file_columns: np.ndarray | None = None,
) -> None:
    """Put a quantised layer with these panels in the place of the model's linear layer or embedding of this name."""
    old = model.get_submodule(name)
    shape = old.weight.shape[0], old.weight.shape[1]
    new: nn.Module
    if file_columns is not None:
        new = TiledLinear(weight, block_format, shape, old.bias)
        new.file_columns = file_columns
    elif isinstance(old, nn.Linear):
        new = QuantizedLinear(weight, block_format, shape, old.bias)
    else:
        new = QuantizedEmbedding(
            weight, block_format, shape, dtype, float(getattr(old, "embed_scale", torch.ones(())).to(dtype))
        )
    vars(new).update({hooks: value for hooks, value in vars(old).items() if "hook" in hooks}, training=old.training)
    model.set_submodule(name, new)
