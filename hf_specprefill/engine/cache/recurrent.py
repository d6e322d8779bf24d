"""What the convolutions and recurrences of a model remember of one sequence.

Unlike keys and values, such a state cannot be cut short. A sequence can only go back to a snapshot.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import Unsupported
from ...kernels.layout import Segment
from ...kernels.recurrence import RecurrentBuffers, record_size
from ...kernels.reference import TorchBackend
from ...models.layers import CONVOLUTION

MAX_SNAPSHOTS = 6

Site = tuple[int, str]
"""A layer, and `CONVOLUTION` or the name of its recurrence."""
Tensors = dict[Site, Tensor]


class RecurrentForm(NamedTuple):
    shape: tuple[int, ...]
    record_size: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of_convolution(cls, weight: Tensor, dtype: torch.dtype, device: torch.device) -> RecurrentForm:
        channels, _, width = weight.shape
        return cls((width, channels), channels, dtype, device)

    @classmethod
    def of_recurrence(
        cls, n_heads: int, n_key_heads: int, key_dim: int, value_dim: int, device: torch.device
    ) -> RecurrentForm:
        size = record_size(n_heads, n_key_heads, key_dim, value_dim)
        return cls((n_heads, key_dim, value_dim), size, torch.float32, device)


class RecurrentState:
    """A pass writes to other tensors than it reads, so a snapshot costs no copy, and sequences can share it."""

    def __init__(self, length: int = 0) -> None:
        self.tensors: Tensors = {}
        self.length = length
        self.snapshots: dict[int, Tensors] = {}
        """By their number of tokens. Other threads read this, so it is replaced and never changed."""
        self._spare: Tensors = {}  # which the next pass writes to
        self._spare_length = 0  # until then they hold the state before the last pass, which had this many tokens
        self._pending: dict[Site, RecurrentBuffers] = {}

    @property
    def nbytes(self) -> int:
        held = {id(tensors): tensors for tensors in (self.tensors, self._spare, *self.snapshots.values())}
        return sum(tensor.nbytes for tensors in held.values() for tensor in tensors.values())

    def memory(self, site: Site, form: RecurrentForm, segment: Segment) -> RecurrentBuffers:
        """The tensors for a pass over `segment`. They are allocated when a sequence first reaches the site."""
        assert segment.past == self.length
        shape, size, dtype, device = form
        if site not in self._spare:
            with torch.inference_mode(False):  # a later call may write here from outside inference mode
                self._spare[site] = torch.empty(shape, dtype=dtype, device=device)
                if not self.length:
                    self.tensors[site] = torch.zeros(shape, dtype=dtype, device=device)
        committed = self.tensors.get(site)
        if committed is None or (committed.shape, committed.dtype, committed.device) != (shape, dtype, device):
            raise Unsupported("the cache does not have the model's shape, dtype and device")
        n_uncertain = segment.count - segment.n_certain
        record = committed.new_empty(n_uncertain, size) if n_uncertain else None
        self._spare_length, self._pending[site] = 0, RecurrentBuffers(committed, self._spare[site], record)
        return self._pending[site]

    def commit(self, path: Sequence[int], n_certain: int, backend: TorchBackend) -> None:
        assert len(path) >= n_certain
        if rows := [node - n_certain for node in path[n_certain:]]:
            convolutions = []
            for (_, function), (_, state, record) in self._pending.items():
                assert record is not None
                if function == CONVOLUTION:
                    convolutions.append((state, record))
                else:
                    backend.replay(state, record, rows)
            backend.shift(convolutions, rows)
        is_shared = self.snapshots.get(self.length) is self.tensors
        self.tensors, self._spare = self._spare, {} if is_shared else self.tensors
        self._spare_length, self._pending = 0 if is_shared else self.length, {}
        self.length += len(path)

    def borrow(self) -> RecurrentState:
        """A state that starts from the same tensors. They are its snapshot, so it never writes to them."""
        borrowed = RecurrentState(self.length)
        borrowed.tensors = self.tensors
        borrowed.snapshot()
        return borrowed

    def snapshot(self) -> None:
        self.add_snapshots({self.length: self.tensors})

    def add_snapshots(self, added: dict[int, Tensors]) -> None:
        """Where there are too many, the two latest stay, and of the others those that leave the smallest gaps go."""
        snapshots = {**self.snapshots, **added}
        while len(snapshots) > MAX_SNAPSHOTS:
            lengths = [0, *sorted(snapshots)]
            del snapshots[min(zip(lengths, lengths[1:-2], lengths[2:], strict=False), key=lambda at: at[2] - at[0])[1]]
        self.snapshots = snapshots

    def snapshots_between(self, start: int, stop: int) -> dict[int, Tensors]:
        return {length: tensors for length, tensors in self.snapshots.items() if start < length <= stop}

    def keep_only_snapshots(self, stop: int) -> None:
        """Keep those of up to `stop` tokens. The state before the last pass becomes one, for a text that goes on."""
        if self._spare_length:
            self.add_snapshots({self._spare_length: self._spare})
        self.snapshots = self.snapshots_between(0, stop)
        self.tensors, self.length, self._spare, self._spare_length, self._pending = {}, 0, {}, 0, {}

    def rewind(self, length: int) -> None:
        """Go back to the last snapshot at or before `length` tokens, or else to the start."""
        if length != self.length:
            self.keep_only_snapshots(length)
            self.length = max(self.snapshots, default=0)
            self.tensors = self.snapshots.get(self.length, {})
