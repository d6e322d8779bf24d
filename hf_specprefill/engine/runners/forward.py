"""Running a pass through the model's own `forward`, on a view in which the backend stands in at the patches."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...errors import Unsupported
from ...kernels.layout import Layout, upload
from ...kernels.reference import TorchBackend
from ...models.families import follows_length
from ...models.layers import Layer, decoder_layers
from ..passes import BEFORE_FINAL_NORM, Pass, PassResult
from .patches import RUNNING, PassEnded, Patches, Running, sites_of


class ModelForward:
    """It raises `Unsupported` for a model that it cannot run exactly, at the latest during the first pass."""

    def __init__(self, model: PreTrainedModel, layers: list[Layer], backend: TorchBackend) -> None:
        self._sites = sites_of(layers)
        self.device = torch.device("cpu") if model.device.type == "meta" else model.device
        view = Patches(model, layers, backend).view(model)
        self._root = root = view.root
        for index, layer in enumerate(decoder_layers(root)):
            tap = index if index < len(layers) - 1 else BEFORE_FINAL_NORM
            view.with_own_hooks(layer).register_forward_hook(partial(_tap_layer, tap))
        output = view.with_own_hooks(root.get_output_embeddings())
        output.register_forward_pre_hook(partial(_tap_final_states, len(layers) - 1))
        view.with_own_hooks(root.get_input_embeddings()).register_forward_hook(_fill_spec_tokens)
        for rotary in [module for module in root.modules() if follows_length(module)]:
            view.replace_forward(view.with_own_hooks(rotary), partial(_rotate, rotary))

    def run(self, batch: Pass) -> PassResult:
        return self.compute(
            upload([batch.tokens, batch.positions], self.device), Running(batch, Layout(batch.segments))
        )

    def compute(self, inputs: Tensor, running: Running) -> PassResult:
        """`inputs` [2, tokens] holds the tokens and their positions."""
        batch, logits = running.batch, None
        token = RUNNING.set(running)
        try:
            logits = self._root(
                input_ids=inputs[:1],
                position_ids=inputs[1:],
                use_cache=False,
                return_dict=True,
                logits_to_keep=_logits_to_keep(batch),
            ).logits[0]
            logits = _only_wanted(logits, batch)  # a model may use its output layer's weight without calling it
        except PassEnded:
            pass
        finally:
            RUNNING.reset(token)
        if sorted(running.visited) != self._sites[: batch.options.depth]:
            raise Unsupported("some of the model's layers bypass transformers' attention interface")
        if len(running.hidden_states) != len(batch.options.tapped):
            raise Unsupported("the model's decoder layers could not be found")
        wanted = {layer: _only_wanted(states, batch) for layer, states in running.hidden_states.items()}
        return PassResult(logits, wanted, running.queries, running.hidden_states if batch.options.taps_all else {})


def _rotate(rotary: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return RUNNING.get().batch.rotations(rotary.forward, *args, **kwargs)


def _logits_to_keep(batch: Pass) -> int | list[int]:
    """A tensor would be moved to the first device by accelerate, though the last one needs it.

    A count would let Gemma 4 leave the other tokens out of its last layers, whose attention is ours and expects them.
    """
    return 0 if batch.options.taps_all or len(batch.wanted) == len(batch.tokens) else batch.wanted


def _only_wanted(rows: Tensor, batch: Pass) -> Tensor:
    return rows if len(rows) == len(batch.wanted) else rows[upload(batch.wanted, rows.device)]


def _tap_layer(layer: int, module: nn.Module, inputs: Any, output: Any) -> None:
    running = RUNNING.get()
    if layer in running.batch.options.tapped:
        states = (output if isinstance(output, Tensor) else output[0])[0]
        kept = states if running.batch.options.taps_all else _only_wanted(states, running.batch)
        running.hidden_states[layer] = kept.clone()  # the next layer may write into its input


def _tap_final_states(layer: int, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """It also leaves the output layer only the wanted tokens, since some models ignore `logits_to_keep`."""
    running = RUNNING.get()
    if layer in running.batch.options.tapped:
        running.hidden_states[layer] = inputs[0][0]
    if not running.batch.options.logits:
        raise PassEnded
    return (_only_wanted(inputs[0][0], running.batch)[None], *inputs[1:])


def _fill_spec_tokens(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return with_spec_tokens(output[0], RUNNING.get().batch)[None]


def with_spec_tokens(embeddings: Tensor, batch: Pass) -> Tensor:
    """The input embeddings [tokens, hidden size] of a pass, with those of its spec tokens put in."""
    if not batch.spec_tokens or (vector := batch.options.spec_token_embedding) is None:
        return embeddings
    places = upload(batch.spec_tokens, embeddings.device)
    return embeddings.index_copy(0, places, vector.to(embeddings).expand(len(places), -1))
