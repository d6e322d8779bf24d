"""Giving back the memory of keys that have left a sliding layer's window.

The buffers stay as they are, with each token at its own index, so no kernel knows of this. The pages under expired
tokens are returned to the system, which only Linux lets us do for memory that torch has allocated.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from torch import Tensor

BLOCK = 256  # tokens
SHORT_TEXT = 4096  # tokens; up to here all keys stay, so that any prefix can be reused

_QUESTION = 768  # the last tokens of a prompt, which the next one may replace
_MAX_FORKS = 2
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None
CAN_RELEASE = _madvise is not None


@dataclass(frozen=True)
class Windows:
    """Which tokens the sliding layers of a sequence still hold. Threads share it, so it is never changed."""

    layers: frozenset[int] = frozenset()
    size: int = 0
    """That of the largest window, or more if all keys are to stay."""
    dropped: frozenset[int] = frozenset()
    """The numbers of the blocks that are gone."""
    prompt_length: int = 0
    forks: tuple[int, ...] = ()
    """The lengths at which other prompts have left this text, as further ones are likely to."""

    def with_fork(self, length: int) -> Windows:
        return replace(self, forks=(*(fork for fork in self.forks if fork != length), length)[-_MAX_FORKS:])

    def _blocks_for(self, lengths: range) -> range:
        """Those that it takes to go on from any of these lengths, and to compare the next token."""
        return range(max(0, lengths.start - self.size) // BLOCK, lengths[-1] // BLOCK + 1)

    def expired(self, length: int) -> frozenset[int]:
        """The blocks that are still held, and that neither the latest tokens nor a likely prompt would need."""
        if not self.layers or length <= max(SHORT_TEXT, self.size):
            return frozenset()
        likely = [range(self.prompt_length - _QUESTION, self.prompt_length), *(range(n - 1, n) for n in self.forks)]
        needed = {block for lengths in likely for block in self._blocks_for(lengths)}
        return frozenset(range(self._blocks_for(range(length - BLOCK, length)).start)) - needed - self.dropped

    def resumable(self, length: int) -> int:
        """The largest length up to this one from which the sequence can go on."""
        while length and (gone := self.dropped.intersection(self._blocks_for(range(length, length + 1)))):
            length = max(0, max(gone) * BLOCK - 1)
        return length

    def between(self, start: int, stop: int) -> Windows:
        dropped = frozenset(block for block in self.dropped if start // BLOCK <= block and block * BLOCK < stop)
        return replace(self, dropped=dropped, forks=tuple(fork for fork in self.forks if fork <= stop))

    def runs(self, layer: int, start: int, stop: int) -> Iterator[tuple[int, int, bool]]:
        """These tokens in runs, each with whether the layer holds it."""
        if layer not in self.layers or not self.dropped:
            yield start, stop, True
            return
        for is_gone, run in groupby(range(start // BLOCK, -(-stop // BLOCK)), self.dropped.__contains__):
            blocks = list(run)
            yield max(start, blocks[0] * BLOCK), min(stop, (blocks[-1] + 1) * BLOCK), not is_gone


def release(tensor: Tensor, start: int, stop: int) -> None:
    """Set some tokens of a buffer [heads, tokens, size] to zero, and return the pages that lie wholly under them."""
    assert _madvise is not None and tensor.is_cpu
    for tokens in tensor[:, start:stop]:
        first, last = tokens.data_ptr(), tokens.data_ptr() + tokens.nbytes
        inner_first = min(last, first + -first % mmap.PAGESIZE)
        inner_last = max(inner_first, last - last % mmap.PAGESIZE)
        if _madvise(ctypes.c_void_p(inner_first), ctypes.c_size_t(inner_last - inner_first), mmap.MADV_DONTNEED):
            inner_first = inner_last = last  # the pages are locked
        ctypes.memset(first, 0, inner_first - first)
        ctypes.memset(inner_last, 0, last - inner_last)
