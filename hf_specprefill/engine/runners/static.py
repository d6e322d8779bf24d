"""A pass of fixed size, in which all that differs from one run to the next is read from buffers on the device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.layout import Layout, Segment, mask_words
from ...kernels.reference import AttentionRule
from ...kernels.triton.attention import attend_from_tables
from ..passes import Pass, PassOptions
from .forward import ModelForward
from .patches import Running

SIZES = (1, 4, 8, 16, 32, 64, 128, 256)
"""The numbers of tokens that a static pass can have. Each takes a few passes' time to capture."""

_SHORT_CONTEXT, _LONG_CONTEXT = 1024, 8192  # attention splits the keys into as many parts as suit one of these


def padded_size(n_tokens: int) -> int:
    return next((size for size in SIZES if size >= n_tokens), n_tokens)


class Shape(NamedTuple):
    """All that a static pass has built in."""

    n_rows: int
    n_tokens: int
    n_keys: int
    tapped: tuple[int, ...]

    @classmethod
    def of(cls, batch: Pass) -> Shape:
        is_short = max(segment.past for segment in batch.segments) <= _SHORT_CONTEXT
        return cls(
            n_rows=1 << (len(batch.segments) - 1).bit_length(),
            n_tokens=padded_size(len(batch.tokens)),
            n_keys=_SHORT_CONTEXT if is_short else _LONG_CONTEXT,
            tapped=tuple(sorted(batch.options.tapped)),
        )


class StaticPass:
    """A pass with fewer rows is padded with empty segments, and one with fewer tokens with leaves of its last tree.

    `sources` are the layers that have keys and values.
    """

    def __init__(self, forward: ModelForward, sources: Sequence[int], shape: Shape) -> None:
        self._forward, self._sources, self._shape = forward, sources, shape
        zeros = partial(torch.zeros, device=forward.device)
        with torch.inference_mode(False):  # a later call may write here from outside inference mode
            self.buffers = (
                zeros(2, shape.n_tokens, dtype=torch.int64),
                zeros(len(sources), shape.n_rows, 3, dtype=torch.int64),
                zeros(shape.n_rows, 3, dtype=torch.int32),
                zeros(shape.n_tokens, 2 + mask_words(shape.n_tokens), dtype=torch.int32),
            )
        """The tokens and positions, the addresses of each layer's keys and values, and `Layout.as_tables`."""

    def load(self, batch: Pass) -> None:
        """Put a pass into the buffers."""
        n_padding, last, n_rows = self._shape.n_tokens - len(batch.tokens), batch.segments[-1], len(batch.segments)
        parents = [*(last.parents or range(-1, last.count - 1)), *[0] * n_padding]
        batch.states[-1].reserve(last.past + len(parents))
        inputs = np.array([[*values, *[values[-last.count]] * n_padding] for values in (batch.tokens, batch.positions)])
        caches, segments = np.zeros(self.buffers[1].shape, np.int64), np.zeros(self.buffers[2].shape, np.int32)
        caches[:, :n_rows] = [
            [one.layers[source].buffers.addresses for one in batch.states] for source in self._sources
        ]
        layout = Layout([*batch.segments[:-1], Segment(last.past, len(parents), parents)])
        segments[:n_rows], nodes = layout.as_tables(self._shape.n_tokens)
        for buffer, values in zip(self.buffers, (inputs, caches, segments, nodes), strict=True):
            buffer.copy_(torch.from_numpy(values), non_blocking=True)

    def compute(self, inputs: Tensor, caches: Tensor, segments: Tensor, nodes: Tensor) -> list[Tensor]:
        """From the buffers, the logits of every token, and then their hidden states in each tapped layer."""

        def attend(source: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
            tables = caches[self._sources.index(source)], segments, nodes
            return attend_from_tables(
                query, key, value, *tables, self._shape.n_keys, rule.scale, rule.window, rule.softcap, rule.sinks
            )

        tokens = list(range(self._shape.n_tokens))
        outline = Pass(PassOptions(tapped=self._shape.tapped), tokens=tokens, wanted=tokens)
        result = self._forward.compute(inputs, Running(outline, Layout([]), attend))
        assert result.logits is not None
        return [result.logits, *(result.hidden_states[layer] for layer in self._shape.tapped)]
