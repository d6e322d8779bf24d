"""Nemotron-H's multi-token head, which transformers does not build: an attention layer, then a mixture of experts."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...models.layers import Layer
from ..converters import assign_tensors
from .cached import CachedHead

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LAYER_TYPES = ["full_attention", "moe"]


class NemotronHead(CachedHead):
    """Its modules are of the model's own classes, and have the names that the checkpoint gives them after `mtp.`.

    It is built without weights.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        config, decoder, size = copy.deepcopy(model.config), model.get_decoder(), model.config.hidden_size
        if config.mtp_layers_block_type != _LAYER_TYPES:
            raise ValueError(f"its layers are {config.mtp_layers_block_type}, and only {_LAYER_TYPES} are supported")
        config.layer_types, self.attention = _LAYER_TYPES, [Layer(0)]
        with torch.device("meta"):
            first, last = (type(decoder.layers[0])(config, index) for index in range(2))
            first.enorm, first.hnorm, last.final_layernorm = (
                type(decoder.norm_f)(size, config.layer_norm_epsilon) for _ in range(3)
            )
            first.eh_proj = nn.Linear(2 * size, size, bias=False)
        self.layers: Any = nn.ModuleList([first, last])
        self._n_experts = config.n_routed_experts

    def assign(self, tensors: dict[str, Tensor]) -> NemotronHead:
        """Take the tensors of a checkpoint, which has the experts one by one."""
        tensors = {name.removeprefix("mtp."): tensor for name, tensor in tensors.items()}
        experts = "layers.1.mixer.experts"
        for part in ("up_proj", "down_proj"):
            names = [f"{experts}.{index}.{part}.weight" for index in range(self._n_experts)]
            tensors[f"{experts}.{part}"] = torch.stack([*map(tensors.pop, names)])
        assign_tensors(self, tensors)
        return self

    def forward(self, states: Tensor, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        first, last = self.layers
        states = first.eh_proj(torch.cat([first.enorm(embeddings), first.hnorm(states)], -1))
        states = last.final_layernorm(last(first(states)))
        return states, states
