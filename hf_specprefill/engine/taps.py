"""Reading hidden states from a view of a model, and putting a vector of our own among its input embeddings."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Unsupported
from .view import shallow_copy


class Taps:
    """Hooks on a view, which the model itself never sees.

    Layer `i` is transformers' `hidden_states[i + 1]`: the output of that layer, after the final norm for the last one.
    Without `logits`, the output layer is run on one token only.
    """

    def __init__(self, view: Any, layers: Sequence[int], *, logits: bool = True) -> None:
        self._logits = logits
        self.wanted: Tensor | None = None
        """The tokens of the pass whose logits are kept (None: all). States are read for the same ones."""
        self.inserted: tuple[Sequence[int], Tensor] | None = None
        """Tokens of the next pass whose embeddings are replaced, and the vector that replaces them."""
        self._states: dict[int, Tensor] = {}
        count = view.config.num_hidden_layers
        for layer in layers:
            if layer == count - 1:
                _own(view, view.get_output_embeddings()).register_forward_pre_hook(partial(self._read_input, layer))
            else:
                _own(view, _decoder_layers(view, count)[layer]).register_forward_hook(partial(self._read_output, layer))
        _own(view, view.get_input_embeddings()).register_forward_hook(self._insert)

    def take(self) -> dict[int, Tensor]:
        """The states [wanted tokens, hidden size] of the last pass, by layer."""
        states, self._states, self.inserted = self._states, {}, None
        return states

    def _read_input(self, layer: int, module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        self._states[layer] = inputs[0][0]
        return inputs[0] if self._logits else inputs[0][:, :1].detach()

    def _read_output(self, layer: int, module: nn.Module, inputs: Any, output: Any) -> None:
        states = (output if isinstance(output, Tensor) else output[0])[0]
        self._states[layer] = states if self.wanted is None else states[self.wanted]

    def _insert(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if self.inserted is None:
            return output
        places, vector = self.inserted
        index = torch.tensor(places, device="cpu").to(output.device)
        return output.index_copy(1, index, vector.to(output).expand(1, len(places), -1))


def _decoder_layers(view: Any, count: int) -> nn.ModuleList:
    for module in view.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise Unsupported("the model's decoder layers could not be found")


def _own(view: Any, module: nn.Module) -> nn.Module:
    """Replace a module of the view by a copy with hooks of its own, since a view shares its hooks with the model."""
    parent, name = next(
        (parent, name) for parent in view.modules() for name, child in parent._modules.items() if child is module
    )
    clone = parent._modules[name] = shallow_copy(module)
    for hooks in ("_forward_hooks", "_forward_pre_hooks"):
        vars(clone)[hooks] = OrderedDict(getattr(module, hooks))
    return clone
