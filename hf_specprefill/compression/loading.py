"""Making a compressor from the names, models and tokenizers that a user gives."""

from __future__ import annotations

import os
import warnings
from functools import partial
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ..checks import check_count
from ..compat.gguf_files import is_gguf
from ..compat.loading import from_pretrained, load_tokenizer, tokenizer_of
from ..compat.wrappers import innermost
from ..defaults import DEFAULT_CROSS_ENCODER, DEFAULT_SCORER
from ..errors import Unsupported
from ..hub import StrPath
from ..kernels.dispatch import choose_backend
from ..models.families import check_model, max_positions
from .compressor import Compressor
from .cross_encoder import CrossEncoder, round_to_8_bits
from .heads import HeadSet, shape_of
from .options import Options
from .reader import DEFAULT_CACHE_BYTES, Reader
from .scorers.base import Scorer
from .tokens import Counter, Vocabulary

_CROSS_ENCODER = "ForSequenceClassification"


def load_compressor(
    target: Any = None,
    *,
    scorer: Any = None,
    tokenizer: Any = None,
    scorer_tokenizer: Any = None,
    heads: StrPath | HeadSet | None = None,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
    device: Any = None,
    **options: Any,
) -> Compressor:
    """A compressor that shortens prompts for `target`.

    Args:
        target: A model, a tokenizer, a function that counts the tokens of a string, or None to count as the
            scorer that is named, and otherwise as SmolLM2.
        scorer: A cross-encoder or a causal language model (it may be the target), loaded or by name or folder; or a
            `Scorer`. By default a small cross-encoder, or a small causal model where `method` or `heads` needs one.
        tokenizer, scorer_tokenizer: The models' tokenizers, if they cannot be loaded by the models' names.
        heads: The scorer's evaluator heads: a file, folder or Hub repository. By default they are found.
        cache_bytes: The bound on what is kept of the scorer's work for later questions.
        device: Where a scorer that is loaded by name runs; by default with the target, or on the CPU.
        method: "auto", "specprefill" or "ehpc".
        keep, budget: The share, or the number of tokens, of the compressible context that may stay. Without a limit,
            a context under 1,024 tokens passes through and a longer one keeps 0.25.
        max_prompt_tokens: The bound on the whole prompt; by default the target's window less the new tokens.
        delimiter: What stands in each gap.
        positions: "contiguous", or "original" to keep each token's position id in `generate`.
        pin_code: Whether code in user turns stays whole.
        stable_prefix: Whether each turn of a chat is cut once, against the request of its time, and not against the
            latest request. By default it is for messages, and is not for token ids.
        read_tokens: About how much of a text the scorer reads under "auto"; BM25 chooses which part.
        look_ahead, chunk, pooling, observation: The published methods' settings.
    """
    settings = Options().changed(options)
    check_count("cache_bytes", cache_bytes)
    target, scorer = innermost(target), innermost(scorer)
    model = target if isinstance(target, torch.nn.Module) else None
    counter = _counter_for(target, tokenizer)
    context_window = max_positions(model) if model is not None else None
    head_set = heads if heads is None or isinstance(heads, HeadSet) else HeadSet.load(heads)
    if isinstance(scorer, Scorer) and not isinstance(scorer, torch.nn.Module):
        if counter is None:
            raise ValueError("a scorer without a tokenizer needs a target to count tokens")
        return Compressor(scorer, counter, settings, context_window)
    if device is None:
        device = model.device if model is not None and model.device.type != "meta" else "cpu"
    default_reader = None
    if scorer is None and (settings.method != "auto" or heads is not None or scorer_tokenizer is not None):
        scorer = DEFAULT_SCORER
    if scorer is None:
        scorer, default_reader = _default_scorer(device), partial(_default_reader, device, cache_bytes)
        # A cross-encoder's tokenizer drops case and white space, so it would count unlike any target.
        counter = counter or Vocabulary(load_tokenizer(DEFAULT_SCORER))
    if isinstance(scorer, str | os.PathLike):
        scorer = load_scorer(scorer, device)
    elif not (isinstance(scorer, torch.nn.Module) and hasattr(scorer, "config")):
        raise ValueError(f"scorer must be the name of a model or a loaded model, not {type(scorer).__name__}")
    if scorer_tokenizer is None and isinstance(counter, Vocabulary) and (scorer is model or not scorer.name_or_path):
        vocabulary = counter
    else:
        vocabulary = Vocabulary(_tokenizer_of(scorer, scorer_tokenizer, "scorer_tokenizer"))
    if type(scorer).__name__.endswith(_CROSS_ENCODER):
        if head_set is not None:
            raise ValueError("heads are for a causal scorer, not for a cross-encoder")
        encoder = CrossEncoder(scorer, vocabulary, cache_bytes)
        return Compressor(encoder, counter or vocabulary, settings, context_window, None, default_reader)
    if head_set is not None:
        head_set.check_fits(scorer)
    return Compressor(
        make_reader(scorer, vocabulary, cache_bytes), counter or vocabulary, settings, context_window, head_set
    )


def load_scorer(name: StrPath, device: Any) -> Any:
    """A cross-encoder or a causal language model, as its config says."""
    if is_gguf(name):
        raise ValueError(f"to score with {name}, load it with load_gguf and pass the model as the scorer")
    architectures = from_pretrained(AutoConfig, name).architectures or ()
    is_cross_encoder = any(architecture.endswith(_CROSS_ENCODER) for architecture in architectures)
    kind = AutoModelForSequenceClassification if is_cross_encoder else AutoModelForCausalLM
    model = in_fast_precision(from_pretrained(kind, name, use_safetensors=True, device_map=device))
    if is_cross_encoder:
        round_to_8_bits(model)
    return model


def _default_scorer(device: Any) -> Any:
    try:
        return load_scorer(DEFAULT_CROSS_ENCODER, device)
    except OSError:
        if not isinstance(try_to_load_from_cache(DEFAULT_SCORER, "model.safetensors"), str):
            raise
    warnings.warn(f"{DEFAULT_CROSS_ENCODER} cannot be loaded, so the slower {DEFAULT_SCORER} scores", stacklevel=3)
    return load_scorer(DEFAULT_SCORER, device)


def _default_reader(device: Any, cache_bytes: int) -> Reader:
    return make_reader(load_scorer(DEFAULT_SCORER, device), Vocabulary(load_tokenizer(DEFAULT_SCORER)), cache_bytes)


def make_reader(model: PreTrainedModel, vocabulary: Vocabulary, cache_bytes: int = DEFAULT_CACHE_BYTES) -> Reader:
    shape_of(model)
    if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise ValueError(f"{type(model).__name__} cannot be a scorer: it is not a causal language model")
    if vocabulary.tokenizer.vocab_size > model.get_input_embeddings().num_embeddings:
        raise ValueError("the tokenizer has more tokens than the scorer: pass the scorer's own as scorer_tokenizer=")
    return Reader(model, vocabulary, cache_bytes)


def in_fast_precision(model: PreTrainedModel) -> Any:
    """The model in fp32 if it would run on a CPU without our kernels, where 16-bit arithmetic is mostly emulated."""
    return model.float() if model.device.type == "cpu" and not _has_kernels(model) else model


def _has_kernels(model: PreTrainedModel) -> bool:
    try:
        check_model(model)
    except Unsupported:
        return False
    return choose_backend(model).name != "torch"


def _counter_for(target: Any, tokenizer: Any) -> Counter | None:
    if isinstance(target, PreTrainedTokenizerBase):
        return Vocabulary(target)
    if isinstance(target, torch.nn.Module) or (target is None and tokenizer is not None):
        return Vocabulary(_tokenizer_of(target, tokenizer, "tokenizer"))
    if callable(target):
        return Counter(target)
    if target is not None:
        kinds = "a loaded model, a tokenizer, a function that counts tokens, or None"
        raise ValueError(f"target must be {kinds}, not {type(target).__name__}")
    return None


def _tokenizer_of(model: PreTrainedModel, given: Any, option: str) -> Any:
    if given is None:
        return tokenizer_of(model, f": pass {option}=")
    return load_tokenizer(given, f": pass {option}=") if isinstance(given, str | os.PathLike) else given
