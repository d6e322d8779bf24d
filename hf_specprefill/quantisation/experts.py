"""The experts of a mixture as two linear layers, which can be packed like any others."""

from __future__ import annotations

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from ..kernels.block_layers import QuantizedLinear
from ..kernels.blocks import PANEL_ROWS
from ..kernels.cpu.backend import NativeBackend
from ..kernels.dispatch import cpu_backend
from ..kernels.experts import Groups, run_experts
from ..kernels.operands import is_readable
from ..models.families import has_plain_experts


def can_be_packed(module: Any) -> bool:
    """Whether this is a stack of experts whose matrices each consist of whole blocks and panels."""
    if not has_plain_experts(module) or "forward" in vars(module):
        return False
    is_usual = not module.has_gate or type(module)._apply_gate is moe._default_apply_gate
    return is_usual and all(one.shape[1] % PANEL_ROWS == 0 == one.shape[2] % 32 for one in module.parameters())


def packable_experts(module: Any) -> QuantizedExperts | None:
    """What can take the place of a stack of experts that has no weights yet, if anything."""
    if type(module).__name__ == "GptOssExperts":
        return ClampedExperts(module)
    return QuantizedExperts(module) if can_be_packed(module) else None


class QuantizedExperts(nn.Module):
    """Each layer holds the rows of one expert after the other. They start as plain layers, which are then packed."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.num_experts, self.has_gate = len(experts.down_proj), experts.has_gate
        self._adopt(experts)
        self.train(experts.training)

    def _adopt(self, experts: Any) -> None:
        self.act_fn = experts.act_fn
        for name, weight in experts.named_parameters(recurse=False):
            self.add_module(name, _linear(weight))

    @torch.compiler.disable
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        names = "gate_up_proj" if self.has_gate else "up_proj", "down_proj"
        up, down = (partial(self._multiply, name) for name in names)
        return run_experts(hidden_states, top_k_index, top_k_weights, up, self._activate, down)

    def _activate(self, x: Tensor) -> Tensor:
        if not self.has_gate:
            return self.act_fn(x)
        gate, up = x.chunk(2, -1)
        return self.act_fn(gate) * up

    def _multiply(self, name: str, x: Tensor, groups: Groups) -> Tensor:
        layer: Any = self.get_submodule(name)
        if type(layer) not in (QuantizedLinear, nn.Linear):
            raise ValueError("packed experts cannot have adapters")
        rows, backend = layer.out_features // self.num_experts, cpu_backend()
        parts = zip(x.split([count for _, count in groups]), groups, strict=True)
        if type(layer) is nn.Linear:  # a file may have some of the matrices in 16 bits
            weights = layer.weight.unflatten(0, (self.num_experts, rows))
            return torch.cat([nn.functional.linear(part, weights[expert]) for part, (expert, _) in parts])
        is_differentiated = torch.is_grad_enabled() and x.requires_grad
        is_native = isinstance(backend, NativeBackend) and layer.weight.is_cpu and rows % PANEL_ROWS == 0
        if is_native and is_readable(x) and not is_differentiated:
            return cast(NativeBackend, backend).grouped_multiply(layer.matrix(), rows, x, groups)
        indices = torch.arange(rows, device="cpu")
        products = [part.float() @ layer.rows(expert * rows + indices).T for part, (expert, _) in parts]
        return torch.cat(products).to(x.dtype)


class ClampedExperts(QuantizedExperts):
    """The experts of gpt-oss, which have biases, as its GGUF files have them: a gate's rows come before the others."""

    def _adopt(self, experts: Any) -> None:
        self.alpha, self.limit = experts.alpha, experts.limit
        for name in ("gate_up_proj", "down_proj"):
            self.add_module(name, _linear(getattr(experts, name).transpose(1, 2)))
            self.register_parameter(f"{name}_bias", nn.Parameter(getattr(experts, f"{name}_bias").flatten()))

    def _activate(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        gate = gate.clamp(max=self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up.clamp(-self.limit, self.limit) + 1)

    def _multiply(self, name: str, x: Tensor, groups: Groups) -> Tensor:
        biases = getattr(self, f"{name}_bias").view(self.num_experts, -1)
        experts = [expert for expert, count in groups for _ in range(count)]
        return super()._multiply(name, x, groups) + biases[experts]


def _linear(stack: Tensor) -> nn.Linear:
    linear = nn.Linear(stack.shape[2], stack.shape[0] * stack.shape[1], bias=False, device="meta")
    linear.weight = nn.Parameter(stack.detach().flatten(0, 1))
    return linear
