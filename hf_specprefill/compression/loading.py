"""Making a compressor from the names, models and tokenizers that a user gives."""

from __future__ import annotations

import os
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from ..checks import check_count
from ..compat.loading import from_pretrained, load_tokenizer
from ..compat.wrappers import innermost
from ..defaults import DEFAULT_SCORER
from ..errors import Unsupported
from ..hub import StrPath
from ..kernels.dispatch import choose_backend
from ..models.families import check_model, max_positions
from .compressor import Compressor
from .heads import HeadSet, shape_of
from .options import Options
from .reader import DEFAULT_CACHE_BYTES, Reader
from .scorers.base import Scorer
from .tokens import Counter, Vocabulary


def load_compressor(
    target: Any = None,
    *,
    scorer: Any = DEFAULT_SCORER,
    tokenizer: Any = None,
    scorer_tokenizer: Any = None,
    heads: StrPath | HeadSet | None = None,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
    **options: Any,
) -> Compressor:
    """A compressor that shortens prompts for `target`.

    Args:
        target: A model, a tokenizer, a function that counts the tokens of a string, or None to count as the scorer.
        scorer: The name or folder of a causal language model, a loaded one (it may be the target), or a `Scorer`.
        tokenizer, scorer_tokenizer: The models' tokenizers, if they cannot be loaded by the models' names.
        heads: The scorer's evaluator heads: a file, folder or Hub repository. By default they are found.
        cache_bytes: The bound on what is kept of the scorer's work for later questions.
        method: "auto", "specprefill" or "ehpc".
        keep, budget: The share, or the number of tokens, of the compressible context that may stay. Without a limit,
            a context under 1,024 tokens passes through and a longer one keeps 0.25.
        max_prompt_tokens: The bound on the whole prompt; by default the target's window less the new tokens.
        delimiter: What stands in each gap.
        positions: "contiguous", or "original" to keep each token's position id in `generate`.
        pin_code: Whether code in the last user turn stays whole.
        read_tokens: About how much of a text the scorer reads under "auto"; BM25 chooses which part.
        look_ahead, chunk, pooling, observation: The published methods' settings.
    """
    settings = Options().changed(options)
    check_count("cache_bytes", cache_bytes)
    target, scorer = innermost(target), innermost(scorer)
    model = target if isinstance(target, torch.nn.Module) else None
    counter = _counter_for(target, tokenizer)
    window = max_positions(model) if model is not None else None
    head_set = heads if heads is None or isinstance(heads, HeadSet) else HeadSet.load(heads)
    if isinstance(scorer, Scorer) and not isinstance(scorer, torch.nn.Module):
        if counter is None:
            raise ValueError("a scorer without a tokenizer needs a target to count tokens")
        return Compressor(scorer, counter, settings, window)
    if isinstance(scorer, str | os.PathLike):
        scorer = load_scorer(scorer, model.device if model is not None and model.device.type != "meta" else "cpu")
    elif not (isinstance(scorer, torch.nn.Module) and hasattr(scorer, "config")):
        raise ValueError(f"scorer must be the name of a model or a loaded model, not {type(scorer).__name__}")
    if scorer_tokenizer is None and isinstance(counter, Vocabulary) and (scorer is model or not scorer.name_or_path):
        vocabulary = counter
    else:
        vocabulary = Vocabulary(_tokenizer_of(scorer, scorer_tokenizer, "scorer_tokenizer"))
    if head_set is not None:
        head_set.check_fits(scorer)
    return Compressor(make_reader(scorer, vocabulary, cache_bytes), counter or vocabulary, settings, window, head_set)


def load_scorer(name: StrPath, device: Any) -> Any:
    return in_fast_precision(from_pretrained(AutoModelForCausalLM, name, use_safetensors=True, device_map=device))


def make_reader(model: Any, vocabulary: Vocabulary, cache_bytes: int = DEFAULT_CACHE_BYTES) -> Reader:
    shape_of(model)
    if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise ValueError(f"{type(model).__name__} cannot be a scorer: it is not a causal language model")
    if vocabulary.tokenizer.vocab_size > model.get_input_embeddings().num_embeddings:
        raise ValueError("the tokenizer has more tokens than the scorer: pass the scorer's own as scorer_tokenizer=")
    return Reader(model, vocabulary, cache_bytes)


def in_fast_precision(model: Any) -> Any:
    """The model in fp32 if it would run on a CPU without our kernels, where 16-bit arithmetic is mostly emulated."""
    return model.float() if model.device.type == "cpu" and not _has_kernels(model) else model


def _has_kernels(model: Any) -> bool:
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


def _tokenizer_of(model: Any, given: Any, option: str) -> Any:
    if given is not None and not isinstance(given, str | os.PathLike):
        return given
    name = given or getattr(model, "name_or_path", "")
    if not name:
        raise ValueError(f"the model has no name to load a tokenizer by: pass {option}=")
    return load_tokenizer(name, f": pass {option}=")
