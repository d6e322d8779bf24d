"""Where the tokens of one packed pass sit in the cache, and which of them see each other."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """Numbers or a CPU tensor on a device, without waiting for the work that is queued there."""
    return torch.as_tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")


@dataclass(frozen=True)
class Segment:
    """`count` tokens that follow the `past` cached ones of a row: a chain, or a tree given by `parents`.

    `parents[0]` is -1, and every other parent comes before its child.
    """

    row: int
    past: int
    count: int
    parents: Sequence[int] | None = None

    @cached_property
    def depths(self) -> Sequence[int]:
        if self.parents is None:
            return range(self.count)
        depths = [0] * self.count
        for node in range(1, self.count):
            depths[node] = depths[self.parents[node]] + 1
        return depths

    @cached_property
    def _ancestry(self) -> torch.Tensor:
        assert self.parents is not None
        seen = torch.eye(self.count, dtype=torch.bool, device="cpu").numpy()
        for node in range(1, self.count):
            seen[node] |= seen[self.parents[node]]
        return torch.from_numpy(seen)

    def visible(self, queries: range, slots: range, window: int | None, device: torch.device) -> torch.Tensor:
        """[queries, slots]: whether each of these tokens attends to each of these cache slots."""
        places = torch.arange(slots.start, slots.stop, device=device)
        own = self.past + upload(self.depths[queries.start : queries.stop], device)[:, None]
        mask = places <= own
        if self.parents is not None:
            new = slots.stop - self.past
            mask[:, -new:] = upload(self._ancestry[queries.start : queries.stop, :new], device, torch.bool)
            places[-new:] = self.past + upload(self.depths[:new], device)
        return mask if window is None else mask & (own - places < window)


class Layout:
    """The segments of a pass, at most one for each row, in the order in which their tokens are packed.

    Nobody reads the logits of the first `unread` tokens.
    """

    def __init__(self, segments: Sequence[Segment], unread: int = 0) -> None:
        self.segments, self.unread = segments, unread
        self.count = sum(segment.count for segment in segments)
        self.derived: dict[object, Any] = {}  # masks and tables, built by the first layer for all the others

    @cached_property
    def table(self) -> array[int]:
        """Four int32 for each token: row, slot, place on its own path, and the index of its parent in the pass."""
        table = array("i")
        for segment in self.segments:
            first, parents = len(table) // 4, segment.parents or range(-1, segment.count)
            for node, depth in enumerate(segment.depths):
                table.extend((segment.row, segment.past + node, segment.past + depth, first + parents[node]))
        return table
