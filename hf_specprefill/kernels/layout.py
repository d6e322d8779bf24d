"""Where the tokens of one packed pass sit in the cache, and which of them see each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

LONGEST_SHORT_CHAIN = 128  # a longer one is a prefill, for which a GPU has FlashAttention


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """Numbers or a CPU tensor on a device, without waiting for the work that is queued there."""
    return torch.as_tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")


def mask_words(n_tokens: int) -> int:
    """The 32-bit words that hold a bit for each of so many tokens."""
    return -(-n_tokens // 32)


@dataclass(frozen=True)
class Segment:
    """`count` tokens that follow the `past` cached ones of a sequence: a chain, or a tree given by `parents`.

    `parents[0]` is -1, and every other parent comes before its child.
    """

    past: int
    count: int
    parents: Sequence[int] | None = None
    ends_with_spec_token: bool = False
    """Whether the last token of a chain is one that will not be committed."""

    @property
    def n_certain(self) -> int:
        """How many tokens from the first on will be committed, whatever the pass gives."""
        return self.count - self.ends_with_spec_token if self.parents is None else 1

    @property
    def is_long_chain(self) -> bool:
        return self.parents is None and self.count > LONGEST_SHORT_CHAIN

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

    def visible(
        self, queries: range, keys: range, window: int | None, device: torch.device, is_chunked: bool = False
    ) -> torch.Tensor:
        """[queries, keys]: whether each of these new tokens attends to the token at each of these cache indices."""
        key_depths = torch.arange(keys.start, keys.stop, device=device)
        query_depths = self.past + upload(self.depths[queries.start : queries.stop], device)[:, None]
        mask = key_depths <= query_depths
        if self.parents is not None:
            new = keys.stop - self.past
            mask[:, -new:] = upload(self._ancestry[queries.start : queries.stop, :new], device, torch.bool)
            key_depths[-new:] = self.past + upload(self.depths[:new], device)
        if window is not None and is_chunked:
            return mask & (query_depths // window == key_depths // window)
        return mask if window is None else mask & (query_depths - key_depths < window)


class Layout:
    """The segments of a pass, each of another sequence, in the order in which their tokens are packed."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.count = sum(segment.count for segment in segments)
        self.derived: dict[object, Any] = {}  # masks and tables, built by the first layer for all the others

    def as_tables(self, widest: int) -> tuple[np.ndarray, np.ndarray]:
        """The segments as the GPU kernels take them, in int32. No segment may have more than `widest` tokens.

        The first table has a line for each segment: its cached tokens, its first token in the pass, and its number of
        tokens. The second has a line for each token: its segment, its depth, and a bit for each token that it sees.
        """
        segments: list[tuple[int, int, int]] = []
        places: list[tuple[int, int]] = []
        masks, n_bytes = bytearray(), 4 * mask_words(widest)
        for index, segment in enumerate(self.segments):
            segments.append((segment.past, len(places), segment.count))
            seen = {-1: 0}
            for node, parent in enumerate(segment.parents or range(-1, segment.count - 1)):
                seen[node] = seen[parent] | 1 << node
                places.append((index, segment.depths[node]))
                masks += seen[node].to_bytes(n_bytes, "little")
        words = np.frombuffer(masks, "<i4").reshape(len(places), -1)
        return np.array(segments, np.int32), np.concatenate([np.array(places, np.int32), words], 1)

    @cached_property
    def as_tuples(self) -> list[tuple[int, int, Sequence[int] | None, int]]:
        """The segments as the native kernels take them."""
        return [(segment.past, segment.count, segment.parents, segment.n_certain) for segment in self.segments]
