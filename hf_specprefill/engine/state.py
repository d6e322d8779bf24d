"""What the layers remember of one sequence."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import Unsupported
from ..kernels.operands import Buffers
from ..kernels.reference import TorchBackend

_GROWTH = 256  # tokens by which a state grows at least

SHARING_LOCK = threading.RLock()
"""Held to copy from a state that another thread may be using, and to take committed tokens away from such a state."""


def token_codes(tokens: Sequence[int], positions: Sequence[int]) -> np.ndarray:
    """One number for each token and its position id. Two sequences that agree in these have the same state."""
    return np.array(positions, np.int64) << 32 | np.array(tokens, np.int64)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length


class LayerState(ABC):
    """What one layer remembers: keys and values for every token, or a convolution's inputs, or a recurrent state.

    Counts of tokens are relative to the first one that the layer holds.
    """

    @property
    @abstractmethod
    def tensors(self) -> Sequence[Tensor]:
        """All the memory that the layer holds."""

    @abstractmethod
    def commit(self, length: int, path: Sequence[int]) -> None:
        """Let the tokens of the last pass at `path` follow the first `length`, and forget the others of that pass."""

    @abstractmethod
    def resume_point(self, length: int) -> int:
        """The most tokens, up to `length`, after which the layer can go on. A recurrent one needs a snapshot there."""

    @abstractmethod
    def copy(self, start: int, stop: int, capacity: int) -> LayerState:
        """A copy of the tokens from `start` to `stop`, with room for `capacity`."""

    @abstractmethod
    def append(self, length: int, other: LayerState, start: int, stop: int) -> None:
        """Let the other's tokens from `start` to `stop` follow the first `length`."""

    @abstractmethod
    def trace(self, index: int) -> Tensor:
        """A copy of what one token left in the layer."""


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


class KeyValues(LayerState):
    """The state of an attention layer. A sliding layer keeps all its keys too, so that any prefix can be resumed."""

    def __init__(self, form: KeyValueForm, capacity: int) -> None:
        self.form = form
        with torch.inference_mode(False):  # a later call may write here from outside inference mode
            keys, values = (
                torch.empty(form.n_kv_heads, capacity, head_dim, dtype=form.dtype, device=form.device)
                for head_dim in (form.key_dim, form.value_dim)
            )
        self.buffers = Buffers(keys, values)

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.buffers.keys, self.buffers.values

    def commit(self, length: int, path: Sequence[int]) -> None:
        """`SequenceState.commit` moves the keys and values of all layers at once."""

    def resume_point(self, length: int) -> int:
        return length

    def copy(self, start: int, stop: int, capacity: int) -> KeyValues:
        copied = KeyValues(self.form, capacity)
        copied.append(0, self, start, stop)
        return copied

    def append(self, length: int, other: LayerState, start: int, stop: int) -> None:
        for target, source in zip(self.tensors, other.tensors, strict=True):
            target[:, length : length + stop - start] = source[:, start:stop]

    def trace(self, index: int) -> Tensor:
        return torch.cat([buffer.select(1, index) for buffer in self.tensors], 1)


class SequenceState:
    """One sequence's state in every layer. A pass leaves its tokens pending, and they count once they are committed."""

    def __init__(self, codes: np.ndarray | None = None, start: int = 0, capacity: int = 0) -> None:
        self.layers: dict[int, LayerState] = {}
        self._codes = np.empty(0, np.int64) if codes is None else codes
        self._start, self._capacity = start, capacity
        self._pending: tuple[np.ndarray, TorchBackend] | None = None

    @property
    def codes(self) -> np.ndarray:
        """The `token_codes` of the committed tokens. The array is replaced and never changed."""
        return self._codes

    @property
    def length(self) -> int:
        return len(self._codes)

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
        return self._codes.nbytes + sum(tensor.nbytes for layer in self.layers.values() for tensor in layer.tensors)

    def reserve(self, length: int) -> None:
        """Make room for this many tokens in all."""
        if length > self._capacity:
            capacity = length + max(_GROWTH, length // 8)
            for index, layer in self.layers.items():
                self.layers[index] = layer.copy(0, self.length, capacity)
            self._capacity = capacity

    def buffers(self, index: int, form: KeyValueForm) -> Buffers:
        """The keys and values of an attention layer, which are allocated when a sequence first reaches it."""
        if index not in self.layers and not self.length:
            self.layers[index] = KeyValues(form, self._capacity)
        layer = self.layers.get(index)
        if not isinstance(layer, KeyValues) or layer.form != form:
            raise Unsupported("the cache does not have the model's shape, dtype and device")
        return layer.buffers

    def set_pending(self, codes: np.ndarray, backend: TorchBackend) -> None:
        """Note the tokens that a pass has just written behind the committed ones."""
        self._pending = codes, backend

    def commit(self, path: Sequence[int]) -> None:
        """Keep these tokens of the last pass. The path starts at its first token, and goes from parent to child."""
        assert self._pending is not None
        (codes, backend), self._pending, length = self._pending, None, self.length
        if path[-1] != len(path) - 1:
            pairs = [(length + node, length + depth) for depth, node in enumerate(path) if node != depth]
            backend.move([layer.buffers for layer in self.layers.values() if isinstance(layer, KeyValues)], pairs)
        for layer in self.layers.values():
            layer.commit(length, path)
        self._codes = np.concatenate([self._codes, codes[list(path)]])

    def resume_point(self, length: int) -> int:
        """The most tokens, up to `length`, at which this state can be truncated or forked."""
        held = length - self._start
        return self._start + min((layer.resume_point(held) for layer in list(self.layers.values())), default=held)

    def truncate(self, length: int) -> None:
        """Go back to the last resume point at or before `length` tokens."""
        with SHARING_LOCK:
            self._codes, self._pending = self._codes[: self.resume_point(length)], None

    def fork(self, stop: int, *, start: int = 0, capacity: int = 0) -> SequenceState:
        """A state of its own with the tokens from `start` to the resume point `stop`, and room for `capacity`."""
        forked = SequenceState(self._codes[:stop], start, max(capacity, stop - start))
        first, last = start - self._start, stop - self._start
        forked.layers = {index: layer.copy(first, last, forked._capacity) for index, layer in self.layers.items()}
        return forked

    def append(self, branch: SequenceState, stop: int) -> None:
        """Copy the tokens up to `stop` that this state lacks from a branch of the same text."""
        self.reserve(stop)
        for index, layer in self.layers.items():
            layer.append(self.length, branch.layers[index], self.length - branch._start, stop - branch._start)
        self._codes = branch._codes[:stop]
