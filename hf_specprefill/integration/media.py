"""Calls with images or audio. The model's own code reads the prompt, and our loop decodes from its cache.

Token ids do not say which image they stand for, so these calls neither use nor leave a kept prefix.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from ..compat.options import media_arguments
from ..compat.versions import CACHE
from ..engine.cache.transformers_cache import import_cache
from ..engine.engine import Engine
from ..engine.passes import Pass, PassResult
from ..engine.prefill import Prefill
from ..engine.probe import centred, tolerance_against_stock
from ..errors import Unsupported
from ..kernels.linears import native_linears
from ..kernels.reference import is_close
from .arguments import GenerateArguments


def read_with_media(
    model: PreTrainedModel, engine: Engine, prefills: Sequence[Prefill], mask: Tensor, arguments: GenerateArguments
) -> None:
    """Complete the prefills with the model's own code. It works on a copy of the cache, so the call can fall back."""
    inputs = {name: value for name, value in arguments.inputs.items() if name not in ("streamer", "tokenizer")}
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
        outputs = model._prefill(arguments.input_ids, arguments.config, inputs)
    states = import_cache(inputs[CACHE], mask, engine.layers, engine.narrow_cache_dtype)
    for prefill, state, logits in zip(prefills, states, outputs.logits[:, -1:], strict=True):
        state.n_padding, prefill.has_spec_token = prefill.state.n_padding, False
        prefill.state, prefill.n_read = state, len(prefill.tokens)
        prefill.result = PassResult(logits.contiguous(), {}, {})
    if names not in engine.decodes_after:
        engine.decodes_after[names] = _next_step_agrees(model, engine, prefills, arguments.input_ids, inputs, outputs)
    if not engine.decodes_after[names]:
        raise refusal


def _next_step_agrees(
    model: PreTrainedModel,
    engine: Engine,
    prefills: Sequence[Prefill],
    input_ids: Tensor,
    inputs: dict[str, Any],
    outputs: Any,
) -> bool:
    """Take one step both ways. A model may go on reading its image, or count positions in its own way."""
    tokens, batch = outputs.logits[:, -1].argmax(-1), Pass()
    for prefill, token in zip(prefills, tokens.tolist(), strict=True):
        batch.add_chain(prefill.state, [token], [prefill.positions[-1] + 1])
    ours = engine.run(batch).logits
    for prefill in prefills:
        prefill.state.truncate(prefill.state.length)
    inputs = model._update_model_kwargs_for_generation(outputs, inputs)
    input_ids = torch.cat([input_ids, tokens[:, None].to(input_ids.device)], 1)
    with native_linears(model, engine.backend):
        stock = model(
            **model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **inputs), return_dict=True
        )
    assert ours is not None
    tolerance = tolerance_against_stock(model, is_coarse=engine.kv_format is not None)
    return is_close(centred(ours), centred(stock.logits[:, -1]), tolerance)
