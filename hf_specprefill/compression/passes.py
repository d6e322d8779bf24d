"""Running a scorer while watching a few rows of its attention. No matrix larger than rows by keys is ever built."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import Unsupported
from ..engine.view import make_view
from ..kernels.attention import Observer
from ..kernels.layout import Layout, Segment
from ..kernels.packed import PackedModel, StopPass
from ..kernels.reference import AttentionRule, Scoring, TorchBackend

Heads = Mapping[int, Sequence[int]]


class _Watcher:
    """The observer of a reading: it passes each layer on to `see`, and stops after `last_layer`."""

    def __init__(self, last_layer: int | None) -> None:
        self.see: Observer | None = None
        self.last_layer = last_layer
        self.called = False

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, rule: AttentionRule) -> None:
        self.called = True
        if self.see is not None:
            self.see(layer, queries, keys, rule)
        if layer == self.last_layer:
            raise StopPass


class Reading:
    """A scorer that has read `prefix` as deep as the last of `layers` (None: all, with logits).

    A family that the packed model cannot run is run through the attention interface with no cache,
    so that every `extend` reads the prefix again.
    """

    def __init__(self, model: Any, prefix: Sequence[int], layers: Collection[int] | None) -> None:
        self.layers = None if layers is None else frozenset(layers)
        self._model = model
        self._tokens = list(prefix)
        self._prefix = len(prefix)
        self._observer = _Watcher(None if layers is None else max(layers))
        observed = range(model.config.get_text_config().num_hidden_layers) if layers is None else layers
        self._packed: PackedModel | None
        try:
            self._packed = PackedModel(model, observer=self._observer, observed=observed)
            self._packed.extend(prefix)
        except Unsupported:
            self._packed = None

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def size(self) -> int:
        """The bytes that keeping this reading costs."""
        layers = self._packed.cache.layers.values() if self._packed else ()
        return sum(buffer.nbytes for layer in layers for buffer in layer) + 40 * len(self._tokens)

    def covers(self, layers: Collection[int] | None) -> bool:
        return self.layers is None or (layers is not None and self.layers.issuperset(layers))

    def extend(self, tokens: Sequence[int], see: Observer, last_layer: int | None = None) -> Tensor | None:
        """Read more tokens and show each observed layer to `see`. Only a pass through all layers has logits."""
        self._tokens += tokens
        self._observer.see, self._observer.last_layer = see, last_layer
        try:
            return self._packed.extend(tokens) if self._packed else self._run_uncached()
        finally:
            self._observer.see = None

    def score(
        self, tokens: Sequence[int], rows: int, heads: Heads | None, **scoring: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Read more tokens, and reduce the attention of the last `rows` as `Scoring` says: [layers, keys], and logits.

        `heads` maps layers to heads (None: all), and the pass stops after the last of those layers.
        """
        backend = self._packed.backend if self._packed else TorchBackend()
        rows = min(rows, len(tokens))
        found = []

        def see(layer: int, queries: Tensor, keys: Tensor, rule: AttentionRule) -> None:
            if chosen := range(len(queries)) if heads is None else heads.get(layer):
                found.append(backend.score(queries[:, -rows:], keys, rule, Scoring(chosen, **scoring)))

        logits = self.extend(tokens, see, None if heads is None else max(heads))
        return torch.stack([scores.cpu() for scores in found]), logits

    def rewind(self) -> None:
        """Forget all but the prefix."""
        del self._tokens[self._prefix :]
        if self._packed:
            self._packed.cache.lengths[0] = self._prefix

    @torch.no_grad()
    def _run_uncached(self) -> Tensor | None:
        refusal = f"{type(self._model).__name__} cannot be a scorer"
        try:
            view = make_view(self._model, _UncachedAttention(self._observer))
            for module in set(view.modules()) - set(self._model.modules()):
                module.training = False
            inputs = torch.tensor([self._tokens], device=self._model.get_input_embeddings().weight.device)
            logits = view(input_ids=inputs, use_cache=False, logits_to_keep=1).logits[0, -1]
        except StopPass:
            return None
        except Unsupported as error:
            raise ValueError(f"{refusal}: {error}") from None
        except (KeyError, TypeError):
            if self._observer.called:
                raise
        if not self._observer.called:
            raise ValueError(f"{refusal}: it does not use transformers' attention interface")
        return logits


class _UncachedAttention:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **given: Any) -> Any:
        scale = given.get("scaling") or query.shape[-1] ** -0.5
        rule = AttentionRule(scale, given.get("sliding_window"), given.get("softcap"), given.get("s_aux"))
        self._observer(module.layer_idx, query[0], key[0], rule)
        queries, keys, values = (x[0].transpose(0, 1) for x in (query, key, value))
        buffers = torch.empty_like(key), torch.empty_like(value)
        layout = Layout([Segment(0, 0, len(queries))])
        return TorchBackend().attend(queries, keys, values, buffers, layout, rule)[None], None
