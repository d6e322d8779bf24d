"""A copy of a model's matrices in 4 bits, which guesses the model's tokens in about a third of its time."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor, nn

from ...errors import Unsupported
from ...kernels.blocks import BLOCK_FORMATS, PANEL_ROWS
from ...kernels.cpu.backend import NativeBackend
from ...kernels.matrix import Matrix
from ...kernels.rounding import round_matrix
from ...models.decoder import Decoder
from ...models.layers import Layer
from ...models.sublayers import Projection, Sublayer, Values, Weight
from ..passes import Pass
from .native import NativeRunner, matrix_of

_FORMAT = BLOCK_FORMATS["q4_0"]
_SENSITIVE = ("router", "step", "rate", "head_gate", "shared_gate")  # small matrices, which stay as they are
_N_EXACT = 6  # the likeliest tokens at each node, whose logits are computed again from the model's own rows


def roundable_parts(decoder: Decoder) -> list[Projection | Weight]:
    """The matrices that a copy rounds. It raises `Unsupported` if the copy would save less than half of the reading."""
    parts = [(name, part) for layer in decoder.layers for sublayer in layer for name, part in sublayer.items()]
    named = {part: name for name, part in parts if isinstance(part, Projection | Weight)}
    matrices = {part: matrix_of(part) for part in [*named, Projection(decoder.output)]}
    chosen = [part for part, one in matrices.items() if named.get(part) not in _SENSITIVE and _is_roundable(part, one)]
    if 2 * sum(matrices[part].data.nbytes for part in chosen) <= sum(one.data.nbytes for one in matrices.values()):
        raise Unsupported("the model is already quantised, or the rows of its matrices are no multiple of 32 long")
    return chosen


def _is_roundable(part: Projection | Weight, matrix: Matrix) -> bool:
    if matrix.codes or matrix.has_blocks or matrix.columns % _FORMAT.columns:
        return False
    # The gate, up and down matrices of every expert must each start a panel.
    return isinstance(part, Projection) or getattr(part.module, part.name).shape[1] % (2 * PANEL_ROWS) == 0


def rounded_bytes(decoder: Decoder) -> int:
    """The memory that a copy would take."""
    weights = sum(matrix_of(part).data.numel() for part in roundable_parts(decoder))
    return weights // _FORMAT.columns * _FORMAT.bytes


def _is_transposed(part: Weight) -> bool:
    return vars(part.module).get("is_transposed", False)


def _gates_first(x: Tensor) -> Tensor:
    return torch.cat([x[..., 0::2], x[..., 1::2]], -1)


def _in_rows(sublayer: Sublayer) -> Sublayer:
    """gpt-oss's experts as `_panels_of` lays them out: with a row for each output, and the gate's rows first."""
    holder = nn.Module()
    holder.register_buffer("biases", _gates_first(sublayer["gate_up_biases"].module.gate_up_proj_bias.detach()))
    renamed = {name.replace("transposed", "experts"): part for name, part in sublayer.items()}
    return renamed | {"gate_up_biases": Values(holder, "biases")}


def _panels_of(part: Projection | Weight, backend: NativeBackend) -> Tensor:
    if isinstance(part, Projection) or not _is_transposed(part):
        return round_matrix(matrix_of(part).data, _FORMAT, backend)
    experts = getattr(part.module, part.name).detach()
    ordered = map(_gates_first, experts) if part.name == "gate_up_proj" else experts
    return torch.cat([round_matrix(one.T.contiguous(), _FORMAT, backend) for one in ordered])


class Q4DraftRunner(NativeRunner):
    """The embedding, the norms and the other small parts are the model's own."""

    def __init__(
        self, decoder: Decoder, layers: list[Layer], backend: NativeBackend, cache_dtype: torch.dtype | None = None
    ) -> None:
        self._panels = {part: _panels_of(part, backend) for part in roundable_parts(decoder)}
        sublayers = [
            [_in_rows(one) if one.get("transposed_down") in self._panels else one for one in layer]
            for layer in decoder.layers
        ]
        super().__init__(replace(decoder, layers=sublayers), layers, backend, cache_dtype)

    @torch.no_grad()
    def logits(self, batch: Pass) -> Tensor:
        """Run a pass on states that `SequenceState.borrow` has given."""
        logits = batch.run(self.run, self.backend).logits
        assert logits is not None
        return logits

    def _matrix(self, part: Projection | Weight) -> Matrix:
        matrix = matrix_of(part)
        if part not in self._panels:
            return matrix
        if isinstance(part, Weight) and _is_transposed(part):
            n_experts, n_inputs, n_outputs = getattr(part.module, part.name).shape
            matrix = replace(matrix, rows=n_experts * n_outputs, columns=n_inputs)
        return replace(matrix, data=self._panels[part], format=_FORMAT.code)

    def _output(self, hidden: Tensor) -> Tensor:
        """The output layer suffers most from rounding, and only its few best rows decide the next token."""
        logits, output = super()._output(hidden), self.decoder.output
        if Projection(output) in self._panels:
            likeliest, _ = self.backend.top(logits, min(_N_EXACT, output.out_features))
            tokens = torch.tensor([*{token for tokens in likeliest for token in tokens}], device="cpu")
            bias = None if output.bias is None else output.bias[tokens]
            logits.index_copy_(1, tokens, self.backend.linear(hidden, output.weight.index_select(0, tokens), bias))
        return logits
