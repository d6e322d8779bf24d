"""The target's states at [SPEC] slots, differentiable in the slot's embedding.

No real token attends to a slot, so the text is read once without gradients, and only the slots go through autograd.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.taps import Taps
from ..engine.view import make_view
from ..kernels.attention import PackedAttention
from ..kernels.layout import Layout, Segment
from ..kernels.packed import PackedModel
from ..kernels.reference import AttentionRule, TorchBackend, explicit_attention


class _SlotBackend(TorchBackend):
    """Attention for a slot after each of the last cached tokens. A slot sees the tokens before it, and itself."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, buffers: Sequence[Tensor], layout: Layout, rule: AttentionRule
    ) -> Tensor:
        past, (count, heads, size) = layout.segments[0].past, query.shape
        keys, values = (
            torch.cat([buffer[0, :, :past], new.transpose(0, 1)], 1).float()
            for buffer, new in zip(buffers, (key, value), strict=True)
        )
        distance = torch.arange(past - count + 1, past + 1)[:, None] - torch.arange(past)
        visible = (distance > 0) & (distance < (rule.window or past + 1))
        mask = torch.cat([visible, torch.eye(count, dtype=torch.bool)], 1).to(query.device)
        folded = query.transpose(0, 1).reshape(len(keys), -1, size).float()
        mixed = explicit_attention(folded, keys, values, mask.repeat(heads // len(keys), 1), rule)
        return mixed.reshape(heads, count, -1).transpose(0, 1).to(value.dtype)


class _WidenedLinear(torch.autograd.Function):
    """A frozen 16-bit linear layer in fp32, which a CPU runs several times faster. It keeps no wide copy."""

    @staticmethod
    def forward(context: Any, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
        context.weight = weight
        return nn.functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, Tensor]:
        return None, None, (gradients[0].float() @ context.weight.float()).to(gradients[0].dtype)


class SlotReader:
    def __init__(self, model: Any) -> None:
        self._packed = PackedModel(model)
        self._attention = PackedAttention(model.config, _SlotBackend(), 1, None, ())
        self._attention.cache = self._packed.cache
        self._view = make_view(model, self._attention)
        for module in self._view.modules():
            if type(module) is nn.Linear and module.weight.is_cpu and "forward" not in vars(module):
                vars(module)["forward"] = partial(_WidenedLinear.apply, module.weight, module.bias)
        self._taps = Taps(self._view, [model.config.num_hidden_layers - 1], logits=False)
        self._device = model.device

    def states(self, text: Sequence[int], count: int, embedding: Tensor) -> Tensor:
        """The final states [count, 1, hidden size] of the slots after each of the last `count` tokens of `text`."""
        self._packed.cache.lengths[0] = 0
        self._packed.extend(text)
        self._attention.layout = Layout([Segment(0, len(text), count)])
        self._taps.inserted = range(count), embedding
        positions = torch.arange(len(text) - count + 1, len(text) + 1, device=self._device)[None]
        self._view(input_ids=torch.zeros_like(positions), position_ids=positions, use_cache=False)
        (states,) = self._taps.take().values()
        return states[:, None].to(embedding.device)
