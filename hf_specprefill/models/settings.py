"""Which settings of an unlisted model could change what it computes only in a text that is longer than a probe."""

from __future__ import annotations

import re
from typing import Any

from ..errors import Unsupported
from .families import rotary_parameters
from .layers import text_config

WINDOW_SETTINGS = ("sliding_window", "sliding_window_size", "attention_chunk_size")
"""The lengths that the probe crosses by making them short."""

_SHORT = 8  # the probe's texts are longer, so it crosses any length up to this
_UNDERSTOOD = frozenset(
    {
        *WINDOW_SETTINGS,
        *("max_position_embeddings", "original_max_position_embeddings", "n_positions", "max_window_layers"),
        *("chunk_size_feed_forward", "mamba_chunk_size", "block_multiple_of", "num_local_experts", "seed"),
        *("model_max_length", "n_ctx"),
    }
)
_ABOUT_LENGTH = re.compile(
    r"window|chunk|block|span|stride|local|sparse_att|context|ctx|seq|len(gth)?(_|$)|extent|threshold|floor|ngram|index"
)
_ABOUT_SHAPE = re.compile(
    r"size|dim|head|layer|expert|rank|token_id|group|width|channels|embd|inner|state"
    r"|theta|scal|multipl|top_?k|dense|^d_|_d_|dff"
)
_ROTARY_SETTINGS = frozenset(
    """
    attention_factor beta_fast beta_slow factor high_freq_factor interleaved llama_4_scaling_beta long_factor
    long_mscale low_freq_factor max_position_embeddings mrope_interleaved mrope_section mscale mscale_all_dim
    original_max_position_embeddings partial_rotary_factor rope_theta rope_type short_factor short_mscale truncate type
    """.split()  # noqa: SIM905
)


def check_settings(config: Any) -> None:
    """Raise `Unsupported` for a setting that may be a length which the probe does not reach. It goes by the names."""
    config = text_config(config)
    for name, value in vars(config).items():
        numbers = [one for one in (value if isinstance(value, list | tuple) else [value]) if type(one) in (int, float)]
        if name in _UNDERSTOOD or max(numbers, default=0) <= _SHORT:
            continue
        is_count = all(type(number) is int for number in numbers)
        if _ABOUT_LENGTH.search(name) or (is_count and not _ABOUT_SHAPE.search(name)):
            raise Unsupported(f"the model's setting {name} is not understood")
    for rotary in rotary_parameters(config):
        if unknown := {name for name, value in rotary.items() if value is not None} - _ROTARY_SETTINGS:
            raise Unsupported(f"the model's rotary setting {min(unknown)} is not understood")


def rotary_thresholds(config: Any) -> dict[int, bool]:
    """The positions at which a rotary embedding may change, each with whether one pass may lie on both sides of it."""
    return {
        threshold: rotary["rope_type"] != "longrope"
        for rotary in rotary_parameters(config)
        if (threshold := rotary.get("original_max_position_embeddings")) and rotary["rope_type"] != "dynamic"
    }
