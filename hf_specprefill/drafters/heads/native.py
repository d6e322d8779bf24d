"""Running a head's step as one native call. In torch, a small head's step is mostly overhead."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.cpu.backend import NativeBackend
from ..weights import Weights
from .base import Head, Step
from .dlite import DLiteHead
from .runner import BRANCHES, Runner, Vocabulary

Part = Tensor | nn.Linear | tuple[Tensor | None, None] | None
_NO_LAYER = (None, None)


class _Parameters:
    """Tensors as the `Parameter` and `Projection` structs of kernels/cpu/rows.h, kept alive."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self._tensors: list[Tensor | None] = []
        for part in parts:
            several = (part.weight, part.bias) if isinstance(part, nn.Linear) else part
            self._tensors += several if isinstance(several, tuple) else [several]
        self._table = array("q")
        for index, tensor in enumerate(self._tensors):
            if tensor is None:
                self._table.extend((0, 0, 0))
                continue
            tensor = self._tensors[index] = torch.atleast_1d(tensor).contiguous()
            self._table.extend((tensor.data_ptr(), tensor.shape[:-1].numel(), tensor.shape[-1]))
        self.address = self._table.buffer_info()[0]


def _shared(head: Any) -> list[Part]:
    output, parts = head.output, []
    for one in (head.standardise_states, head.standardise_tokens):
        parts += [one.mean, one.scale, one.basis]
    return [*parts, output.up, output.down, output.out, output.norm.weight, output.state_shares]


def _owl(head: Any) -> list[Part]:
    spec = head.spec
    return [
        *(*head.projs, head.embedding),
        *((spec.down, spec.up) if spec else (_NO_LAYER, _NO_LAYER)),
        *(head.cell_ln.weight, head.cell_ln.bias, head.state_ln.weight, head.state_ln.bias),
        *((spec.share, spec.kept) if spec else (None, None)),
    ]


def _dlite(head: Any) -> list[Part]:
    config, sequential = head.config, head.sequential_head
    parts = [
        head.anchor_proj,
        *((sequential.prev_token_embedding, sequential.state_proj) if config.sequential_head else [_NO_LAYER] * 2),
        sequential.state_hidden_mlp,
        head.mask_embedding,
        head.layer_depth_embedding.weight[config.target_layer_ids].float(),
        *(head.context_norm.weight, head.norm.weight),
        *head.rotation(0, head.mask_embedding.device),
        *torch.tensor([config.rms_norm_eps, len(head.layers)], dtype=torch.float32, device="cpu"),
        *head.context_projs,
    ]
    for layer in head.layers:
        attention, mlp = layer.self_attn, layer.mlp
        parts += [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
        parts += [mlp.gate_proj, mlp.up_proj, mlp.down_proj, layer.input_layernorm.weight]
        parts += [attention.q_norm.weight, attention.k_norm.weight, layer.post_attention_layernorm.weight]
    return parts


class NativeRunner(Runner):
    def __init__(self, head: Head, weights: Weights) -> None:
        super().__init__(head, weights)
        assert isinstance(weights.backend, NativeBackend)
        config, self._module, self._is_dlite = head.config, weights.backend.module, isinstance(head, DLiteHead)
        self._parameters = _Parameters([*_shared(self.head), *(_dlite if self._is_dlite else _owl)(self.head)])
        self._memory = config.sequential_rank + head.depth * config.width if self._is_dlite else 2 * config.width
        self._hidden = config.target_hidden_size

    @staticmethod
    def suits(head: Head, weights: Weights) -> bool:
        """Larger heads, with tables of their own, spend their time in matrix products anyway."""
        return head.config.borrow and isinstance(weights.backend, NativeBackend) and weights.device.type == "cpu"

    def first(self, states: Tensor, tokens: Tensor, weights: Weights, slot: Tensor | None) -> Step:
        states, slot = states.float(), None if slot is None else slot.float().contiguous()
        return self._step(tokens, weights, torch.empty_like(states), states, slot, None)

    def next(self, memory: Tensor, states: Tensor, tokens: Tensor, weights: Weights) -> Step:
        return self._step(tokens, weights, states, None, None, memory)

    def _step(self, tokens: Tensor, weights: Weights, states: Tensor, *inputs: Tensor | None) -> Step:
        count, embeddings = len(tokens), weights.embed(tokens)
        if embeddings.shape[1] != self._hidden or states.shape[2] != self._hidden:
            raise ValueError("the target's states and embeddings are not as wide as the head's")
        step = Step(states.new_empty(count, self._hidden + 1), states.new_empty(count, self._memory), states)
        pointers = [0 if x is None else x.data_ptr() for x in (embeddings, *inputs, states, step.memory, step.query)]
        self._module.head_step(self._is_dlite, torch.get_num_threads(), self._parameters.address, count, *pointers)
        return step

    def top(self, query: Tensor, vocabulary: Vocabulary) -> Any:
        if vocabulary.native is None:
            output: Any = self.head.output
            tables = ((self.table, None), (vocabulary.table, None))
            vocabulary.native = _Parameters(
                [*tables, vocabulary.bias, vocabulary.seen, output.forgiven, output.crowding]
            )
        arguments = (vocabulary.native.address, query.data_ptr(), *query.shape, min(BRANCHES, len(self.table)))
        return self._module.head_top(torch.get_num_threads(), *arguments)
