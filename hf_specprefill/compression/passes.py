"""Running a scorer while watching a few rows of its attention. No matrix larger than rows by keys is ever built."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..engine.cache.prefixes import PrefixCache
from ..engine.engine import Engine
from ..engine.passes import PassOptions
from ..engine.prefill import Prefill
from ..engine.runners.view import View, in_eval_mode
from ..errors import Unsupported
from ..kernels.buffers import Buffers
from ..kernels.layout import Layout, Segment
from ..kernels.reference import AttentionRule, Scoring, TorchBackend
from ..models.families import check_positions

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Observer = Callable[[int, Tensor, Tensor, AttentionRule], None]
"""Gets a layer's index, its rotated queries [heads, tokens, head_dim] and its keys [kv_heads, all tokens, head_dim]."""
Heads = Mapping[int, Sequence[int]]


class _PassEnded(Exception):
    """The last layer that is needed has been seen."""


class Reading:
    """A scorer that has read `prefix` as deep as the last of `layers` (None: all, with logits).

    Without an engine, the model is run through the attention interface with no cache, so that every `extend` reads the
    prefix again. The same happens where the rotary frequencies of the prefix do not hold for what follows it.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        engine: Engine | None,
        prefixes: PrefixCache | None,
        prefix: Sequence[int],
        layers: Collection[int] | None,
    ) -> None:
        self._model, self._tokens, self._prefix_length = model, list(prefix), len(prefix)
        self._layers = range(model.config.get_text_config().num_hidden_layers) if layers is None else layers
        self._depth = None if layers is None else max(layers) + 1
        self.engine = None
        if engine is not None:
            with suppress(Unsupported):
                check_positions(model.config, len(prefix), len(prefix))
                options = PassOptions(depth=max(self._layers) + 1)
                self._prefill = Prefill(engine, list(prefix), options=options, prefixes=lambda: prefixes)
                self._prefill.run()
                self.engine = engine

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def n_read(self) -> int:
        """The tokens of the prefix that no kept state held, not counting the one that is read again as a check."""
        reused = self._prefill.n_reused if self.engine else 0
        return self._prefix_length - (reused + 1 if reused else 0)

    def extend(self, tokens: Sequence[int], see: Observer, last_layer: int | None = None) -> Tensor | None:
        """Read more tokens and show each observed layer to `see`. Only a pass through all layers has logits."""
        self._tokens += tokens
        depth = self._depth if last_layer is None else last_layer + 1
        if self.engine is None or not self._keeps_its_frequencies():
            return self._run_uncached(see, depth)
        state, observed = self._prefill.state, [layer for layer in self._layers if depth is None or layer < depth]
        result = self.engine.extend(state, tokens, PassOptions(observed=observed, depth=depth))
        for layer, (queries, rule) in sorted(result.queries.items()):
            see(layer, queries, state.layers[layer].tensors[0][:, : state.length], rule)
        return None if result.logits is None else result.logits[0]

    def _keeps_its_frequencies(self) -> bool:
        with suppress(Unsupported):
            check_positions(self._model.config, self._prefix_length, len(self._tokens))
            return True
        return False

    def score(
        self, tokens: Sequence[int], rows: int, heads: Heads | None, **scoring: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Read more tokens, and reduce the attention of the last `rows` as `Scoring` says: [layers, keys], and logits.

        `heads` maps layers to heads (None: all), and the pass stops after the last of those layers.
        """
        backend = self.engine.backend if self.engine else TorchBackend()
        rows = min(rows, len(tokens))
        by_layer = []

        def see(layer: int, queries: Tensor, keys: Tensor, rule: AttentionRule) -> None:
            if chosen := range(len(queries)) if heads is None else heads.get(layer):
                by_layer.append(backend.score(queries[:, -rows:], keys, rule, Scoring(chosen, **scoring)))

        logits = self.extend(tokens, see, None if heads is None else max(heads))
        return torch.stack([scores.cpu() for scores in by_layer]), logits

    def rewind(self) -> None:
        """Forget all but the prefix."""
        del self._tokens[self._prefix_length :]
        if self.engine is not None:
            self._prefill.state.truncate(self._prefix_length)

    def close(self) -> None:
        """Leave the state after the prefix to later readings."""
        self.rewind()
        if self.engine is not None:
            self._prefill.close()

    @torch.no_grad()
    def _run_uncached(self, see: Observer, depth: int | None) -> Tensor | None:
        refusal, attention = f"{type(self._model).__name__} cannot be a scorer", _UncachedAttention(see, depth)
        try:
            view = View(in_eval_mode(self._model), attention).root
            inputs = torch.tensor([self._tokens], device=self._model.get_input_embeddings().weight.device)
            logits = view(input_ids=inputs, use_cache=False, logits_to_keep=1).logits[0, -1]
        except _PassEnded:
            return None
        except Unsupported as error:
            raise ValueError(f"{refusal}: {error}") from None
        except (KeyError, TypeError):
            if attention.was_called:
                raise
        if not attention.was_called:
            raise ValueError(f"{refusal}: it does not use transformers' attention interface")
        return logits


class _UncachedAttention:
    def __init__(self, see: Observer, depth: int | None) -> None:
        self._see, self._depth = see, depth
        self.was_called = False

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **given: Any) -> Any:
        self.was_called = True
        scale = given.get("scaling") or query.shape[-1] ** -0.5
        rule = AttentionRule(scale, given.get("sliding_window"), given.get("softcap"), given.get("s_aux"))
        self._see(module.layer_idx, query[0], key[0], rule)
        if module.layer_idx + 1 == self._depth:
            raise _PassEnded
        queries, keys, values = (x[0].transpose(0, 1) for x in (query, key, value))
        buffers, layout = (
            Buffers(torch.empty_like(key[0]), torch.empty_like(value[0])),
            Layout([Segment(0, len(queries))]),
        )
        return TorchBackend().attend(queries, keys, values, [buffers], layout, rule)[None], None
