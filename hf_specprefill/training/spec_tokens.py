"""The target's states at [SPEC] spec tokens, differentiable in the spec token's embedding.

No real token attends to a spec token, so the text is read once without gradients, and only the spec tokens go through
autograd.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..compat.quantisers import dequantised, is_4_bit, is_foreign
from ..engine.cache.state import SequenceState
from ..engine.engine import Engine
from ..engine.passes import Pass, PassOptions
from ..engine.runners.forward import ModelForward
from ..kernels.buffers import Buffers
from ..kernels.layout import Layout
from ..kernels.reference import AttentionRule, TorchBackend, explicit_attention


class _SpecTokenBackend(TorchBackend):
    """Attention for a spec token after each of the last cached tokens. Each sees the tokens before it, and itself."""

    def linear_forward(self, module: Any) -> Callable[..., Tensor] | None:
        # The forward of bitsandbytes may repack the target's weights for a kernel that has no gradients.
        is_known = not is_foreign(module.weight) or is_4_bit(module)
        is_taken = is_known and module.weight.is_cpu and "forward" not in vars(module)
        return partial(_WidenedLinear.apply, module.weight, module.bias) if is_taken else None

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, caches: Sequence[Buffers], layout: Layout, rule: AttentionRule
    ) -> Tensor:
        past, (count, heads, head_dim) = layout.segments[0].past, query.shape
        keys, values = (
            torch.cat([buffer[:, :past], new.transpose(0, 1)], 1).float()
            for buffer, new in zip((caches[0].keys, caches[0].values), (key, value), strict=True)
        )
        distance = torch.arange(past - count + 1, past + 1)[:, None] - torch.arange(past)
        visible = (distance > 0) & (distance < (rule.window or past + 1))
        mask = torch.cat([visible, torch.eye(count, dtype=torch.bool)], 1).to(query.device)
        folded = query.transpose(0, 1).reshape(len(keys), -1, head_dim).float()
        mixed = explicit_attention(folded, keys, values, mask.repeat(heads // len(keys), 1), rule)
        return mixed.reshape(heads, count, -1).transpose(0, 1).to(value.dtype)


class _WidenedLinear(torch.autograd.Function):
    """A frozen linear layer in fp32, which a CPU runs several times faster. It keeps no wide copy."""

    @staticmethod
    def forward(context: Any, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
        context.weight = weight
        return nn.functional.linear(x.float(), _widened(weight), None if bias is None else bias.float()).to(x.dtype)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, Tensor]:
        return None, None, (gradients[0].float() @ _widened(context.weight)).to(gradients[0].dtype)


def _widened(weight: Tensor) -> Tensor:
    return (dequantised(weight) if is_foreign(weight) else weight).float()


class SpecTokenReader:
    def __init__(self, model: PreTrainedModel) -> None:
        self._engine = Engine(model)
        self._differentiable = ModelForward(model, self._engine.layers, _SpecTokenBackend())
        self._n_layers = len(self._engine.layers)

    def states(self, text: Sequence[int], count: int, embedding: Tensor) -> Tensor:
        """The final states [count, 1, hidden size] of a spec token after each of the last `count` tokens of `text`."""
        state, last = SequenceState(), self._n_layers - 1
        self._engine.extend(state, text, PassOptions(depth=self._n_layers))
        batch = Pass(
            PassOptions(tapped=[last], logits=False, spec_token_embedding=embedding), spec_tokens=list(range(count))
        )
        batch.add_chain(state, [0] * count, range(len(text) - count + 1, len(text) + 1), n_wanted=count)
        return self._differentiable.run(batch).hidden_states[last][:, None].to(embedding.device)
