"""Parts of a state as plain data, for files."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .recurrent import RecurrentState, Tensors
from .state import HeadState, KeyValueForm, KeyValues, SequenceState
from .windows import BLOCK, Windows


class Piece(NamedTuple):
    header: dict[str, Any]
    tensors: dict[str, Tensor]


def as_piece(state: SequenceState, start: int, stop: int) -> Piece:
    """The keys and values of some tokens of one block, with the entries that named heads have for them."""
    tensors: dict[str, Tensor] = {}

    def described(held: SequenceState, name: str, first: int, last: int, gone: Collection[int] = ()) -> dict[str, Any]:
        forms = {}
        for index, layer in held.layers.items():
            *sizes, dtype, device = layer.form
            forms[str(index)] = [*sizes, str(dtype).removeprefix("torch."), str(device), layer.is_quantised]
            for kind, tensor in zip(("keys", "values"), layer.tensors, strict=True) if index not in gone else ():
                tensors[f"{name}{index}.{kind}"] = tensor[:, first:last].to("cpu", copy=True).contiguous()
        return {"token_keys": held.token_keys[first:last].tolist(), "layers": forms}

    is_dropped, heads = start // BLOCK in state.windows.dropped, {}
    for owner, head in state.heads.items():
        if isinstance(owner, str) and (first := head.count_before(start)) < (last := head.count_before(stop)):
            heads[owner] = described(head, f"{owner}.", first, last)
    own = described(state, "", start, stop, state.windows.layers if is_dropped else ())
    flags = {"is_dropped": is_dropped, "is_recurrent": state.recurrent is not None}
    return Piece({"start": start, **own, **flags, "heads": heads}, tensors)


def as_branch(piece: Piece, token_keys: np.ndarray, windows: Windows, expired: Collection[int]) -> SequenceState:
    """A piece that follows these tokens. If its block has `expired`, its sliding layers count as dropped."""

    def layers(described: dict[str, Any], name: str) -> dict[int, KeyValues]:
        found = {}
        for index, (n_heads, key_dim, value_dim, dtype, device, is_quantised) in described["layers"].items():
            form = KeyValueForm(n_heads, key_dim, value_dim, getattr(torch, dtype), torch.device(device))
            layer = found[int(index)] = KeyValues(form, 0, is_quantised)
            if (keys := piece.tensors.get(f"{name}{index}.keys")) is not None:
                layer.buffers = replace(layer.buffers, keys=keys, values=piece.tensors[f"{name}{index}.values"])
        return found

    header, start = piece.header, piece.header["start"]
    branch = SequenceState(np.concatenate([token_keys[:start], header["token_keys"]]), start)
    branch.layers, branch.recurrent = layers(header, ""), RecurrentState() if header["is_recurrent"] else None
    is_dropped = header["is_dropped"] or start // BLOCK in expired
    branch.windows = replace(windows, dropped=frozenset([start // BLOCK] if is_dropped else ()))
    for owner, described in header["heads"].items():
        branch.heads[owner] = HeadState(np.array(described["token_keys"], np.int64))
        branch.heads[owner].layers = layers(described, f"{owner}.")
    return branch


def snapshot_piece(length: int, tensors: Tensors) -> Piece:
    named = {f"{layer} {function}": tensor for (layer, function), tensor in tensors.items()}
    devices = {name: str(tensor.device) for name, tensor in named.items()}
    return Piece({"length": length, "devices": devices}, {name: tensor.cpu() for name, tensor in named.items()})


def as_snapshots(piece: Piece) -> dict[int, Tensors]:
    with torch.inference_mode(False):
        tensors = {name: one.to(piece.header["devices"][name], copy=True) for name, one in piece.tensors.items()}
    return {piece.header["length"]: {(int(name.split()[0]), name.split()[1]): one for name, one in tensors.items()}}
