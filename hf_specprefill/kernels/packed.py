"""A model that runs chains and trees of several rows in one pass, without padding, over an in-place cache."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..models.families import check_model
from ..engine.taps import Taps
from ..errors import Unsupported
from ..engine.view import make_view
from .attention import Observer, PackedAttention
from .dispatch import choose_backend
from .layout import Layout, Segment, upload


class StopPass(Exception):
    """Raised by an observer that has seen the last layer it needs."""


class PackedModel:
    """A view of `model` for one call, on the fastest backend, with a cache of `rows` rows.

    It raises `Unsupported` for a model that it cannot run exactly, at the latest during the first pass.
    An `observer` is called for each layer in `observed`, in passes of one row.
    With `tapped` layers, `taps` holds their hidden states after each pass.
    """

    def __init__(
        self,
        model: Any,
        *,
        rows: int = 1,
        kernels: bool = True,
        observer: Observer | None = None,
        observed: Collection[int] = (),
        tapped: Sequence[int] = (),
    ) -> None:
        check_model(model)
        self.backend = choose_backend(model, kernels)
        self._attention = PackedAttention(model.config, self.backend, rows, observer, observed)
        self.cache = self._attention.cache
        self.windows = self._attention.windows
        self._view = make_view(model, self._attention)
        self._device = torch.device("cpu") if model.device.type == "meta" else model.device
        with torch.no_grad():
            self.description = self.backend.install(self._view, self._attention)
        self.taps = Taps(self._view, tapped) if tapped else None

    @torch.no_grad()
    def run(
        self, tokens: Sequence[int], positions: Sequence[int], segments: Sequence[Segment], wanted: Sequence[int] | None
    ) -> Tensor:
        """The logits [wanted, vocabulary] of packed tokens (None: all). They count as cached only after `keep`."""
        self.cache.reserve(max(segment.past + segment.count for segment in segments))
        self._attention.layout, self._attention.calls = Layout(segments, min(wanted or [0])), 0
        inputs = upload([tokens, positions], self._device)
        kept = None if wanted is None else torch.tensor(wanted, device="cpu")
        if self.taps is not None:
            self.taps.wanted = kept
        logits = self._view(
            input_ids=inputs[:1],
            position_ids=inputs[1:],
            use_cache=False,
            return_dict=True,
            logits_to_keep=0 if kept is None else kept,
        ).logits[0]
        if self._attention.calls != len(self.windows):
            raise Unsupported("some of the model's layers bypass transformers' attention interface")
        return logits

    def keep(self, row: int, path: Sequence[int]) -> None:
        """Add these tokens of the row's last segment to its cache. The path starts at the segment's first token."""
        past = self.cache.lengths[row]
        if path[-1] != len(path) - 1:
            pairs = [(past + node, past + depth) for depth, node in enumerate(path) if node != depth]
            self.backend.move(self.cache, row, pairs)
        self.cache.lengths[row] += len(path)

    def extend(self, tokens: Sequence[int], *, row: int = 0) -> Tensor | None:
        """Append tokens to a row and return the logits [vocabulary] after the last.

        If the observer raises `StopPass` the result is None, and deeper layers hold nothing for these tokens.
        """
        past, count = self.cache.lengths[row], len(tokens)
        try:
            logits = self.run(tokens, range(past, past + count), [Segment(row, past, count)], [count - 1])[0]
        except StopPass:
            logits = None
        self.keep(row, range(count))
        return logits
