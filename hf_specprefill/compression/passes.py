"""Running a scorer while watching a few rows of its attention. No matrix larger than rows by keys is ever built."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compat.view import Unsupported, make_view
from ..kernels.layout import Layout, Segment
from ..kernels.packed import PackedModel, StopPass
from ..kernels.reference import AttentionRule, TorchBackend

Heads = Mapping[int, Sequence[int]]


@dataclass(frozen=True)
class Watch:
    """Asks for the attention of a pass's last `rows` tokens: `see(layer, weights [heads, rows, keys])` in fp32.

    `heads` maps layers to heads (None: all), and the softmax runs over the first `keys` tokens (None: all).
    """

    see: Callable[[int, Tensor], None]
    rows: int
    heads: Heads | None = None
    keys: int | None = None


def attention_rows(queries: Tensor, keys: Tensor, heads: Sequence[int], rule: AttentionRule, watch: Watch) -> Tensor:
    """Weights [heads, rows, keys] from queries [all heads, new tokens, size] and keys [kv_heads, all tokens, size]."""
    rows, total, group = min(watch.rows, queries.shape[1]), keys.shape[1], len(queries) // len(keys)
    logits = torch.stack([queries[head, -rows:].float() @ keys[head // group].float().T for head in heads]) * rule.scale
    if rule.softcap is not None:
        logits = (logits / rule.softcap).tanh() * rule.softcap
    slots = torch.arange(total, device=logits.device)
    distance = slots[-rows:, None] - slots
    logits = logits.masked_fill((distance < 0) | (distance >= (rule.window or total)), -torch.inf)[..., : watch.keys]
    width = logits.shape[-1]
    if rule.sinks is not None:
        logits = torch.cat([logits, rule.sinks[list(heads)].to(logits).view(-1, 1, 1).expand(-1, rows, 1)], -1)
    return logits.softmax(-1)[..., :width].nan_to_num().cpu()


class _Observer:
    def __init__(self) -> None:
        self.watch: Watch | None = None
        self.last_layer: int | None = None
        self.called = False

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, rule: AttentionRule) -> None:
        self.called = True
        watch = self.watch
        if watch is not None and (watch.heads is None or layer in watch.heads):
            heads = range(len(queries)) if watch.heads is None else watch.heads[layer]
            watch.see(layer, attention_rows(queries, keys, heads, rule, watch))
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
        self._observer = _Observer()
        self._observer.last_layer = None if layers is None else max(layers)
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

    def extend(self, tokens: Sequence[int], watch: Watch) -> Tensor | None:
        """Read more tokens. The pass stops after the last watched layer; only one through all layers has logits."""
        self._tokens += tokens
        self._observer.watch = watch
        self._observer.last_layer = None if watch.heads is None else max(watch.heads)
        try:
            return self._packed.extend(tokens) if self._packed else self._run_uncached()
        finally:
            self._observer.watch = None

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
    def __init__(self, observer: _Observer) -> None:
        self._observer = observer

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **given: Any) -> Any:
        scale = given.get("scaling") or query.shape[-1] ** -0.5
        rule = AttentionRule(scale, given.get("sliding_window"), given.get("softcap"), given.get("s_aux"))
        self._observer(module.layer_idx, query[0], key[0], rule)
        queries, keys, values = (x[0].transpose(0, 1) for x in (query, key, value))
        buffers = torch.empty_like(key), torch.empty_like(value)
        layout = Layout([Segment(0, 0, len(queries))])
        return TorchBackend().attend(queries, keys, values, buffers, layout, rule)[None], None
