"""Where a GGUF file has each of a model's tensors, and how to undo what llama.cpp's converter did to it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from ..compat.gguf_files import GgufFile, StoredTensor
from .gguf_names import OTHER_ARCHITECTURE, TILED, file_order, name_table

PLAIN_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}

# The parts of a layer that the gguf package's table lacks. Of each one's alternatives, the first that a file has is
# taken. A sum is a matrix that the file has in two halves.
_LAYER_NAMES = {
    r".*experts\.gate_up_proj(\.weight)?": "ffn_gate_up_exps.weight ffn_gate_exps.weight+ffn_up_exps.weight",
    r".*experts\.gate_up_proj_bias": "ffn_gate_exps.bias+ffn_up_exps.bias",
    r"mixer\.experts\.up_proj(\.weight)?": "ffn_up_exps.weight",
    r"(\w+\.)?experts\.down_proj(\.weight)?": "ffn_down_exps.weight",
    r".*experts\.down_proj_bias": "ffn_down_exps.bias",
    r"(\w+\.(gate|router)|router\.proj)\.weight": "ffn_gate_inp.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r".*\.(expert|e_score_correction)_bias": "exp_probs_b.bias",
    r"shared_mlp\.input_linear\.weight": "ffn_gate_shexp.weight+ffn_up_shexp.weight ffn_gate.weight+ffn_up.weight",
    r"shared_mlp\.output_linear\.weight": "ffn_down_shexp.weight ffn_down.weight",
    r".*\.dt_bias": "ssm_dt.bias",
    r".*\.sinks": "attn_sinks.weight",
    r"layer_scalar": "layer_output_scale.weight",
    r"mixture_norm\.weight": "post_attention_norm.weight",
    r"(post_|final_layer)norm\.weight": "nextn.shared_head_norm.weight",
    r"enorm\.weight": "nextn.enorm.weight",
    r"hnorm\.weight": "nextn.hnorm.weight",
    r"eh_proj\.weight": "nextn.eh_proj.weight",
}
# A file may have these projections of one input as one tensor. All but the first of each have the same size.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_ADDS_ONE_TO_NORMS = ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe")


def read_values(tensor: StoredTensor, rows: range | None = None) -> Tensor:
    """Some rows [rows, columns] of a tensor. Those in a block format are dequantised to fp32."""
    if plain := PLAIN_TYPES.get(tensor.kind.name):
        return torch.from_numpy(tensor.read(rows)).view(plain)
    try:
        return torch.from_numpy(gguf.dequantize(tensor.read(rows), tensor.kind))
    except NotImplementedError:
        raise ValueError(f"its tensor {tensor.name} has the type {tensor.kind.name}, which is not supported") from None


@dataclass(frozen=True)
class Source:
    """A tensor of the model, taken as rows. Those of a vector have one value each."""

    parts: tuple[StoredTensor, ...]
    rows: np.ndarray
    """Where each row is among the rows of all parts."""
    columns: np.ndarray | None = None
    """Where the file has each column, if in another place."""
    restore: Callable[[Tensor], Tensor] | None = None

    def values(self, width: int) -> Tensor:
        parts = [read_values(part).view(-1, width) for part in self.parts]
        values = torch.cat(parts) if len(parts) > 1 else parts[0]
        if not np.array_equal(self.rows, np.arange(len(values))):
            values = values[self.rows]
        values = values if self.columns is None else values[:, self.columns]
        return values if self.restore is None else self.restore(values.float())

    def read(self, rows: slice, read: Callable[[StoredTensor, range], np.ndarray]) -> np.ndarray:
        """Some rows of a matrix, in the file's order of columns. `read` gives a range of a part's rows."""
        wanted, pieces, places = self.rows[rows], [], []
        for part in self.parts:
            if len(inside := np.flatnonzero((wanted >= 0) & (wanted < part.n_rows))):
                first, last = int(wanted[inside].min()), int(wanted[inside].max())
                pieces.append(read(part, range(first, last + 1))[wanted[inside] - first])
                places.append(inside)
            wanted = wanted - part.n_rows
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)[np.argsort(np.concatenate(places))]


class Sources:
    """Finds the tensors of a model with this config by their names in transformers."""

    def __init__(self, file: GgufFile, config: Any) -> None:
        self._tensors, self._config, self._architecture = file.tensors, config, file.get("general.architecture")
        self.has_own_names = self._architecture == OTHER_ARCHITECTURE
        if not self.has_own_names:
            self._table = name_table(self._architecture, config.num_hidden_layers + 1)  # one more for a head

    def has(self, name: str) -> bool:
        return name in self._tensors

    def find(self, name: str, shape: torch.Size) -> Source:
        width = shape[-1] if len(shape) > 1 else 1
        (parts, n_from_end), n_rows = self._parts(name), shape.numel() // max(width, 1)
        n_stored = sum(part.size for part in parts) // max(width, 1)
        first = n_stored - n_from_end * n_rows if n_from_end else 0
        has_rows = n_stored == n_rows if n_from_end is None else first >= 0 and n_stored > n_rows
        if not has_rows or len({part.shape for part in parts}) > 1 or width not in (1, parts[0].shape[-1]):
            raise ValueError(f"its tensor {parts[0].name} is {[*parts[0].shape]}, where the model has {[*shape]}")
        if self.has_own_names:
            return Source(parts, np.arange(n_rows), self._value_heads(width) if parts[0].name != name else None)
        rows, columns = np.argsort(file_order(name, n_rows, self._config, self._architecture)), None
        if len(parts) == 2:  # each expert's gate is followed by its other half
            n_experts = parts[0].shape[0] if "experts" in name else 1
            rows = rows.reshape(2, n_experts, -1).swapaxes(0, 1).flatten()
        if ".linear_attn.out_proj." in name:
            columns = self._value_heads(width)
        elif ".linear_attn." in name and ".norm." not in name:
            n_keys = 2 * self._config.linear_num_key_heads * self._config.linear_key_head_dim
            start = n_keys if "in_proj_qkv" in name or "conv1d" in name else 0
            rows[start:] = start + self._value_heads(n_rows - start)
        return Source(parts, first + rows, columns, self._restoration(name))

    def _parts(self, name: str) -> tuple[tuple[StoredTensor, ...], int | None]:
        """With a fused tensor comes the projection's place in it, counted from the end, or 0 for the first."""
        for names in self._alternatives(name):
            if all(map(self.has, names)):
                return tuple(self._tensors[one] for one in names), None
        missing = next(one for one in names if not self.has(one))
        for fused, members in _FUSED.items():
            for index, member in enumerate(members):
                if self.has(whole := missing.replace(f".{member}.", f".{fused}.")):
                    return (self._tensors[whole],), index and len(members) - index
        raise ValueError(f"it lacks the tensor {missing}")

    def _alternatives(self, name: str) -> list[list[str]]:
        if self.has_own_names:
            return [[name + TILED], [name]]
        if found := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name):
            for pattern, alternatives in _LAYER_NAMES.items():
                if re.fullmatch(pattern, found[2]):
                    return [[f"blk.{found[1]}.{part}" for part in one.split("+")] for one in alternatives.split()]
        if self._architecture.startswith("nemotron_h"):  # the table has the names of its checkpoints
            name = name.replace("model.", "backbone.", 1)
        return [[self._table.get_name(name, (".weight", ".bias")) or name]]

    def _value_heads(self, size: int) -> np.ndarray:
        """Gated DeltaNet has a key head's value heads side by side, and the file has the first of each, and so on."""
        n_heads, n_key_heads = self._config.linear_num_value_heads, self._config.linear_num_key_heads
        return np.arange(size).reshape(n_heads // n_key_heads, n_key_heads, -1).swapaxes(0, 1).flatten()

    def _restoration(self, name: str) -> Callable[[Tensor], Tensor] | None:
        if name.endswith(".A_log"):
            return lambda values: values.neg().log()
        is_shifted = name.endswith("norm.weight") and ".linear_attn." not in name
        return (lambda values: values - 1) if is_shifted and self._architecture in _ADDS_ONE_TO_NORMS else None
