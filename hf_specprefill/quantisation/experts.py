"""The experts of a mixture as two linear layers, which can be packed like any others."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from ..kernels.blocks import PANEL_ROWS
from ..kernels.cpu.backend import NativeBackend
from ..kernels.dispatch import cpu_backend
from ..kernels.experts import Groups, run_experts
from ..kernels.operands import is_readable
from ..models.families import has_plain_experts
from .layers import QuantizedLinear


def can_be_packed(module: Any) -> bool:
    """Whether this is a stack of experts whose matrices each consist of whole blocks and panels."""
    if not has_plain_experts(module) or "forward" in vars(module):
        return False
    is_usual = not module.has_gate or type(module)._apply_gate is moe._default_apply_gate
    return is_usual and all(one.shape[1] % PANEL_ROWS == 0 == one.shape[2] % 32 for one in module.parameters())


class QuantizedExperts(nn.Module):
    """Each layer holds the rows of one expert after the other. They start as plain layers, and must then be packed."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.num_experts, self.has_gate, self.act_fn = len(experts.down_proj), experts.has_gate, experts.act_fn
        for name, weight in experts.named_parameters(recurse=False):
            linear = nn.Linear(weight.shape[2], weight.shape[0] * weight.shape[1], bias=False, device="meta")
            linear.weight = nn.Parameter(weight.detach().flatten(0, 1))
            self.add_module(name, linear)
        self.train(experts.training)

    @torch.compiler.disable
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        names = "gate_up_proj" if self.has_gate else "up_proj", "down_proj"
        up, down = (partial(self._multiply, self.get_submodule(name)) for name in names)
        return run_experts(hidden_states, top_k_index, top_k_weights, up, self._activate, down)

    def _activate(self, x: Tensor) -> Tensor:
        if not self.has_gate:
            return self.act_fn(x)
        gate, up = x.chunk(2, -1)
        return self.act_fn(gate) * up

    def _multiply(self, layer: Any, x: Tensor, groups: Groups) -> Tensor:
        if type(layer) is not QuantizedLinear:
            raise ValueError("packed experts cannot have adapters")
        rows, backend = layer.out_features // self.num_experts, cpu_backend()
        is_differentiated = torch.is_grad_enabled() and x.requires_grad
        if isinstance(backend, NativeBackend) and layer.weight.is_cpu and is_readable(x) and not is_differentiated:
            return backend.grouped_multiply(layer.matrix(), rows, x, groups)
        parts = zip(x.split([count for _, count in groups]), groups, strict=True)
        indices = torch.arange(rows, device="cpu")
        return torch.cat([part.float() @ layer.rows(expert * rows + indices).T for part, (expert, _) in parts]).to(
            x.dtype
        )
