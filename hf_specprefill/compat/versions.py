"""Differences between the supported releases of transformers."""

from __future__ import annotations

import dataclasses
import functools
import warnings

import transformers
from transformers.generation import GenerateDecoderOnlyOutput

NEWEST_TESTED = (5, 27)
_INSTALLED = tuple(map(int, transformers.__version__.split(".")[:2]))

CAN_PATCH_RECURRENCES = _INSTALLED >= (5, 27)
"""Whether convolution and recurrent layers call the functions, and keep the caches, that the engine knows."""

SWITCHES_EXPERTS = hasattr(transformers.GenerationMixin, "_optimize_model_for_decode")
"""Whether it is stock `generate`, and not the experts themselves, that picks their faster product for few tokens."""

CACHE = "cache" if "cache" in {f.name for f in dataclasses.fields(GenerateDecoderOnlyOutput)} else "past_key_values"
"""The name of the cache among a model's arguments and in what `generate` returns."""


@functools.cache
def warn_if_untested() -> None:
    if _INSTALLED > NEWEST_TESTED:
        warnings.warn(
            f"hf_specprefill is tested up to transformers {NEWEST_TESTED[0]}.{NEWEST_TESTED[1]}, and this is "
            f"{transformers.__version__}. Run `hf-specprefill check MODEL` to compare it with stock generation.",
            stacklevel=3,
        )
