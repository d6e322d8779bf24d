"""Calls with images or audio. The model's own code reads the prompt, and our loop decodes from its cache.

Token ids do not say which image they stand for, so these calls neither use nor leave a kept prefix.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ..compat.versions import CACHE
from ..engine.cache.transformers_cache import import_cache
from ..engine.engine import Engine
from ..engine.passes import Pass, PassResult
from ..engine.prefill import Prompt
from ..engine.probe import centred, tolerance_against_stock
from ..errors import Unsupported
from ..kernels.linears import native_linears
from ..kernels.reference import is_close
from ..models.layers import text_config

_MEDIA = re.compile(r"pixel|image|video|audio|feature|grid|spatial|input_values|^mm_|token_type")


def media_arguments(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a multimodal model takes besides text, including those that say that there is none."""
    is_wrapper = text_config(model.config) is not model.config
    return {name: value for name, value in inputs.items() if is_wrapper and _MEDIA.search(name)}


def has_media(model: Any, inputs: dict[str, Any]) -> bool:
    """Processors and `generate` add token types and an empty dictionary to a call that has only text."""
    # Elsewhere a token type of 0 can mean something, such as PaliGemma's prefix that attends in both directions.
    text_types = ("mm_token_type_ids", "token_type_ids" if model.config.model_type == "gemma3" else None)
    for name, value in media_arguments(model, inputs).items():
        is_empty = value is None or (isinstance(value, Mapping) and all(one is None for one in value.values()))
        if not is_empty and not (name in text_types and not value.any()):
            return True
    return False


class StockPrefill:
    """Stands in for `Prefill`. It works on a copy of the caller's cache, so that the call can still fall back."""

    will_keep = False

    def __init__(
        self,
        model: Any,
        engine: Engine,
        prompts: Sequence[Prompt],
        input_ids: Tensor,
        mask: Tensor,
        config: Any,
        inputs: dict[str, Any],
    ) -> None:
        self._model, self._engine, self._prompts = model, engine, prompts
        self._input_ids, self._mask, self._config = input_ids, mask, config
        self._inputs = {name: value for name, value in inputs.items() if name not in ("streamer", "tokenizer")}

    def run(self) -> None:
        model, engine, inputs = self._model, self._engine, self._inputs
        names = frozenset(name for name, value in media_arguments(model, inputs).items() if value is not None)
        refusal = Unsupported("the model's later tokens depend on the image or audio in more than their cache")
        if engine.decodes_after.get(names) is False:
            raise refusal
        if not inputs.get("use_cache"):
            raise Unsupported("use_cache=False with images or audio is left to stock generation")
        given = inputs.get(CACHE)
        try:
            inputs[CACHE] = DynamicCache(config=model.config) if given is None else copy.deepcopy(given)
        except RuntimeError:
            raise Unsupported("the cache was filled with gradients on, and cannot be copied") from None
        with native_linears(model, engine.backend):
            outputs = model._prefill(self._input_ids, self._config, inputs)
        states = import_cache(inputs[CACHE], self._mask, engine.layers, engine.narrow_cache_dtype)
        for prompt, state, logits in zip(self._prompts, states, outputs.logits[:, -1:], strict=True):
            state.n_padding = prompt.state.n_padding
            prompt.state, prompt.spec_token, prompt.result = state, False, PassResult(logits.contiguous(), {}, {})
        if names not in engine.decodes_after:
            engine.decodes_after[names] = self._next_step_agrees(outputs)
        self._inputs = {}
        if not engine.decodes_after[names]:
            raise refusal

    def _next_step_agrees(self, outputs: Any) -> bool:
        """Take one step both ways. A model may go on reading its image, or count positions in its own way."""
        model, tokens, batch = self._model, outputs.logits[:, -1].argmax(-1), Pass()
        for prompt, token in zip(self._prompts, tokens.tolist(), strict=True):
            batch.add_chain(prompt.state, [token], [prompt.positions[-1] + 1])
        ours = self._engine.run(batch).logits
        for prompt in self._prompts:
            prompt.state.truncate(prompt.state.length)
        inputs = model._update_model_kwargs_for_generation(outputs, self._inputs)
        input_ids = torch.cat([self._input_ids, tokens[:, None].to(self._input_ids.device)], 1)
        with native_linears(model, self._engine.backend):
            stock = model(
                **model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **inputs), return_dict=True
            )
        assert ours is not None
        return is_close(centred(ours), centred(stock.logits[:, -1]), tolerance_against_stock(model))

    def close(self, *, keep: bool = True) -> None:
        """Nothing is kept."""
