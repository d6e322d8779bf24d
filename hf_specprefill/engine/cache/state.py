"""What the layers remember of one sequence."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import Unsupported
from ...kernels.buffers import Buffers, QuantisedBuffers, quantised_size
from ...kernels.reference import TorchBackend
from .recurrent import RecurrentState
from .windows import BLOCK, Windows, release

_GROWTH = 256  # tokens by which a state grows at least
_MAX_HEADS = 2  # a head that is no longer used would otherwise be copied along for ever

SHARING_LOCK = threading.RLock()
"""Held to copy from a state that another thread may be using, and to take committed tokens away from such a state."""


def pack_tokens(tokens: Sequence[int], positions: Sequence[int]) -> np.ndarray:
    """One number for each token and its position id. Two sequences that agree in these have the same state."""
    return np.array(positions, np.int64) << 32 | np.array(tokens, np.int64)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length


def agree_at(first: np.ndarray, second: np.ndarray, index: int) -> bool:
    """A look at one token, which spares most pairs of texts a comparison of all."""
    return index < len(first) and index < len(second) and first.item(index) == second.item(index)


class KeyValueForm(NamedTuple):
    n_kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, keys: Tensor, values: Tensor) -> KeyValueForm:
        """The form of keys and values [kv_heads, tokens, head_dim]."""
        return cls(len(keys), keys.shape[-1], values.shape[-1], values.dtype, values.device)


class KeyValues:
    """The state of an attention layer. Counts of tokens are relative to the first one that it holds."""

    def __init__(self, form: KeyValueForm, capacity: int, is_quantised: bool = False) -> None:
        self.form, self.is_quantised, dims = form, is_quantised, (form.key_dim, form.value_dim)
        dtype, sizes = (torch.uint8, [*map(quantised_size, dims)]) if is_quantised else (form.dtype, [*dims])
        with torch.inference_mode(False):  # a later call may write here from outside inference mode
            keys, values = (
                torch.empty(form.n_kv_heads, capacity, size, dtype=dtype, device=form.device) for size in sizes
            )
        self.buffers = QuantisedBuffers(keys, values, *dims, form.dtype) if is_quantised else Buffers(keys, values)

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.buffers.keys, self.buffers.values

    def append(self, length: int, other: KeyValues, start: int, stop: int) -> None:
        """Let the other's tokens from `start` to `stop` follow the first `length`."""
        for target, source in zip(self.tensors, other.tensors, strict=True):
            target[:, length : length + stop - start] = source[:, start:stop]

    def trace(self, index: int) -> Tensor:
        """A copy of what one token left in the layer."""
        return torch.cat(self.buffers.read(index, index + 1), 2)[:, 0]


class SequenceState:
    """One sequence's state in every layer. A pass leaves its tokens pending, and they count once they are committed."""

    def __init__(self, token_keys: np.ndarray | None = None, start: int = 0, capacity: int = 0) -> None:
        self.layers: dict[int, KeyValues] = {}
        self.recurrent: RecurrentState | None = None
        self.heads: dict[Hashable, HeadState] = {}
        """What draft heads with attention remember of the sequence, by owner. It goes wherever this state goes."""
        self.windows = Windows()
        self.n_padding = 0
        """The columns of padding before the text, where the model counts them."""
        self._token_keys = np.empty(0, np.int64) if token_keys is None else token_keys
        self._start, self._capacity, self._quantises = start, capacity, False
        self._pending: tuple[np.ndarray, int, TorchBackend] | None = None

    @property
    def token_keys(self) -> np.ndarray:
        """The `pack_tokens` of the committed tokens. The array is replaced and never changed."""
        return self._token_keys

    @property
    def length(self) -> int:
        return len(self._token_keys)

    @property
    def start(self) -> int:
        """The first token that the layers hold. Above 0, this is a branch, which can only be appended to a state."""
        return self._start

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def has_pending(self) -> bool:
        return self._pending is not None

    @property
    def nbytes(self) -> int:
        attention = sum(tensor.nbytes for layer in self.layers.values() for tensor in layer.tensors)
        sliding = [layer for index, layer in self.layers.items() if index in self.windows.layers]
        n_dropped = min(BLOCK * len(self.windows.dropped), self.length - self._start)
        attention -= n_dropped * sum(tensor[:, :1].nbytes for layer in sliding for tensor in layer.tensors)
        return (
            self._token_keys.nbytes
            + attention
            + self.recurrent_bytes
            + sum(head.nbytes for head in self.heads.values())
        )

    @property
    def token_bytes(self) -> int:
        """What each token adds to `nbytes` in a state without unused room."""
        attention = sum(tensor[:, :1].nbytes for layer in self.layers.values() for tensor in layer.tensors)
        return self._token_keys.itemsize + attention + sum(head.token_bytes for head in self.heads.values())

    @property
    def recurrent_bytes(self) -> int:
        """The part of `nbytes` that does not grow with the text."""
        return self.recurrent.nbytes if self.recurrent else 0

    def head(self, owner: Hashable) -> HeadState:
        """The state of a draft head, which starts empty. It takes the place of the oldest, if there are several."""
        if owner not in self.heads:
            self.heads = dict([*self.heads.items(), (owner, HeadState())][-_MAX_HEADS:])
        return self.heads[owner]

    def reserve(self, length: int) -> None:
        """Make room for this many tokens in all. Layers move one at a time, so there are never two whole copies."""
        if length > self._capacity:
            capacity = length + max(_GROWTH, length // 8)
            for index, layer in self.layers.items():
                larger = KeyValues(layer.form, capacity, layer.is_quantised)
                self._copy_layer(index, 0, self.length, larger, 0)
                self.layers[index] = larger
            self._capacity = capacity

    def _copy_layer(self, index: int, start: int, stop: int, target: KeyValues, offset: int) -> None:
        """Copy some tokens to a layer whose first token is at `offset` in the text. Dropped ones take no memory."""
        for first, last, is_held in self.windows.runs(index, start, stop):
            if is_held:
                target.append(first - offset, self.layers[index], first - self._start, last - self._start)
            for tensor in () if is_held else target.tensors:
                release(tensor, first - offset, last - offset)

    def drop_expired(self) -> None:
        """Give back the memory of the keys and values that sliding layers no longer need."""
        if not (expired := self.windows.expired(self.length)):
            return
        with SHARING_LOCK:
            going = replace(self.windows, dropped=expired)
            self.windows = replace(going, dropped=self.windows.dropped | expired)
            for index, layer in self.layers.items():
                for first, last, is_held in going.runs(index, 0, self.length):
                    for tensor in () if is_held else layer.tensors:
                        release(tensor, first, last)

    def quantise(self) -> None:
        """Hold the keys and values in 8 bits, both those that the layers have and those of layers yet to be reached."""
        self._quantises = True
        for index, layer in self.layers.items():
            if not layer.is_quantised:
                self.layers[index] = KeyValues(layer.form, self._capacity, is_quantised=True)
                self.layers[index].buffers.write(0, *layer.buffers.read(0, self.length))

    def buffers(self, index: int, form: KeyValueForm) -> Buffers:
        """The keys and values of an attention layer, which are allocated when a sequence first reaches it."""
        if index not in self.layers and not self.length:
            self.layers[index] = KeyValues(form, self._capacity, self._quantises)
        layer = self.layers.get(index)
        if layer is None or layer.form != form:
            raise Unsupported("the cache does not have the model's shape, dtype and device")
        return layer.buffers

    def set_pending(self, token_keys: np.ndarray, n_certain: int, backend: TorchBackend) -> None:
        """Note the tokens that a pass has just written behind the committed ones."""
        self._pending = token_keys, n_certain, backend

    def commit(self, path: Sequence[int]) -> None:
        """Keep these tokens of the last pass. The path starts at its first token, and goes from parent to child."""
        assert self._pending is not None
        (token_keys, n_certain, backend), self._pending, length = self._pending, None, self.length
        if path[-1] != len(path) - 1:
            pairs = [(length + node, length + depth) for depth, node in enumerate(path) if node != depth]
            backend.move([layer.buffers for layer in self.layers.values()], pairs)
        if self.recurrent:
            self.recurrent.commit(path, n_certain, backend)
        self._token_keys = np.concatenate([self._token_keys, token_keys[list(path)]])

    def snapshot(self) -> None:
        """Make it possible to come back to this length. Keys and values need nothing for that."""
        if self.recurrent:
            self.recurrent.snapshot()

    def truncate(self, length: int) -> None:
        """Go back to `length` tokens, or to the last length before that for which all layers still have their state."""
        with SHARING_LOCK:
            length = self.windows.resumable(min(length, self.length))
            while self.recurrent:
                self.recurrent.rewind(length)
                if (length := self.windows.resumable(self.recurrent.length)) == self.recurrent.length:
                    break
            self.windows = self.windows.between(0, length)
            # A head is one token ahead. Its entry for the next token was made from a hidden state that is still valid.
            self._cut_heads(length + 1)
            self._token_keys, self._pending = self._token_keys[:length], None

    def put_to_rest(self, length: int) -> None:
        """Keep the keys, values and snapshots of `length` tokens. A state at rest must be truncated before a pass."""
        with SHARING_LOCK:
            if self.recurrent:
                self.recurrent.keep_only_snapshots(length)
            self._cut_heads(length)
            self.windows = self.windows.between(0, length)
            self._token_keys, self._pending = self._token_keys[:length], None

    def _cut_heads(self, stop: int) -> None:
        for head in self.heads.values():
            head.truncate(head.count_before(stop))

    def fork(self, stop: int, *, start: int = 0, capacity: int = 0) -> SequenceState:
        """A state of its own, at rest, with the tokens from `start` to `stop` and room for `capacity`."""
        forked = SequenceState(self._token_keys[:stop], start, max(capacity, stop - start))
        forked.windows = self.windows.between(start, stop)
        for index, layer in list(self.layers.items()):
            forked.layers[index] = KeyValues(layer.form, forked._capacity, layer.is_quantised)
            self._copy_layer(index, start, stop, forked.layers[index], start)
        if self.recurrent:
            forked.recurrent = RecurrentState()
            forked.recurrent.add_snapshots(self.recurrent.snapshots_between(start, stop))
        forked._copy_heads(self, start, stop)
        return forked

    def borrow(self, room: int) -> SequenceState:
        """A state that goes on from this one in the same buffers, which get `room` for more tokens.

        Its passes leave the committed tokens as they are. It is worthless once this state has had another pass.
        """
        self.reserve(self.length + room)
        borrowed = SequenceState(self._token_keys, self._start, self._capacity)
        borrowed.layers, borrowed.recurrent = dict(self.layers), self.recurrent and self.recurrent.borrow()
        return borrowed

    def append(self, branch: SequenceState, stop: int) -> None:
        """Copy the tokens up to `stop` that this state at rest lacks from a branch of the same text."""
        self.reserve(stop)
        for index, layer in branch.layers.items():
            if index not in self.layers:
                self.layers[index] = KeyValues(layer.form, self._capacity, layer.is_quantised)
            branch._copy_layer(index, self.length, stop, self.layers[index], 0)
        dropped = self.windows.dropped | branch.windows.between(self.length, stop).dropped
        self.windows = replace(self.windows, layers=self.windows.layers | branch.windows.layers, dropped=dropped)
        if branch.recurrent:
            self.recurrent = self.recurrent or RecurrentState()
            self.recurrent.add_snapshots(branch.recurrent.snapshots_between(0, stop))
        self._copy_heads(branch, self.length, stop)
        self._token_keys = branch._token_keys[:stop]

    def _copy_heads(self, other: SequenceState, start: int, stop: int) -> None:
        for owner, head in other.heads.items():
            self.head(owner).extend(head, start, stop)


class HeadState(SequenceState):
    """A draft head's keys and values. In place of a position, each entry has the index of its token in the sequence.

    Entries may be missing, as for tokens that the target has read without the head. That only weakens the drafts.
    """

    @property
    def last_index(self) -> int:
        return int(self._token_keys[-1] >> 32)

    def count_before(self, index: int) -> int:
        """The number of entries for the tokens before this one."""
        return int(self._token_keys.searchsorted(index << 32))

    def extend(self, other: HeadState, start: int, stop: int) -> None:
        """Copy the other's entries for the tokens from `start` to `stop`, which come after all of this one's."""
        token_keys = other._token_keys  # its owner may be adding to it
        first, last = token_keys.searchsorted([start << 32, stop << 32]).tolist()
        if first == last:
            return
        if not self.layers:
            self._capacity = last - first  # a copy that is kept must not have unused room
        self.reserve(self.length + last - first)
        for index, layer in other.layers.items():
            self.buffers(index, layer.form)
            self.layers[index].append(self.length, layer, first, last)
        self._token_keys = np.concatenate([self._token_keys, token_keys[first:last]])
