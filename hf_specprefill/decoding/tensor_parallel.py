"""Keeping the processes of a tensor-parallel model in step. They all run every pass, so all need the same trees.

Trees follow from timings, which differ between processes. So only the first process drafts, and it sends its trees to
the others. They all get the same logits and draw the same numbers, and therefore accept the same tokens.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..tree import DraftTree
from .noise import generator_state, set_generator_state


@functools.cache
def _host_group(world: Any) -> Any:
    """A group whose messages go from host to host, and so wait for no device."""
    return dist.new_group(backend="gloo")


class TensorParallel:
    def __init__(self) -> None:
        self._group, self.is_first = _host_group(dist.group.WORLD), dist.get_rank() == 0

    def begin(self, prompts: Sequence[np.ndarray], device: torch.device, sampled: bool) -> None:
        """Check that all processes read the same prompts, and let them draw the first one's random numbers."""
        checksum = zlib.crc32(b"|".join(token_keys.tobytes() for token_keys in prompts))
        dist.all_reduce(bounds := torch.tensor([checksum, -checksum], device="cpu"), dist.ReduceOp.MAX, self._group)
        if bounds.sum():
            raise ValueError("the processes of a tensor-parallel model must all be given the same prompts")
        if sampled:
            set_generator_state(self._from_first(generator_state(device)), device)

    def share(self, trees: Sequence[DraftTree]) -> None:
        """Grow the other processes' trees, which are only roots, into those of the first."""
        counts = self._from_first(torch.tensor([len(tree) - 1 for tree in trees], device="cpu")).tolist()
        if not any(counts):
            return
        if self.is_first:
            drafts = [draft for tree in trees for draft in zip(tree.parents[1:], tree.tokens[1:], strict=True)]
            self._from_first(torch.tensor(drafts, device="cpu"))
            return
        received = iter(self._from_first(torch.empty(sum(counts), 2, dtype=torch.int64, device="cpu")).tolist())
        for tree, count in zip(trees, counts, strict=True):
            for parent, token in islice(received, count):
                tree.add(parent, token)

    def _from_first(self, tensor: Tensor) -> Tensor:
        dist.broadcast(tensor, 0, self._group)
        return tensor
