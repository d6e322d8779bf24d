"""The target's embedding and output layer, which heads borrow."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..kernels.blocks import BLOCK_FORMATS
from ..kernels.cpu.backend import NativeBackend
from ..kernels.matrix import BlockLayer, Matrix
from ..kernels.operands import is_readable
from ..kernels.reference import TorchBackend
from ..kernels.rounding import round_matrix

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Weights:
    """Lent for one call or one training run. A drafter that kept it would keep the model alive."""

    def __init__(self, model: PreTrainedModel, backend: TorchBackend | None = None) -> None:
        self.model = model
        self.embedding, self.output = model.get_input_embeddings(), model.get_output_embeddings()
        self.backend = backend or TorchBackend()
        self.device = torch.device("cpu") if model.device.type == "meta" else model.device
        self._model_dtype = model.dtype

    @property
    def dtype(self) -> torch.dtype:
        """The fastest type for a head's matrices here."""
        if self.device.type != "cpu":
            return self._model_dtype
        return torch.bfloat16 if isinstance(self.backend, NativeBackend) else torch.float32

    @property
    def output_device(self) -> torch.device:
        """Where the output layer and the last hidden states are, which on several GPUs is not the first."""
        device = next(self.output.parameters()).device
        return self.device if device.type == "meta" else device

    @cached_property
    def vocab_size(self) -> int:
        return self.model.config.get_text_config().vocab_size

    @torch.no_grad()
    def embed(self, tokens: Tensor) -> Tensor:
        """What the target's embedding gives for these tokens, in fp32 and on their device."""
        return self.embedding(tokens.to(self.device)).to(tokens.device, torch.float32)

    @torch.no_grad()
    def output_rows(self, tokens: Tensor) -> Tensor:
        """The rows [tokens, hidden size] of the target's output layer, in fp32 and on the tokens' device."""
        if isinstance(self.output, BlockLayer):
            return self.output.rows(tokens).to(tokens.device)
        return self._output_table[tokens.to(self._output_table.device)].to(tokens.device, torch.float32)

    def logits(self, hidden: Tensor) -> Tensor:
        """The products of `hidden` [rows, hidden size] with the whole output layer."""
        if isinstance(self.output, BlockLayer):
            return self.model.get_output_embeddings()(hidden)
        return self.backend.linear(hidden.to(self._output_table), self._output_table).to(hidden.device)

    def rounded(self, weight: Tensor, bias: Tensor | None = None) -> Matrix | None:
        """A head's matrix in 8 bits, which a CPU reads in half the time, or None if the kernels cannot take it so."""
        block_format = BLOCK_FORMATS["q8_0"]
        if not isinstance(self.backend, NativeBackend) or not is_readable(weight) or weight.shape[1] % 32:
            return None
        panels = round_matrix(weight.nan_to_num(0, 0, 0), block_format, self.backend)
        return Matrix(panels, block_format.code, weight.shape[0], weight.shape[1], bias)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        """A head's linear layer on the call's kernels. It is rounded, unless the target itself is exact to 32 bits."""
        is_exact = self._model_dtype == torch.float32 and not isinstance(self.output, BlockLayer)
        if isinstance(self.backend, NativeBackend) and not is_exact and (matrix := self.rounded(weight, bias)):
            return partial(_multiply, self.backend, matrix)
        return partial(self.backend.linear, weight=weight, bias=bias)

    @cached_property
    def _output_table(self) -> Tensor:
        weight = self.output.weight
        if type(weight) is nn.Parameter and weight.is_floating_point() and not weight.is_meta:
            return weight
        # A layer that is offloaded, or quantised by another library, shows its matrix when applied to the identity.
        identity = torch.eye(self.output.in_features, dtype=self._model_dtype, device=self.device)
        return (self.output(identity) - self.output(0 * identity[:1])).T


def _multiply(backend: NativeBackend, matrix: Matrix, x: Tensor) -> Tensor:
    return backend.multiply(x.contiguous(), matrix)
