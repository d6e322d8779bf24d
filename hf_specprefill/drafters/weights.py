"""The target's embedding and output layer, which heads borrow."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.cpu.backend import NativeBackend
from ..kernels.matrix import BlockLayer
from ..kernels.reference import TorchBackend


class Weights:
    """Lent for one call or one training run. A drafter that kept it would keep the model alive."""

    def __init__(self, model: Any, backend: TorchBackend | None = None) -> None:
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

    @cached_property
    def _output_table(self) -> Tensor:
        weight = self.output.weight
        if type(weight) is nn.Parameter and weight.is_floating_point() and not weight.is_meta:
            return weight
        # A layer that is offloaded, or quantised by another library, shows its matrix when applied to the identity.
        identity = torch.eye(self.output.in_features, dtype=self._model_dtype, device=self.device)
        return (self.output(identity) - self.output(0 * identity[:1])).T
